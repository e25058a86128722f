"""Restarts and reboots take turns like upgrades. Three pure controllers and two workers, c2 and w2 on OpenRC."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from agent.rollout.cluster.neighbours import KURED_LOCK
from tests.e2e import kit, workloads
from tests.e2e.witness import Witness

WHEN_NEEDED = {"reboot": {"whenNeeded": True}, **kit.QUICK}


@pytest.fixture(scope="module")
def lab(start_module_lab):
    return start_module_lab(controllers=3, workers=2, openrc=["c2", "w2"])


def boots(lab):
    read = ("cat", "/proc/sys/kernel/random/boot_id")
    return {host: kit.eventually(lambda host=host: lab.on(host, *read).stdout, host) for host in lab.hosts}


def pids(lab):
    return {host: kit.running(lab, host)[0] for host in lab.hosts}


def changed(before, after):
    return sorted(host for host in before if before[host] != after[host])


def in_seconds(count):
    return f"{datetime.now(UTC) + timedelta(seconds=count):%Y-%m-%dT%H:%M:%SZ}"


def until_run(lab, number, phase="Complete"):
    def ended():
        found = kit.status(lab)
        return found["run"]["id"] >= number and found["phase"] in ("Complete", "Halted") and found

    found = kit.eventually(ended, f"run {number} to end", 400)
    assert found["phase"] == phase, found["message"]
    return found


def configure_agent(lab, host, text):
    lab.on(host, "sh", "-c", "mkdir -p /etc/k0s-agent; cat > /etc/k0s-agent/config.yaml", input=text)
    kit.service(lab, host, "restart", "k0s-agent")


def test_a_restart_rolls_every_host_once_while_kureds_lock_is_ours(lab):
    workloads.start_web(lab, 2)
    kit.create(
        lab, workloads.daemon_set(workloads.pod("kured", nodeSelector={"example.com/nowhere": "true"}))
    )
    before, booted = pids(lab), boots(lab)

    def lock():
        return kit.get(lab, "daemonset", "kured")["metadata"]["annotations"].get(KURED_LOCK)

    with Witness(lab) as witness:
        lab.agentctl("restart", "--probation", "1s", "--no-wait")
        kit.eventually(lambda: kit.slots(lab), "a slot")
        assert json.loads(kit.eventually(lock, "the lock", 5))["nodeID"] == "(k0s-agent)"
        lab.agentctl("watch", timeout=600)

    witness.assert_promises(lab.hosts)
    assert (sorted(witness.order()[:3]), witness.order()[3:]) == (["c1", "c2", "c3"], ["w1", "w2"])
    assert min(moment.ready("web") for moment in witness.moments) >= 1
    restarted = pids(lab)
    assert (changed(before, restarted), boots(lab)) == (sorted(lab.hosts), booted)
    kit.eventually(lambda: not lock(), "the lock to be given back")

    kit.run(lab, kit.get(lab, "upgrade", "restart")["spec"], name="restart")
    lab.agentctl("retry", timeout=300)
    assert pids(lab) == restarted
    lab.kubectl("delete", "daemonset", "kured")


def test_nothing_restarts_before_its_time(lab):
    before = pids(lab)
    kit.start(lab, {"restart": {"after": in_seconds(25)}, "hosts": {"names": ["w1"]}, **kit.QUICK})

    kit.until_wait(lab, "NotYet")
    assert (kit.status(lab)["phase"], pids(lab)) == ("Pending", before)

    kit.until_phase(lab, "Complete")
    assert changed(before, pids(lab)) == ["w1"]


@pytest.mark.parametrize("host", ["c1", "c2"])
def test_certificates_renew_themselves_and_one_that_k0s_leaves_alone_halts_the_run(lab, host):
    pki = "/var/lib/k0s/pki"

    def days_left():
        asked = ("openssl", "x509", "-in", f"{pki}/k0s-api.crt", "-noout", "-enddate", "-dateopt", "iso_8601")
        end = datetime.fromisoformat(lab.on(host, *asked).stdout.strip().removeprefix("notAfter="))
        return round((end - datetime.now(UTC)) / timedelta(days=1))

    def age(*issuer):
        """An agent reads the certificates as it starts, and then each hour."""
        files = ("-keyout", f"{pki}/k0s-api.key", "-out", f"{pki}/k0s-api.crt", "-subj", "/CN=k0s-api")
        lab.on(
            host, "openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2", *files, *issuer
        )
        kit.service(lab, host, "restart", "k0s-agent")

    before = pids(lab)
    kit.run(lab, {"restart": {"certificatesExpireWithin": "720h"}, **kit.QUICK})
    assert pids(lab) == before

    age("-CA", f"{pki}/ca.crt", "-CAkey", f"{pki}/ca.key")
    assert host in until_run(lab, 2)["run"]["due"]
    assert (changed(before, pids(lab)), days_left()) == ([host], 365)

    age()
    try:
        halted = until_run(lab, 3, "Halted")
        assert f"{pki}/k0s-api.crt" in halted["message"] and "has not renewed it" in halted["message"]
        once = pids(lab)
        kit.throughout(lambda: kit.status(lab)["run"]["id"] == 3, "no further run starts", 5)
        assert pids(lab) == once
    finally:
        lab.on(host, "rm", f"{pki}/k0s-api.crt", f"{pki}/k0s-api.key")
    lab.agentctl("retry", timeout=300)
    assert days_left() == 365


def test_a_reboot_takes_every_host_in_turn_and_the_coordinators_own(lab):
    before = boots(lab)
    forecast = json.loads(lab.agentctl("reboot", "--dry-run", "-o", "json").stdout)
    assert sorted(forecast["reboots"]) == sorted(lab.hosts)

    with Witness(lab) as witness:
        lab.agentctl("reboot", "--probation", "1s", "--no-wait")
        kit.until_phase(lab, "Complete", "reboot", timeout=900)

    witness.assert_promises(lab.hosts)
    assert changed(before, boots(lab)) == sorted(lab.hosts)
    assert min(moment.ready("web") for moment in witness.moments) >= 1
    kit.assert_at_rest(lab)


def test_hosts_reboot_when_their_systems_ask_and_a_version_shares_the_drain(lab):
    before = boots(lab)
    kit.run(lab, WHEN_NEEDED)

    lab.on("w1", "touch", "/run/reboot-required")
    kit.eventually(lambda: kit.metrics(lab, "w1")["k0s_agent_reboot_needed"], "the metric", 60)
    until_run(lab, 2)
    assert changed(before, boots(lab)) == ["w1"]

    lab.kubectl("patch", "upgrade", "k0s", "--type=merge", "-p", '{"spec": {"paused": true}}')
    lab.on("w2", "touch", "/run/reboot-needed")
    kit.eventually(lambda: not kit.conditions(kit.status(lab))["Ready"], "Ready to end", 60)
    assert "[needs a reboot]" in lab.agentctl("status", "--cluster", check=False).stdout
    before, version = boots(lab), kit.next_build(lab)
    with Witness(lab) as witness:
        kit.run(lab, kit.release_spec(lab, version, on=["w2"]) | WHEN_NEEDED)

    assert (witness.order(), changed(before, boots(lab))) == (["w2"], ["w2"])
    assert kit.running(lab, "w2")[1] == version


def test_a_signal_that_survives_the_reboot_halts_the_run(lab):
    before = boots(lab)
    configure_agent(lab, "w1", "reboot: {signalCommand: [test, -e, /var/lib/asks]}")
    lab.on("w1", "touch", "/var/lib/asks")
    kit.service(lab, "w1", "restart", "k0s-agent")
    try:
        kit.eventually(lambda: kit.host_status(lab, "w1")["upkeep"]["rebootNeeded"], "the signal")
        halted = kit.run(lab, WHEN_NEEDED, expect=1)

        once = boots(lab)
        assert (changed(before, once), "still needs a reboot" in halted["message"]) == (["w1"], True)
        kit.throughout(lambda: kit.status(lab)["run"]["id"] == 1, "no further run starts", 5)
        kit.assert_at_rest(lab)
    finally:
        configure_agent(lab, "w1", "")


def test_a_reboot_command_that_fails_leaves_k0s_running_and_says_why(lab):
    before = pids(lab)
    configure_agent(lab, "w2", "reboot: {command: [sh, -c, 'echo inhibited >&2; exit 1']}")
    try:
        halted = kit.run(
            lab, {"reboot": {"after": in_seconds(0)}, "hosts": {"names": ["w2"]}, **kit.QUICK}, expect=1
        )
    finally:
        configure_agent(lab, "w2", "")

    assert "did not reboot" in halted["message"] and "inhibited" in halted["message"]
    assert pids(lab) == before
    kit.assert_at_rest(lab)


@pytest.mark.parametrize(("host", "service"), [("w1", "k0s-agent"), ("w2", "k0sworker")])
def test_a_host_that_would_not_start_at_boot_is_refused_and_one_that_stays_away_halts_the_run(
    lab, host, service
):
    def at_boot(wanted):
        systemd = ("systemctl", "enable" if wanted else "disable", service)
        lab.on(
            host,
            *(systemd if host == "w1" else ("rc-update", "add" if wanted else "del", service, "default")),
        )

    at_boot(False)
    lab.stay_off(host)
    try:
        kit.start(
            lab,
            {
                "reboot": {"after": in_seconds(0)},
                "hosts": {"names": [host]},
                **kit.QUICK,
                "healthTimeout": "20s",
            },
        )
        assert f"{service} would not start at boot" in kit.until_wait(lab, "CheckFailed")["reason"]
        assert kit.cordoned(lab) == []
        at_boot(True)

        halted = kit.until_phase(lab, "Halted")
        assert (halted["run"]["reason"], kit.slots(lab), kit.cordoned(lab)) == ("HostNotBack", [host], [host])
        alert = 'k0s_agent_upgrade_halted{reason="HostNotBack",upgrade="k0s",version=""}'
        assert kit.metrics(lab, kit.coordinator(lab))[alert] == 1
    finally:
        at_boot(True) if lab.is_on(host) else lab.boot(host)
    kit.eventually(lambda: not kit.slots(lab), "its slot to be free", 180)
    assert kit.status(lab)["phase"] == "Halted"
