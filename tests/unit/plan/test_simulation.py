"""A sample of the simulation, and proof that it can fail: it notices each guard that is removed."""

import json

import pytest

from tests.sim import guards
from tests.sim.__main__ import Tally, main, play, replay
from tests.sim.schedule import SEEDS_PER_SCENARIO

# Where the search for each guard's seed starts. That only saves time: after a change to the decisions a later
# seed may be the first to show the break. `python -m tests.sim --guards --schedules 0` prints them afresh.
FIRST_SEEDS = {}


def told(seed):
    lines = []
    replay(seed, lines.append)
    return lines


def test_a_sample_of_schedules_keeps_the_promises():
    tally = Tally()
    for first in range(0, 30 * SEEDS_PER_SCENARIO, SEEDS_PER_SCENARIO):
        tally.add(play(range(first, first + 10)))

    assert (tally.schedules, tally.violations) == (300, [])
    faults = ("stale read", "lost reply", "agent crash", "coordinator crash", "power cut", "clock jump")
    outcomes = ("Upgrade Complete", "Upgrade Halted", "host RolledBack", "restart in a storm")
    assert min(tally.faults[each] for each in faults) >= 10
    assert min(tally.outcomes[each] for each in outcomes) >= 10


def test_a_seed_plays_the_same_whatever_was_played_before_it():
    first = told(3)
    play(range(20))

    assert told(3) == first
    assert first[-1].startswith("It kept the promises")


@pytest.mark.parametrize("guard", guards.GUARDS)
def test_the_simulation_fails_without_the_guard(guard):
    assert guards.catch(guard, FIRST_SEEDS.get(guard, 0)) is not None


def test_a_failing_seed_is_told_up_to_its_violation(capsys):
    guard = "only our cordon is lifted"
    seed = guards.catch(guard, FIRST_SEEDS.get(guard, 0))

    assert main(["--trace", str(seed), "--without", guard]) == 1

    *before, cause, verdict = capsys.readouterr().out.splitlines()
    assert any("FAULT foreign cordon" in line for line in before)
    assert "unschedulable=False" in cause
    assert verdict.startswith("VIOLATION cordons")
    assert main(["--trace", str(seed)]) == 0


def test_the_command_reports_on_a_range_of_seeds(tmp_path):
    path, first = tmp_path / "sim.json", SEEDS_PER_SCENARIO - 2

    assert main(["--first", str(first), "--schedules", "5", "--jobs", "1", "--report", str(path)]) == 0

    report, alone = json.loads(path.read_text()), play(range(first, first + 5))
    assert (report["schedules"], report["steps"], report["violations"]) == (5, alone.steps, [])
    assert report["faults"] == alone.faults
