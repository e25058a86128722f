"""Failures that show only once a turn seems to have passed. One controller and two workers, w2 on OpenRC."""

import json

import pytest

from tests.e2e import kit

WORKERS = ("w1", "w2")
NO_PROBATION = {"probation": "0s", "healthTimeout": "25s"}
STATIC = {"cpuManagerPolicy": "static", "reservedSystemCPUs": "0"}


@pytest.fixture(scope="module")
def lab(start_module_lab):
    return start_module_lab(workers=2, openrc=["w2"])


def profile(values):
    return {"config": {"spec": {"workerProfiles": [{"name": "default", "values": values}]}}, **NO_PROBATION}


def cpu_policy(lab, host):
    return json.loads(lab.on(host, "cat", "/var/lib/k0s/kubelet/cpu_manager_state").stdout)["policyName"]


def patch_host(lab, host, spec):
    patch = json.dumps({"spec": spec})
    lab.kubectl("patch", "hosts.k0s-agent.dev", "-n", "k0s-agent", host, "--type=merge", "-p", patch)


def late_crash(lab, host):
    return kit.host_status(lab, host).get("lateCrash")


def test_a_kubelet_that_exits_late_in_its_start_is_rolled_back_with_no_probation(lab):
    # The kubelet finds this out only after it has renewed its Lease and written its new checkpoint.
    ended = kit.run(lab, profile(STATIC | {"kubeReserved": {"memory": "100Ti"}}), expect=1)

    assert "w1 rolled back" in ended["message"]
    assert (cpu_policy(lab, "w1"), kit.host_status(lab, "w1")["healthy"]) == ("none", True)
    kit.eventually(lambda: not kit.slots(lab), "the slots to be free")


def test_a_new_cpu_manager_policy_takes_effect_on_every_worker(lab):
    kit.run(lab, profile(STATIC))

    def kubelets():
        return [lab.on(host, "pidof", "kubelet").stdout for host in WORKERS]

    started = kubelets()
    kit.throughout(lambda: kubelets() == started, "the kubelets live", 3)
    assert [cpu_policy(lab, host) for host in WORKERS] == ["static", "static"]


def test_a_retry_runs_a_failed_after_switch_hook_again_and_restarts_nothing(lab):
    folder = "/etc/k0s-agent/hooks.d/after-switch"
    script = "#!/bin/sh\necho ran >> /run/hook-runs\ntest -e /run/hook-may-pass\n"
    lab.on(
        "w1", "sh", "-ec", f"mkdir -p {folder}; cat > {folder}/test; chmod 755 {folder}/test", input=script
    )
    kit.run(lab, kit.release_spec(lab, kit.next_build(lab), on=["w1"]), expect=1)
    running = kit.running(lab, "w1")

    assert lab.agentctl("retry", check=False).returncode == 1
    lab.on("w1", "touch", "/run/hook-may-pass")
    lab.agentctl("retry")

    assert (lab.on("w1", "cat", "/run/hook-runs").stdout.count("ran"), kit.running(lab, "w1")) == (3, running)
    lab.on("w1", "rm", "-r", folder)


@pytest.mark.parametrize(("host", "stopped"), [("w1", False), ("w2", True)])
def test_a_late_crash_is_reported_and_the_host_is_repaired_though_its_k0s_is_down(lab, host, stopped):
    good, failed = kit.running(lab, host)[1], kit.next_build(lab)
    kit.run(lab, kit.release_spec(lab, failed, "late-crash", on=[host]))
    # This test is of the host's side alone, so it takes the coordinator's place.
    kit.service(lab, "c1", "stop", "k0s-agent")
    try:
        kit.service(lab, host, "restart")
        kit.service(lab, host, "restart", "k0s-agent")
        kit.throughout(lambda: not late_crash(lab, host), "a person's restart is no crash", 10)

        order = kit.hosts(lab)[host]["spec"]["order"]
        crash = kit.eventually(lambda: late_crash(lab, host), "the crash")
        assert (crash["version"], crash["order"], crash["release"]) == (failed, order["id"], order["release"])

        if stopped:
            kit.service(lab, host, "stop")
        kit.service(lab, host, "restart", "k0s-agent")
        step = {"hash": "back", "upgrade": "k0s", "run": 2, "version": good, "binary": None, "repair": True}
        patch_host(lab, host, {"step": step})
        found = kit.until_host(lab, host, "Prepared", timeout=60)
        assert (found["kept"]["version"], found["lateCrash"]) == (good, crash)

        patch_host(lab, host, {"order": {"id": order["id"] + 1, "closed": False, "step": "back"}})
        kit.eventually(lambda: kit.running(lab, host)[1] == good, "the good version")
        found = kit.until_host(lab, host, "Idle")
        assert (found["order"]["outcome"], found["healthy"], found.get("lateCrash")) == (
            "Succeeded",
            True,
            None,
        )
        patch_host(lab, host, {"order": {"closed": True}})
    finally:
        kit.service(lab, host, "start")
        lab.kubectl("delete", "upgrades.k0s-agent.dev", "--all", "--wait=false")
        kit.service(lab, "c1", "start", "k0s-agent")
