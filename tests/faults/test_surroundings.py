"""One controller and two workers, the second on OpenRC. What a run depends on fails under it."""

import contextlib

import pytest

from tests.e2e import kit
from tests.e2e.witness import Witness
from tests.faults.mirror import mirror
from tests.faults.outside import K0S, UPGRADES, Outside, replace_binary

WORKERS = ["w1", "w2"]
BINARIES, STATE = "/usr/local/bin", "/var/lib/k0s-agent"


@pytest.fixture(scope="module")
def outside(start_module_lab):
    """On w1, the binary and the journal each have a file system of their own, which a test can fill."""
    lab = start_module_lab(controllers=1, workers=2, openrc=["w2"], k0s=None)
    script = f"""
        systemctl stop k0s-agent k0sworker
        for folder in {BINARIES} {STATE}; do
            mount -t tmpfs -o size=4g tmpfs /mnt; cp -a $folder/. /mnt; mount --bind /mnt $folder; umount /mnt
        done
        systemctl start k0s-agent k0sworker"""
    lab.on("w1", "sh", "-ec", script)
    outside = Outside(lab)
    outside.assert_settled("w1", lab.layout.version, outside.binary("w1"))
    return outside


@contextlib.contextmanager
def _full(lab, folder):
    shrink = f"mount --options-mode ignore -o remount,size=$(($(df --output=used {folder} | tail -1) + 64))k {folder}"
    lab.on("w1", "sh", "-ec", f"{shrink}; ! cat /dev/zero >{folder}/filler")
    try:
        yield
    finally:
        lab.on(
            "w1", "sh", "-ec", f"rm {folder}/filler; mount --options-mode ignore -o remount,size=4g {folder}"
        )


@contextlib.contextmanager
def _no_api(lab):
    kit.service(lab, "c1", "stop")
    try:
        yield
    finally:
        kit.service(lab, "c1", "start")


def _installed(outside, host):
    return outside.running(host)[1], outside.binary(host)


def test_a_worker_that_is_partitioned_mid_switch_keeps_its_slot_and_finishes_afterwards(outside):
    lab, spec, other = outside.lab, outside.spec(WORKERS), outside.running("w2")

    with Witness(lab) as witness:
        with outside.frozen_at("w1", "Stop", spec):
            lab.partition("w1")
        try:
            outside.until_local("w1", "Verifying", "NoApi")
            assert outside.binary("w1") == spec["binaries"][0]["sha256"]
            assert (outside.slots(), outside.cordoned(), outside.running("w2")) == (["w1"], ["w1"], other)
            assert outside.status()["progress"] == "0/2"
        finally:
            lab.heal("w1")
        outside.assert_completes(spec)

    witness.assert_promises(WORKERS)


def test_with_no_api_server_during_verify_a_worker_waits_and_keeps_the_new_version(outside):
    spec = outside.spec(["w1"])

    with Witness(outside.lab) as witness:
        with contextlib.ExitStack() as outage:
            with outside.frozen_at("w1", "Start", spec):
                outage.enter_context(_no_api(outside.lab))
            waiting = outside.until_local("w1", "Verifying", "NoApi")
            kit.throughout(lambda: outside.local("w1")["phase"] == "Verifying", "it waits", 3)
        outside.assert_completes(spec)

    assert waiting["wait"]["remedy"] and waiting["wait"]["deadline"] and not waiting["healthy"]
    witness.assert_promises(["w1"])


def test_with_no_api_server_during_a_rollback_a_worker_puts_the_old_binary_back(outside):
    spec, old = outside.spec(["w2"], "exit"), _installed(outside, "w2")

    with Witness(outside.lab) as witness:
        with contextlib.ExitStack() as outage:
            with outside.frozen_at("w2", "back/Stop", spec):
                outage.enter_context(_no_api(outside.lab))
            outside.until_local("w2", "RollingBack", "NoApi")
            assert outside.binary("w2") == old[1]
        assert "w2 rolled back" in outside.until_ended()["message"]
        assert outside.assert_settled("w2", *old)["phase"] == "RolledBack"

    witness.assert_promises(["w2"])


def test_a_full_disk_during_staging_holds_every_host_until_there_is_room(outside):
    spec = outside.spec(WORKERS)

    with Witness(outside.lab) as witness:
        with _full(outside.lab, BINARIES):
            outside.start(spec)
            outside.until_local("w2", "Prepared")
            blocked = outside.until_local("w1", "Blocked")
            kit.eventually(lambda: f"w1: {blocked['message']}" in outside.status()["message"], "its reason")
            assert (outside.status()["phase"], outside.slots()) == ("Preparing", [])
        outside.assert_completes(spec)

    assert BINARIES in blocked["message"] and "Free some space" in blocked["wait"]["remedy"]
    witness.assert_promises(WORKERS)


def test_a_journal_that_cannot_be_written_mid_switch_stops_progress_but_not_the_rollback(outside):
    spec, old = outside.spec(WORKERS), _installed(outside, "w1")

    with Witness(outside.lab) as witness:
        with contextlib.ExitStack() as disk:
            with outside.frozen_at("w1", "Verify", spec):
                disk.enter_context(_full(outside.lab, STATE))
            kit.eventually(lambda: _installed(outside, "w1") == old, "the old k0s to run")
            kit.eventually(lambda: "No space left" in outside.status()["message"], "the cause to be shown")
            assert outside.slots() == ["w1"]
        assert f"w1 rolled back: cannot write {STATE}/journal.json" in outside.until_ended()["message"]
        assert outside.assert_settled("w1", *old)["phase"] == "RolledBack"

    witness.assert_promises(WORKERS)
    assert witness.order() == ["w1"]


@pytest.mark.parametrize(
    ("manner", "cause"), [("stalled", "sent nothing for"), ("truncated", "cannot download")]
)
def test_a_download_that_breaks_off_is_named_and_resumed_before_any_host_restarts(outside, manner, cause):
    lab, spec, offsets = outside.lab, outside.spec(WORKERS), []

    def badly_at_first(address, offset):
        if address != lab.address("w2"):
            return "whole"
        offsets.append(offset)
        return "whole" if offsets[1:] else manner

    with mirror(lab, spec["version"], manner=badly_at_first) as binary, Witness(lab) as witness:
        outside.start({**spec, "binaries": [binary]})
        outside.assert_completes(spec)

    assert len(offsets) == 2 and offsets[0] == 0 < offsets[1]
    assert any(cause in moment.hosts["w2"]["status"]["message"] for moment in witness.moments)
    witness.assert_promises(WORKERS)


@pytest.mark.parametrize("host", WORKERS)
def test_a_k0s_that_will_not_stop_is_killed_before_its_binary_is_replaced(outside, host):
    """OpenRC kills it by itself. systemd is told never to, which leaves it to the agent."""
    lab = outside.lab
    if lab.init(host) == "systemd":
        folder = "/etc/systemd/system/k0sworker.service.d"
        drop_in = f"mkdir -p {folder}; printf '[Service]\\nTimeoutStopSec=infinity\\n' >{folder}/patient.conf"
        lab.on(host, "sh", "-ec", f"{drop_in}; systemctl daemon-reload")
    stubborn, spec = outside.spec([host], "no-stop"), outside.spec([host])
    outside.start(stubborn)
    outside.assert_completes(stubborn)
    pid = outside.running(host)[0]

    outside.start(spec)
    outside.until_local(host, "Switching", "Stopping")
    kit.eventually(lambda: outside.binary(host) == spec["binaries"][0]["sha256"], "the new binary", 150)

    assert not lab.layout.host(host).exists(f"/proc/{pid}/fd/0")
    outside.assert_completes(spec)


def test_an_upgrade_that_is_edited_mid_switch_lets_that_host_finish_and_then_starts_anew(outside):
    first, second, orders = outside.spec(WORKERS), outside.spec(WORKERS), outside.orders_begun()

    with Witness(outside.lab) as witness:
        with outside.frozen_at("w1", "Start", first):
            assert outside.ask(f"{UPGRADES}/k0s", "PATCH", {"spec": second})
            kit.eventually(outside.status, "the coordinator to see the edit")
            assert outside.slots() == ["w1"]
        ended = outside.assert_completes(second)

    assert [run["result"] for run in ended["history"]] == ["Superseded"]
    assert outside.orders_begun() == {**orders, "w1": orders["w1"] + 2, "w2": orders["w2"] + 1}
    witness.assert_promises(WORKERS)


def test_an_upgrade_that_is_deleted_mid_switch_lets_that_host_finish_and_moves_no_other(outside):
    spec, other = outside.spec(WORKERS), outside.running("w2")

    with Witness(outside.lab) as witness:
        with outside.frozen_at("w1", "Start", spec):
            assert outside.ask(f"{UPGRADES}/k0s", "DELETE")
            outside.until_local("w2", "Idle")
            assert (outside.slots(), outside.cordoned()) == (["w1"], ["w1"])
        outside.assert_settled("w1", spec["version"], spec["binaries"][0]["sha256"])

    assert outside.running("w2") == other
    witness.assert_promises(WORKERS)


def test_a_binary_that_someone_else_puts_in_place_after_the_last_check_halts_the_run_and_stays(outside):
    lab, spec, before = outside.lab, outside.spec(["w2"]), outside.running("w2")
    version = outside.next_build()

    with outside.frozen_at("w2", "Stop", spec):
        theirs = replace_binary(lab, "w2", version)
    ended = outside.until_ended()

    assert f"someone else has changed {K0S}, so k0s was not touched" in ended["message"]
    assert (ended["phase"], outside.running("w2")) == ("Halted", before)
    outside.assert_settled("w2", before[1], theirs)
    outside.clear()
    kit.service(lab, "w2", "restart")
    outside.assert_settled("w2", version, theirs)


def test_a_datastore_that_is_restored_mid_run_halts_it_and_later_runs_work(outside):
    """The backup is from before the first order. It comes back while the second host is switching."""
    lab, spec, backups = outside.lab, outside.spec(WORKERS), []

    def after_a_backup(address, offset):
        if address == lab.address("w2") and not backups:
            backups.append(lab.on("c1", "k0s", "backup", "--save-path", "/root"))
        return "whole"

    with (
        mirror(lab, spec["version"], manner=after_a_backup) as binary,
        outside.frozen_at("w2", "Verify", {**spec, "binaries": [binary]}),
        _no_api(lab),
    ):
        restore = "rm -r /var/lib/k0s/etcd; k0s restore --config-out /tmp/k0s.yaml /root/k0s_backup_*"
        lab.on("c1", "sh", "-ec", restore)
    ended = outside.until_ended()

    assert ended["phase"] == "Halted" and "the datastore was restored" in ended["message"], ended
    for host in WORKERS:
        outside.assert_settled(host, spec["version"], binary["sha256"])
    later = outside.spec(WORKERS)
    with Witness(lab) as witness:
        outside.start(later)
        outside.assert_completes(later)
    witness.assert_promises(WORKERS)
