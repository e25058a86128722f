"""One host crosses from containerd 1 to 2, and back in each way. No pod starts there without its drop-in."""

import itertools
import json

import pytest

from tests.contract.observe import K0S, pids, read
from tests.e2e import kit, workloads
from tests.faults.trap import Trap
from tests.lab.runtime import DROP_IN, SUPPLIED, VERSION_2

OLD, NEW = "v1.35.4+k0s.0", "v1.36.3+k0s.2"
NEEDS_K0S = """#!/sbin/openrc-run
supervisor=supervise-daemon
command=/bin/sleep
command_args=infinity
depend() { need k0scontroller; }
"""
_names = (f"probe-{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def lab(start_module_lab, k0s_dir):
    if k0s_dir and not all(any(k0s_dir.glob(f"k0s-{version}-*")) for version in (OLD, NEW)):
        pytest.skip(f"it needs {OLD} and {NEW}")
    lab = start_module_lab(single=True, openrc=["c1"], version=OLD)
    lab.on("c1", "sh", "-ec", "cd /etc/init.d; cat >needy; chmod 755 needy", input=NEEDS_K0S)
    kit.service(lab, "c1", "start", "needy")
    return lab


def assert_works(lab, version, drop_in):
    assert (kit.running(lab, "c1")[1], read(lab, "c1", DROP_IN)) == (version, drop_in)
    name = next(_names)
    kit.create(lab, workloads.deployment(workloads.pod(name), 1))
    kit.eventually(lambda: any(map(workloads.is_ready, workloads.pods(lab, name))), "a new pod", 180)
    kit.service(lab, "c1", "status", "needy")


def test_an_old_drop_in_holds_the_run_until_its_conversion_is_accepted_and_a_rollback_returns_it(lab):
    lab.on("c1", "rm", SUPPLIED)
    before = kit.running(lab, "c1"), pids(lab, "c1", "containerd")

    kit.start(lab, kit.release_spec(lab, NEW, "exit"))

    wait = kit.until_host(lab, "c1", "Blocked")["wait"]
    assert DROP_IN in wait["reason"] and "agentctl containerd-config" in wait["remedy"]
    assert (kit.running(lab, "c1"), pids(lab, "c1", "containerd")) == before
    lab.on("c1", "agentctl", "containerd-config", "--write")
    assert "c1 rolled back" in kit.until_phase(lab, "Halted")["message"]
    assert_works(lab, OLD, VERSION_2)


def test_the_new_drop_in_goes_in_once_all_of_k0s_has_stopped_and_a_revert_takes_it_out(lab):
    """An open watch keeps the API server of 1.35 alive beyond its k0s."""
    old = " ".join(str(pid) for name in ("etcd", "kube-apiserver") for pid in pids(lab, "c1", name))
    witness = f"while [ {K0S} -ef /usr/local/bin/was ]; do sleep 0.02; done; ps -o stat= {old} | grep -v Z"
    lab.on("c1", "ln", K0S, "/usr/local/bin/was")
    lab.on("c1", "setsid", "-f", "sh", "-c", f"exec >/run/survivors 2>&1; {witness}; echo seen")

    kit.run(lab, kit.release_spec(lab, NEW))

    assert read(lab, "c1", "/run/survivors") == "seen\n"
    assert_works(lab, NEW, read(lab, "c1", SUPPLIED))

    back = json.dumps(kit.manifest(kit.release_spec(lab, OLD)))
    assert "kills them" in lab.agentctl("apply", "-f", "-", "--dry-run", input=back).stdout
    kit.run(lab, kit.release_spec(lab, OLD))
    assert_works(lab, OLD, VERSION_2)


def test_a_swap_is_finished_after_a_power_cut_and_a_local_rollback_undoes_it_and_says_what_that_costs(lab):
    with Trap(lab.layout.host("c1"), ["Stop+swapped", "Start"]) as trap:
        kit.start(lab, kit.release_spec(lab, NEW))
        assert trap.sprung(300)
        lab.cut("c1")
    lab.boot("c1")
    kit.until_phase(lab, "Complete")
    kit.service(lab, "c1", "start", "needy")
    assert_works(lab, NEW, read(lab, "c1", SUPPLIED))
    assert "kills them" in lab.on("c1", "agentctl", "status").stdout

    said = lab.on("c1", "agentctl", "rollback", "--local", "--yes", timeout=400).stdout

    assert "kills them" in said.splitlines()[0]
    assert_works(lab, OLD, VERSION_2)
