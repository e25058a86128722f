"""The released agent and the checkout's share a cluster, and take over from each other in mid-turn."""

import pytest

from tests.e2e import kit
from tests.e2e.kit import NEW
from tests.faults.trap import Trap, read_step

FIRST_RELEASE, RELEASED, CHECKOUT = "049de22", "d10b22e", None


def _agent_command(lab, host):
    """It names the agent's build."""
    return lab.on(host, "ps", "-o", "args=", "-p", kit.agent_pid(lab, host)).stdout


def _run_with_a_swap(lab, spec, host, step, agent):
    """Start a run, end that host's agent at that step, and leave its journal to the other agent."""
    machine, before = lab.layout.host(host), _agent_command(lab, host)
    with Trap(machine, [step], machine.reach("/")) as trap:
        kit.start(lab, spec)
        assert trap.sprung(240), f"{host} never came to {step}: {lab.agentctl('status', '--cluster').stdout}"
    # In one command, so that systemd has no time to start the same agent again.
    lab.on(host, "sh", "-c", f"kill -KILL {kit.agent_pid(lab, host)}; systemctl stop k0s-agent")
    assert read_step(trap.root) == step
    lab.install_agent(host, agent)
    assert _agent_command(lab, host) != before


def _assert_all_run(lab, version):
    nodes = kit.by_name(lab, "nodes")
    kubelets = {name: node["status"]["nodeInfo"]["kubeletVersion"] for name, node in nodes.items()}
    assert kubelets.keys() == {"w1", "w2"}
    assert all(each.startswith("v1.34.") for each in kubelets.values()), kubelets
    assert kit.versions(lab) == dict.fromkeys(lab.hosts, version)
    kit.assert_at_rest(lab)


@pytest.mark.parametrize(
    ("first", "other"),
    [
        pytest.param(RELEASED, CHECKOUT, id="released-coordinator"),
        pytest.param(FIRST_RELEASE, CHECKOUT, id="first-release-coordinator"),
        pytest.param(CHECKOUT, RELEASED, id="released-workers", marks=pytest.mark.telling),
    ],
)
def test_either_agent_carries_on_what_the_other_began(start_lab, k0s_dir, first, other):
    if k0s_dir:
        pytest.skip("it needs releases that only the stand-in has")
    lab = start_lab(controllers=1, workers=2, no_agent=["all"])
    for host, agent in {"c1": first, "w1": other, "w2": other}.items():
        lab.install_agent(host, agent)
    for host in lab.hosts:
        kit.until_host(lab, host, "Idle")

    # A worker's turn changes hands. w2 has the whole of its turn under the other agent's coordinator.
    _run_with_a_swap(lab, kit.release_spec(lab, NEW), "w1", "Stop+swapped", first)
    kit.until_phase(lab, "Complete")
    _assert_all_run(lab, NEW)

    # So does a rollback.
    bad = kit.release_spec(lab, kit.next_build(lab), "exit", on=["w1"])
    _run_with_a_swap(lab, bad, "w1", "back/Stop", other)
    assert "w1 rolled back" in kit.until_phase(lab, "Halted")["message"]
    _assert_all_run(lab, NEW)

    if other is not CHECKOUT:
        # An older agent may not coordinate again, since it would ignore Freezes.
        return
    # So does the controller's turn, and with it the run, its slot and the CRDs.
    version = kit.next_build(lab)
    _run_with_a_swap(lab, kit.release_spec(lab, version), "c1", "Verify", other)
    assert kit.until_phase(lab, "Complete")["run"]["id"] == 3
    _assert_all_run(lab, version)


def test_a_pause_of_the_released_agent_holds_and_the_first_updated_controller_takes_over(start_lab, k0s_dir):
    if k0s_dir:
        pytest.skip("it needs releases that only the stand-in has")
    lab = start_lab(controllers=2, workers=1, no_agent=["all"])
    for host in lab.hosts:
        lab.install_agent(host, RELEASED)
    for host in lab.hosts:
        kit.until_host(lab, host, "Idle")
    version = kit.next_build(lab)
    kit.create(lab, kit.manifest(kit.release_spec(lab, version, restartOnly=["c1", "c2"])))
    kit.until_wait(lab, "Paused", timeout=300)
    lab.on("c1", "agentctl", "pause")
    lab.kubectl("patch", "upgrade", "k0s", "--type=merge", "-p", '{"spec": {"restartOnly": null}}')
    before = kit.processes(lab)
    (standby,) = {"c1", "c2"} - {kit.eventually(lambda: kit.coordinator(lab), "a coordinator")}

    kit.service(lab, standby, "stop", "k0s-agent")
    lab.install_agent(standby, CHECKOUT)

    kit.eventually(lambda: kit.coordinator(lab) == standby, "the updated agent to coordinate")
    kit.eventually(lambda: "Freeze" in kit.status(lab)["message"], "the pause to become a Freeze")
    kit.throughout(lambda: kit.processes(lab) == before, "no host restarts", 5)
    lab.agentctl("resume")
    assert kit.until_phase(lab, "Complete")["run"]["id"] == 1
    after = kit.processes(lab)
    assert ([host for host in lab.hosts if after[host] != before[host]], after["w1"][1]) == (["w1"], version)
