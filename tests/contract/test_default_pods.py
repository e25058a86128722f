"""What konnectivity does in a default cluster. Only real k0s has it. The tests share one cluster and run in order."""

import json
from collections.abc import Callable, Iterator

import pytest

from tests.contract.observe import await_object, await_status, pids, service
from tests.e2e import default_cluster, services
from tests.lab.base import wait_for
from tests.lab.cluster import Lab

AGENTS = ("-nkube-system", "daemonset", "konnectivity-agent")
AGENT_PORT = "8132"


@pytest.fixture(scope="module", params=["old", "new"])
def lab(
    request: pytest.FixtureRequest, start_module_lab: Callable[..., Lab], needs_bundles: Callable[..., None]
) -> Iterator[Lab]:
    """Three controllers, so that the API stays while one restarts."""
    version = request.getfixturevalue(request.param)
    needs_bundles(version)
    with start_module_lab(controllers=3, version=version, default_pods=True, no_agent="all") as lab:
        services.start(lab)
        yield lab


def probe(lab: Lab, host: str, path: str) -> tuple[int, str]:
    """The status and body with which konnectivity's server answers. The status is 0 if it does not."""
    asked = lab.on(host, "curl", "-sm5", "-w\n%{http_code}", f"http://localhost:8092{path}", check=False)
    body, _, status = asked.stdout.rpartition("\n")
    return int(status), body


def until_tunnels(lab: Lab) -> None:
    for host in lab.controllers:
        wait_for(f"a tunnel to {host}", lambda h=host: probe(lab, h, "/readyz")[0] == 200, 300, every=1)


def template(lab: Lab) -> dict:
    return await_object(lab, *AGENTS)["spec"]["template"]


def controller_count(lab: Lab) -> str:
    variables = template(lab)["spec"]["containers"][0]["env"]
    return next(each["value"] for each in variables if each["name"] == "K0S_CONTROLLER_COUNT")


def test_a_controller_with_a_tunnel_is_ready_and_serves_logs(lab: Lab):
    until_tunnels(lab)

    for host in lab.controllers:
        assert probe(lab, host, "/readyz") == (200, "ok")
        wait_for(f"logs through {host}", lambda h=host: default_cluster.logs_work(lab, h), every=1)


def test_only_konnectivity_s_readyz_shows_that_a_controller_has_no_tunnel(lab: Lab):
    rule = ("INPUT", "-p", "tcp", "--dport", AGENT_PORT, "-j", "REJECT", "--reject-with", "tcp-reset")
    lab.on("c2", "iptables", "-I", *rule)
    try:
        # k0s starts the server again, and no agent can then connect to it.
        lab.on("c2", "kill", "-KILL", *pids(lab, "c2", "konnectivity-server"))
        wait_for("a server with no tunnel", lambda: probe(lab, "c2", "/readyz")[0] >= 500, every=1)

        assert probe(lab, "c2", "/readyz") == (500, "no connection to any proxy agent")
        assert probe(lab, "c2", "/healthz")[0] == 200
        assert lab.kubectl("--kubeconfig", lab.kubeconfig("c2"), "get", "--raw", "/readyz").stdout == "ok"
        assert [default_cluster.logs_work(lab, host) for host in lab.controllers] == [True, False, True]
    finally:
        lab.on("c2", "iptables", "-D", *rule)

    until_tunnels(lab)


def test_a_controller_s_restart_changes_only_the_count_in_the_agents_template_and_changes_it_back(lab: Lab):
    before = template(lab)
    others = {host: pids(lab, host, "konnectivity-server") for host in ("c1", "c2")}
    assert controller_count(lab) == "3"

    service(lab, "c3", "stop")
    wait_for("a count of 2", lambda: controller_count(lab) == "2", 180, every=1)
    meanwhile = template(lab)
    service(lab, "c3", "start")
    wait_for("a count of 3", lambda: controller_count(lab) == "3", 180, every=1)

    assert json.dumps(meanwhile).replace('"value": "2"', '"value": "3"') == json.dumps(before)
    assert template(lab) == before
    # The count is a flag of every server, so the other controllers lose their tunnels too.
    assert not any(pids(lab, host, "konnectivity-server") & old for host, old in others.items())
    await_status(lab, "c3")
    until_tunnels(lab)
