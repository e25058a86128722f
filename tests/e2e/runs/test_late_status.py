"""A real worker opens its status socket 5 s after its kubelet. Only the canary's turn waits for that."""

import pytest

from tests.e2e import kit
from tests.e2e.kit import NEW

NEXT = "v1.34.3+k0s.1"
SILENCED = "/run/k0s-lab/no-status"


@pytest.fixture(scope="module")
def lab(start_module_lab):
    lab = start_module_lab(controllers=1, workers=3, openrc=["w3"])
    kit.stand_in_only(lab)
    kit.run(lab, kit.release_spec(lab, NEW, on=["c1"]))
    return lab


def silence(lab, *hosts):
    """Their next k0s opens no socket until `let_speak`."""
    for host in hosts:
        lab.on(host, "install", "-D", "/dev/null", SILENCED)


def let_speak(lab, *hosts):
    for host in hosts:
        lab.on(host, "rm", SILENCED)


def test_a_canary_with_no_status_socket_rolls_back(lab):
    silence(lab, "w1")
    kit.assert_rolls_back(lab, "w1", NEXT, "late-status", "gives no status", healthTimeout="15s")
    let_speak(lab, "w1")


def test_later_turns_go_on_without_it_and_the_run_does_not_end(lab):
    silence(lab, "w3")
    kit.start(lab, kit.release_spec(lab, NEW, "late-status", on=lab.workers))

    kit.eventually(
        lambda: kit.host_status(lab, "w3").get("order", {}).get("outcome") == "Succeeded", "w3's turn"
    )
    kit.eventually(lambda: not kit.slots(lab), "its slot to be free")
    assert kit.by_name(lab, "nodes")["w3"]["status"]["nodeInfo"]["kubeletVersion"].startswith("v1.34.3")

    # First it is starting, and then it has a fault. Had the run ended meanwhile, it would wait for nothing.
    kit.until_wait(lab, "K0sDown")
    said, run = kit.host_status(lab, "w3"), kit.status(lab)
    assert "gives no status" in said["problem"] and not (said.get("healthy") or said.get("starting"))
    assert (run["phase"], run["behind"]) == ("Rolling", ["w3"])
    pid = lab.on("w3", "cat", "/run/k0s/kubelet.pid").stdout

    let_speak(lab, "w3")

    kit.until_phase(lab, "Complete")
    assert set(kit.versions(lab).values()) == {NEW}
    assert lab.on("w3", "cat", "/run/k0s/kubelet.pid").stdout == pid
