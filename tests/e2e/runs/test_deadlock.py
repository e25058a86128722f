"""Three controller+workers go to a k0s in which only the leader writes worker config."""

import json

import pytest

from tests.e2e import kit
from tests.e2e.witness import Witness

FROM, TO = "v1.29.4+k0s.0", "v1.30.0+k0s.0"
LEADER = ("lease", "-n", "kube-node-lease", "k0s-endpoint-reconciler")
OURS = ("configmaps,roles,rolebindings", "-n", "kube-system", "-l", "app.kubernetes.io/managed-by=k0s-agent")


@pytest.fixture(scope="module")
def lab(start_module_lab):
    return start_module_lab(controllers=3, workers=0, enable_worker=True, version=FROM)


def _identity(lab, host):
    return kit.get(lab, "lease", "-n", "kube-node-lease", f"k0s-ctrl-{host}")["spec"]["holderIdentity"]


def _followers(lab):
    holder = kit.eventually(lambda: kit.get(lab, *LEADER)["spec"]["holderIdentity"], "a leader")
    return [host for host in lab.controllers if _identity(lab, host) != holder]


def _worker_configs(lab):
    found = kit.by_name(lab, "configmaps", "-n", "kube-system")
    return {
        name: each["metadata"] for name, each in found.items() if name.startswith("worker-config-default-1")
    }


def _runs_kubelet(lab, host):
    return lab.on(host, "pgrep", "-x", "kubelet", check=False).returncode == 0


def test_without_the_agent_the_first_controller_looks_healthy_and_runs_no_kubelet(lab):
    host = _followers(lab)[0]
    for each in lab.hosts:
        kit.service(lab, each, "stop", "k0s-agent")

    kit.install_by_hand(lab, host, TO)

    kit.throughout(lambda: not _runs_kubelet(lab, host), "it runs no kubelet", 20)
    assert kit.running(lab, host)[1] == TO
    assert list(_worker_configs(lab)) == ["worker-config-default-1.29"]
    kit.install_by_hand(lab, host, FROM)
    for each in lab.hosts:
        kit.service(lab, each, "start", "k0s-agent")


def test_the_bridge_carries_a_follower_forward_and_another_back(lab):
    first, second = _followers(lab)[:2]

    ended = kit.run(lab, kit.release_spec(lab, TO, on=[first]))

    assert ended["version"] == TO and _runs_kubelet(lab, first)
    assert (
        _worker_configs(lab)["worker-config-default-1.30"]["labels"]["app.kubernetes.io/managed-by"]
        == "k0s-agent"
    )

    # Once the new minor leads, it prunes the ConfigMap that a rollback needs.
    original = _worker_configs(lab)["worker-config-default-1.29"]["uid"]
    lab.kubectl("patch", *LEADER, "-p", json.dumps({"spec": {"holderIdentity": _identity(lab, first)}}))
    kit.eventually(
        lambda: _worker_configs(lab)["worker-config-default-1.29"]["uid"] != original, "a copy to replace it"
    )

    kit.assert_rolls_back(lab, second, TO, "exit", "exit status 1")
    assert _runs_kubelet(lab, second)


def test_the_run_completes_and_the_bridge_is_taken_down(lab):
    behind = [host for host, version in kit.versions(lab).items() if version != TO]

    with Witness(lab) as witness:
        kit.run(lab, kit.release_spec(lab, TO))

    witness.assert_promises(behind)
    assert kit.versions(lab) == dict.fromkeys(lab.hosts, TO)
    assert all(_runs_kubelet(lab, host) for host in lab.hosts)
    for name in behind:
        turn = next(moment for moment in witness.moments if name in moment.out)
        checks = {check["name"]: check["result"] for check in turn.hosts[name]["status"]["step"]["checks"]}
        assert (checks["kubelet-certificate"], checks["worker-config"]) == ("Pass", "Pass")
    kit.eventually(lambda: not kit.by_name(lab, *OURS), "the agent's copies to go")
    assert list(_worker_configs(lab)) == ["worker-config-default-1.30"]
