"""Three controllers with no kubelet, one of them on OpenRC, and two workers."""

import pytest
from ruamel.yaml import YAML

from tests.e2e import charts, kit, workloads
from tests.e2e.kit import NEW
from tests.e2e.witness import Witness


@pytest.fixture(scope="module")
def lab(start_module_lab):
    return start_module_lab(controllers=3, workers=2, openrc=["c2"])


def test_no_controller_restarts_while_another_has_lost_power_and_still_claims_health(lab):
    lab.cut("c3")
    try:
        with Witness(lab) as witness:
            kit.start(lab, kit.release_spec(lab, NEW, on=["c1"]))
            blocked = kit.until_host(lab, "c1", "Blocked")
            assert kit.host_status(lab, "c3")["healthy"]
    finally:
        lab.kubectl("delete", "upgrade", "k0s")
        lab.boot("c3")

    witness.assert_nothing_was_taken_out()
    failed = {
        check["name"]: check["finding"] for check in blocked["step"]["checks"] if check["result"] == "Fail"
    }
    assert "c3" in failed["etcd"]
    kit.eventually(lambda: lab.on("c3", "agentctl", "status"), "c3 to be back")


def test_a_pure_controller_on_openrc_rolls_a_bad_release_back(lab):
    kit.assert_rolls_back(lab, "c2", NEW, "exit", "exited")


def _own_watches_broken(lab):
    logs = (lab.on(host, "journalctl", "-u", "k0s-agent", "-o", "cat").stdout for host in ("c1", "c3"))
    return [log.count("the watch at localhost broke") for log in logs]


def _children(lab):
    search = ("pgrep", "-f", "agent[.]host[.]child")
    return [host for host in lab.hosts if lab.on(host, *search, check=False).stdout]


def test_controllers_with_no_node_go_first_with_the_etcd_leader_last(lab):
    workloads.start_web(lab, 2)
    broken = _own_watches_broken(lab)

    with Witness(lab) as witness:
        ended = kit.run(lab, kit.release_spec(lab, NEW))

    assert (ended["phase"], ended["version"]) == ("Complete", NEW)
    assert kit.versions(lab) == dict.fromkeys(lab.hosts, NEW)
    witness.assert_promises(lab.hosts)
    order = witness.order()
    assert (sorted(order[:3]), order[3:]) == (["c1", "c2", "c3"], ["w1", "w2"])
    for name in order[:2]:
        turn = next(moment for moment in witness.moments if name in moment.out)
        assert not turn.hosts[name]["status"]["etcd"]["leader"]
    assert min(moment.ready("web") for moment in witness.moments) >= 1
    kit.assert_at_rest(lab)
    assert _own_watches_broken(lab) == broken, "an agent's watch held up its own API server's exit"
    kit.eventually(lambda: not _children(lab), "every agent's child to be gone")


def test_static_config_rolls_the_controllers_and_changes_only_what_it_names(lab):
    read = ("cat", "/etc/k0s/k0s.yaml")
    lab.on("c1", "sh", "-c", "echo '# Mind the gap.' >> /etc/k0s/k0s.yaml")
    workers = [kit.running(lab, host) for host in lab.workers]
    before = {host: YAML(typ="safe").load(lab.on(host, *read).stdout) for host in lab.controllers}
    change = charts.helm(repositories=[charts.serve_repository(lab)], charts=[charts.chart("a", "1.1.0")])

    with Witness(lab) as witness:
        kit.run(lab, {"config": change, **kit.QUICK})

    witness.assert_promises(lab.controllers)
    assert kit.get(lab, "chart", "-n", "kube-system", "k0s-addon-chart-a")["status"]["version"] == "1.1.0"
    for host, old in before.items():
        assert YAML(typ="safe").load(lab.on(host, *read).stdout) == {
            **old,
            "spec": old["spec"] | change["spec"],
        }
    assert "# Mind the gap." in lab.on("c1", *read).stdout
    assert [kit.running(lab, host) for host in lab.workers] == workers


def test_a_static_config_that_validates_but_breaks_the_start_is_rolled_back(lab):
    file = lab.on("c1", "cat", "/etc/k0s/k0s.yaml").stdout
    change = {"spec": {"api": {"extraArgs": {"no-such-flag": "true"}}}}

    ended = kit.run(lab, {"config": change, "hosts": {"names": ["c1"]}, "healthTimeout": "35s"}, expect=1)

    assert "c1 rolled back: k0s with the new config" in ended["message"]
    assert lab.on("c1", "cat", "/etc/k0s/k0s.yaml").stdout == file
    assert kit.host_status(lab, "c1")["healthy"]
    kit.assert_at_rest(lab)
