"""Upgrades that share hosts, on one cluster."""

from datetime import UTC, datetime, timedelta

import pytest

from tests.e2e import kit

IN_THREE_DAYS = [{"start": "00:00", "end": "06:00", "days": [f"{datetime.now(UTC) + timedelta(days=3):%a}"]}]


@pytest.fixture(scope="module")
def lab(start_module_lab):
    lab = start_module_lab(controllers=1, workers=2)
    kit.stand_in_only(lab)
    return lab


def _boot_id(lab, host):
    return lab.on(host, "cat", "/proc/sys/kernel/random/boot_id").stdout


def test_a_run_that_starts_by_itself_lowers_no_version_and_undoes_no_rollback(lab):
    first, second = kit.next_build(lab), kit.next_build(lab)
    kit.run(lab, kit.release_spec(lab, first, reboot={"whenNeeded": True}, converge=True), "standing")
    kit.run(lab, kit.release_spec(lab, second), "later")
    before, boot = kit.processes(lab), _boot_id(lab, "w1")

    lab.on("w1", "touch", "/run/reboot-required")

    kit.eventually(lambda: _boot_id(lab, "w1") != boot, "w1 to reboot", 240)
    status = kit.until_phase(lab, "Complete", "standing")
    after = kit.processes(lab)
    assert (after["c1"], after["w2"], after["w1"][1]) == (before["c1"], before["w2"], second)
    assert status["decidedBy"] == {"later": ["c1", "w1", "w2"]}

    # A rollback goes before a run that waits for its window.
    kit.start(
        lab,
        {
            "restart": {"after": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"},
            "windows": IN_THREE_DAYS,
            **kit.QUICK,
        },
        "waiting",
    )
    kit.until_wait(lab, "Window", "waiting")

    lab.agentctl("rollback", "w2", "--upgrade", "later", timeout=300)

    assert kit.versions(lab) == {"c1": second, "w1": second, "w2": first}
    before = kit.processes(lab)
    kit.until_wait(lab, "Window", "waiting")
    kit.throughout(lambda: kit.processes(lab) == before, "no host restarts", 10)


def test_a_failed_release_is_not_tried_under_another_name_without_a_retry(lab):
    spec = kit.release_spec(lab, kit.next_build(lab), "exit", on=["c1"])
    kit.run(lab, spec, "first-try", expect=1)
    lab.kubectl("delete", "upgrade", "first-try")
    before = kit.processes(lab)

    status = kit.run(lab, spec, "second-try", expect=1)

    assert "failed in run 1 of Upgrade first-try" in status["message"]
    assert kit.processes(lab) == before
