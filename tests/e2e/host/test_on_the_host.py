"""What happens on a host around its switch: hooks, a clean reboot, and a rollback with no API."""

import json

import pytest

from tests.e2e import kit

HOOKS = "/etc/k0s-agent/hooks.d"
POINTS = ("before-drain", "after-drain", "before-switch", "after-switch", "before-rollback", "after-rollback")
RECORD = (
    'echo "$K0S_AGENT_HOOK $K0S_AGENT_HOST $K0S_AGENT_VERSION $(/usr/local/bin/k0s version)" >>/run/hooks.log'
)

# A service that is stopped after k0s and before the agent, and takes its time.
SLOW_STOP = {
    "systemd": """
        printf '%s\\n' '[Unit]' After=k0s-agent.service Before=k0sworker.service '[Service]' Type=oneshot \
            RemainAfterExit=yes ExecStart=true 'ExecStop=sleep 4' >/etc/systemd/system/slow.service
        systemctl daemon-reload
        systemctl start slow
    """,
    "openrc": """
        printf '%s\\n' '#!/sbin/openrc-run' 'depend() { after k0s-agent; before k0sworker; }' \
            'start() { :; }' 'stop() { sleep 4; }' >/etc/init.d/slow
        chmod 755 /etc/init.d/slow
        rc-update add slow default
        rc-update --update
        rc-service slow start
    """,
}
POWER_OFF = {"systemd": "systemctl poweroff --no-block", "openrc": "openrc-shutdown --poweroff now"}


@pytest.fixture(scope="module")
def lab(start_module_lab):
    return start_module_lab(workers=2, openrc=["w2"])


@pytest.fixture(autouse=True)
def _no_hook_outlives_its_test(lab):
    yield
    for host in lab.workers:
        lab.on(host, "rm", "-rf", HOOKS, "/run/hooks.log")


def _local(lab, host):
    return json.loads(lab.on(host, "agentctl", "status", "-o", "json", check=False).stdout)


def _hook(lab, host, point, script, name="10-test"):
    write = (
        f"umask 022; mkdir -p {HOOKS}/{point}; cd {HOOKS}/{point}; cat >.new; chmod 755 .new; mv .new {name}"
    )
    lab.on(host, "sh", "-ec", write, input=f"#!/bin/sh\n{script}\n")


def _hooks_run(lab, host):
    return lab.on(host, "sh", "-c", "cat /run/hooks.log; rm -f /run/hooks.log").stdout.splitlines()


def test_hooks_run_in_order_around_a_switch_and_a_rollback_that_they_cannot_prevent(lab):
    old, good, bad = kit.running(lab, "w1")[1], kit.next_build(lab), kit.next_build(lab)
    for point in POINTS:
        _hook(lab, "w1", point, RECORD)
    _hook(lab, "w1", "before-rollback", "exit 3", "20-fails")

    kit.run(lab, kit.release_spec(lab, good, on=["w1"]))
    forward = _hooks_run(lab, "w1")
    found = kit.assert_rolls_back(lab, "w1", bad, "exit", "exit status 1")

    assert forward == [
        *(f"{point} w1 {good} {old}" for point in POINTS[:3]),
        f"after-switch w1 {good} {good}",
    ]
    assert _hooks_run(lab, "w1") == [
        *(f"{point} w1 {bad} {good}" for point in POINTS[:3]),
        f"before-rollback w1 {bad} {bad}",
        f"after-rollback w1 {bad} {good}",
    ]
    assert "20-fails failed with exit status 3" in found["message"]
    assert "drainHooks" not in kit.host_status(lab, "w2")


@pytest.mark.parametrize("point", ["before-drain", "before-switch"])
def test_a_hook_that_fails_before_the_switch_halts_the_run_and_leaves_k0s_alone(lab, point):
    before = kit.running(lab, "w1")
    _hook(lab, "w1", point, "exit 7")

    ended = kit.run(lab, kit.release_spec(lab, kit.next_build(lab), on=["w1"]), expect=1)

    assert f"{point}/10-test failed with exit status 7" in ended["message"]
    assert kit.running(lab, "w1") == before
    kit.assert_at_rest(lab)


def test_a_host_whose_api_is_gone_is_rolled_back_locally_by_root_alone_and_the_run_halts(lab):
    old, binary, version = kit.running(lab, "w1")[1], kit.sha256(lab, "w1"), kit.next_build(lab)
    nothing_kept = lab.on("w2", "agentctl", "rollback", "--local", "--yes", check=False)
    assert nothing_kept.returncode == 1 and "no older binary" in nothing_kept.stderr
    # It keeps the run from ending.
    _hook(lab, "w2", "before-drain", "sleep 600")
    kit.start(lab, kit.release_spec(lab, version, on=["w1", "w2"]))
    kit.eventually(lambda: _local(lab, "w2")["message"] == "running the before-drain hooks", "w2's turn")
    upgraded = kit.host_status(lab, "w1")
    assert (upgraded["version"], upgraded["kept"]["version"]) == (version, old)
    kit.service(lab, "c1", "stop")

    as_nobody = ("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups")
    refused = lab.on("w1", *as_nobody, "agentctl", "rollback", "--local", "--yes", check=False)
    assert refused.returncode == 1 and "as root" in refused.stderr
    assert kit.sha256(lab, "w1") != binary
    done = lab.on("w1", "agentctl", "rollback", "--local", "--yes", "-o", "json")

    assert "no API server answers" in json.loads(done.stdout)["message"]
    assert (kit.sha256(lab, "w1"), _local(lab, "w1")["phase"]) == (binary, "RolledBack")
    kit.service(lab, "c1", "start")
    assert "w1: it was rolled back with" in kit.until_phase(lab, "Halted", timeout=120)["message"]
    found = kit.eventually(
        lambda: (now := kit.host_status(lab, "w1")).get("healthy") and now, "w1 to be well"
    )
    assert (found["phase"], found["version"], kit.running(lab, "w1")[1]) == ("RolledBack", old, old)
    assert (found["order"], found["journal"]) == (upgraded["order"], upgraded["journal"])
    kit.assert_at_rest(lab)


@pytest.mark.parametrize("host", ["w1", "w2"], ids=["systemd", "openrc"])
def test_a_clean_shutdown_in_probation_is_not_held_against_the_release(lab, host):
    version = kit.next_build(lab)
    lab.on(host, "sh", "-ec", SLOW_STOP[lab.init(host)])
    kit.start(lab, kit.release_spec(lab, version, on=[host], probation="20s"))
    kit.until_host(lab, host, "Probation")

    lab.on(host, "sh", "-c", POWER_OFF[lab.init(host)], check=False)
    kit.eventually(lambda: not lab.layout.host(host).is_on, "the host to be off")
    last_word = kit.host_status(lab, host)["message"]
    lab.boot(host)

    assert last_word == "Unknown: its agent was stopped"
    kit.until_phase(lab, "Complete", timeout=120)
    assert kit.running(lab, host)[1] == version
    kit.assert_at_rest(lab)
