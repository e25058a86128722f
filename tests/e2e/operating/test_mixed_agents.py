"""The released agent and the checkout's share a cluster, and take over from each other in mid-turn."""

import pytest

from tests.e2e import kit
from tests.e2e.kit import NEW
from tests.faults.trap import Trap, read_step

RELEASED, CHECKOUT = "049de22", None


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

    # So does the controller's turn, and with it the run, its slot and the CRDs.
    version = kit.next_build(lab)
    _run_with_a_swap(lab, kit.release_spec(lab, version), "c1", "Verify", other)
    kit.until_phase(lab, "Complete")
    _assert_all_run(lab, version)
