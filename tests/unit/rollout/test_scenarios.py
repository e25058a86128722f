"""A sample of the scenarios of the whole product, and proof that they notice when a rule's guard is removed."""

import json
from unittest import mock

import pytest

from tests.sim.product import guards, scenario
from tests.sim.product.__main__ import main, play_all, trace


def told(seed):
    lines = []
    trace(seed, out=lines.append)
    return lines


def test_a_sample_of_scenarios_keeps_the_rules_and_plays_every_act():
    tally = play_all(range(150))

    assert tally.violations == []
    acts = (act for weights in (scenario.COMMON, *scenario.THEMES.values()) for act in weights)
    mishaps = ("failed turn", "late crash", "coordinator change", "turn of a rollback")
    events = (*(act.__name__.replace("_", " ") for act in acts), *mishaps)
    assert [each for each in events if not tally.events[each]] == []


def test_a_scenario_plays_the_same_whatever_was_played_before_it():
    first = told(7)
    play_all(range(3))

    assert told(7) == first
    assert first[-1] == "It kept the rules."


def test_each_of_the_ten_rules_has_a_guard():
    assert {guard.rule for guard in guards.GUARDS.values()} == set(range(1, 11))


@pytest.mark.parametrize("guard", guards.GUARDS)
def test_a_scenario_breaks_the_rule_without_its_guard(guard):
    assert guards.catch(guard) is not None


def test_a_scenario_that_fails_is_told_up_to_its_violation(capsys):
    guard = "a failed release needs a retry"

    assert main(["--trace", str(guards.catch(guard)), "--without", guard]) == 1

    *story, turn, verdict = capsys.readouterr().out.splitlines()
    assert any("which goes back to" in line for line in story)
    assert " goes from " in turn
    assert verdict.startswith("VIOLATION rule 7")


def test_the_report_counts_the_violations_of_each_rule(tmp_path):
    path = tmp_path / "scenarios.json"

    with mock.patch.object(*guards.GUARDS["an overruled Upgrade names the other"].removal):
        assert main(["--scenarios", "100", "--jobs", "1", "--report", str(path)]) == 1

    report = json.loads(path.read_text())
    assert (report["scenarios"], report["violationsByRule"]) == (100, {"rule 2": len(report["violations"])})
