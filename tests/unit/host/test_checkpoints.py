"""A changed policy of the kubelet's CPU manager, and a kubelet that does not survive its start."""

import json
import os
import time

import pytest
from msgspec.structs import replace

from agent.api.configpatch import REMOVED
from agent.api.host import Step
from agent.host import facts, health
from agent.host.decide import states
from agent.host.files import swap
from agent.host.state.decision import Timers
from agent.host.state.journal import AttemptState
from agent.k0s.install import Process
from tests.unit.host.kit import BEFORE, INSTALL, NEW, at, gist, seen


def turn(folder, values, state=AttemptState.STOP):
    step = Step("step", "k0s", 1, profiles={"default": values})
    (folder / "k0s").write_text("k0s")
    return at(
        state,
        step=step,
        staged=None,
        probation=0,
        install=replace(INSTALL, binary=str(folder / "k0s"), data_dir=str(folder)),
    )


def written(folder, policy):
    (file := folder / "kubelet/cpu_manager_state").parent.mkdir(exist_ok=True)
    file.write_text(json.dumps({"policyName": policy, "checksum": 1}))
    return file


@pytest.mark.parametrize(
    ("stored", "values", "stays"),
    [
        ("none", {"cpuManagerPolicy": "static"}, False),
        ("static", {"cpuManagerPolicy": REMOVED}, False),
        ("static", {"cpuManagerPolicy": "static", "maxPods": 50}, True),
        ("static", {"maxPods": 50}, True),
    ],
)
def test_the_checkpoint_is_removed_only_if_the_policy_changes(tmp_path, stored, values, stays):
    file, attempt = written(tmp_path, stored), turn(tmp_path, values)
    before = swap.prepare(attempt, replace(BEFORE, process=None))
    assert (file.exists(), swap.on_disk(attempt, before).new) == (True, stays)

    swap.install(attempt, before)

    assert (file.exists(), swap.on_disk(attempt, before).new) == (stays, True)


def test_going_back_removes_the_checkpoint_that_the_new_kubelet_wrote(tmp_path):
    written(tmp_path, "none")
    attempt = turn(tmp_path, {"cpuManagerPolicy": "static"})
    before = swap.prepare(attempt, replace(BEFORE, process=None))
    file = written(tmp_path, "static")
    assert not swap.on_disk(attempt, before).old

    swap.restore(attempt, before)

    assert (file.exists(), swap.on_disk(attempt, before).old) == (False, True)


def test_a_kubelet_that_has_gone_when_a_probation_of_no_time_ends_is_rolled_back(tmp_path):
    attempt = turn(tmp_path, {"maxPods": 50}, AttemptState.VERIFY)
    proof = facts._shortfall(attempt, NEW)

    def move_after(seconds):
        return gist(
            states.decide(
                attempt, Timers(failing_since=0), facts._with_shortfall(seen(seconds, process=NEW), proof)
            )
        )

    assert (move_after(1), move_after(300)) == ("Verify waits:Verifying", "StopNew")


@pytest.mark.parametrize(("age", "socket_age", "starting"), [(1, 500, True), (1, 0, False), (20, 500, False)])
def test_a_young_kubelet_is_not_healthy_before_its_managers_have_started(
    tmp_path, monkeypatch, age, socket_age, starting
):
    monkeypatch.setattr(health, "_DEVICE_SOCKET", socket := tmp_path / "kubelet.sock")
    socket.touch()
    os.utime(socket, (time.time() - socket_age,) * 2)

    assert health._still_starting(Process(1, "", time.clock_gettime(time.CLOCK_BOOTTIME) - age)) is starting
