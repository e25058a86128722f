"""When a host is due for a restart or a reboot, and how it goes through one."""

import os
import time
from datetime import UTC, datetime, timedelta
from typing import get_args

import pytest

from agent.api.configpatch import REMOVED, merged
from agent.api.errors import AgentError
from agent.api.host import RebootStep, RestartStep, Upkeep
from agent.api.profiles import lacking, undoing
from agent.host import children, reboots
from agent.host.decide import states
from agent.host.state import tasks
from agent.host.state.decision import Timers
from agent.host.state.journal import AttemptState
from agent.runtime.config import RebootSettings
from tests.unit.host.kit import BEGAN, DOWN, NEW, OLD, at, gist, seen

THEN = datetime(2030, 1, 1, tzinfo=UTC)
EARLIER = THEN - timedelta(seconds=1)
REBOOT = RebootSettings()


@pytest.mark.parametrize(
    ("step", "upkeep", "due"),
    [
        (RestartStep(THEN), Upkeep(started=EARLIER), True),
        (RestartStep(THEN), Upkeep(started=THEN), False),
        (RestartStep(THEN), Upkeep(), None),
        (RestartStep(None, THEN), Upkeep(certificates_expire=EARLIER), True),
        (RestartStep(None, THEN), Upkeep(certificates_expire=THEN), False),
        (RestartStep(THEN, THEN), Upkeep(started=THEN), None),
        (RebootStep(THEN), Upkeep(booted=EARLIER), True),
        (RebootStep(THEN), Upkeep(booted=THEN, reboot_needed="a file"), False),
        (RebootStep(None, True), Upkeep(reboot_needed="a file"), True),
        (RebootStep(None, True), Upkeep(reboot_needed=""), False),
        (RebootStep(None, True), Upkeep(), None),
    ],
)
def test_what_is_not_known_is_never_taken_for_done(step, upkeep, due):
    assert step.due(upkeep) is due


@pytest.mark.parametrize(
    ("attempt", "facts", "leads_to"),
    [
        (at(AttemptState.STOP, reboot=REBOOT), seen(process=OLD, files="both"), "Reboot"),
        (at(AttemptState.STOP, reboot=REBOOT), seen(process=OLD), "Stop STOP"),
        (at(AttemptState.STOP, reboot=REBOOT), seen(service=DOWN, files="new"), "Reboot"),
        (at(AttemptState.STOP, reboot=REBOOT, rebooted=True), seen(process=NEW, files="new"), "Start"),
        (at(AttemptState.REBOOT, reboot=REBOOT), seen(files="new"), "Reboot REBOOT"),
        (at(AttemptState.REBOOT, reboot=REBOOT), seen(files="new", boot="second"), "Stop"),
        (at(AttemptState.REBOOT, reboot=REBOOT), seen(300, files="new"), "Start"),
        (at(AttemptState.REBOOT, reboot=REBOOT), seen(files="new", result=AgentError("inhibited")), "Start"),
        (at(AttemptState.REBOOT, reboot=REBOOT), seen(files="new", released=True), "Start"),
        (
            at(AttemptState.REBOOT, reboot=REBOOT),
            seen(files="new", shutting_down=True),
            "Reboot waits:Rebooting",
        ),
    ],
)
def test_a_host_reboots_once_with_its_new_files_in_place(attempt, facts, leads_to):
    assert gist(states.decide(attempt, Timers(), facts)) == leads_to


def test_a_release_does_not_start_k0s_on_a_host_that_has_been_told_to_go_down():
    move = states.decide(
        at(AttemptState.REBOOT, reboot=REBOOT), Timers(stop_asked=BEGAN), seen(files="new", released=True)
    )

    assert move.attempt.state is AttemptState.REBOOT


def test_every_task_that_a_decision_can_ask_for_has_a_result():
    of_others = {tasks.ReadReleases, tasks.ReadProven, tasks.Notify, tasks.CheckStep, tasks.ReadNetwork}

    assert set(get_args(tasks.Task)) - of_others == children._RESULTS.keys()


def test_a_signal_file_counts_only_if_it_is_from_this_boot(tmp_path, monkeypatch):
    monkeypatch.setattr(reboots, "_SIGNAL_FILES", ())
    settings = RebootSettings(signal_file=str(file := tmp_path / "reboot"))
    assert reboots.file_signal(settings) is None
    file.touch()
    assert reboots.file_signal(settings) == f"{file} exists"
    os.utime(file, (0, 0))
    assert reboots.file_signal(settings) is None


def test_no_signal_is_claimed_until_the_command_has_answered(tmp_path, monkeypatch):
    monkeypatch.setattr(reboots, "_SIGNAL_FILES", ())
    os.mkfifo(gate := tmp_path / "gate")
    watch = reboots.RebootSignals(RebootSettings(signal_command=("cat", str(gate))))
    assert watch.look() is None

    gate.write_text("")
    while (found := watch.look()) is None:
        time.sleep(0.01)

    assert found == "`cat` asks for it"


@pytest.mark.parametrize(
    ("actual", "wanted", "lacks"),
    [
        ({"maxPods": 110}, {"maxPods": 200}, ["maxPods"]),
        ({"syncFrequency": "1m0s"}, {"syncFrequency": "60s"}, []),
        ({}, {"rotateCertificates": False, "maxPods": 0}, []),
        ({}, {"failSwapOn": False}, ["failSwapOn"]),
        ({}, {"resolvConf": ""}, ["resolvConf"]),
        ({"evictionHard": {"a": "1%"}}, {"evictionHard": {"a": "1%", "b": "2%"}}, ["evictionHard.b"]),
        ({"maxPods": 200}, {"maxPods": REMOVED}, ["maxPods"]),
    ],
)
def test_a_profile_is_compared_as_k0s_writes_it_and_can_be_undone(actual, wanted, lacks):
    assert lacking(actual, wanted) == lacks
    assert merged(merged(actual, wanted), undoing(actual, wanted)) == actual
