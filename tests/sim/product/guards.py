"""Proof that the scenarios can fail: with the protection of any one rule taken out, some scenario breaks that rule."""

from typing import NamedTuple
from unittest import mock

from msgspec.structs import replace

from agent.api.run import Rules
from agent.rollout import decide, queue
from agent.rollout.executor import faults
from agent.rollout.executor.rollout import Rollout
from agent.rollout.intent import decisions, follow
from agent.rollout.intent.goal import Goal
from agent.rollout.report import status
from agent.rollout.triggers import backward, forward, table
from tests.sim.product.scenario import play

MOST_SCENARIOS = 300


class Guard(NamedTuple):
    rule: int
    # The themes in which the guard matters. The search plays only these, so that it ends soon.
    themes: tuple[str, ...]
    # The arguments of `mock.patch.object` that take the guard out.
    removal: tuple


def _without_trigger(trigger):
    return table, "TRIGGERS", tuple(each for each in table.TRIGGERS if each is not trigger)


class _StubbornQueue(queue.Queue):
    def gives_way_until(self, waits, now):
        return None


def _first_come_first_served(goals, snapshot):
    found = queue.queue_of(goals, snapshot)
    entries = sorted(found.entries, key=lambda each: (not each.started, each.run.started))
    return _StubbornQueue(entries, found.halting)


GUARDS = {
    "drift is judged against the target": Guard(1, ("converge",), (status, "_is_drift", lambda *_: False)),
    "converge closes the gap to the target": Guard(1, ("converge",), _without_trigger(forward.converge)),
    "only the deciding Upgrade changes a version": Guard(
        2, ("converge",), (Goal, "decides", lambda *_: True)
    ),
    "an overruled Upgrade names the other": Guard(2, (), (status, "_decided_by_others", lambda *_: {})),
    "windows": Guard(2, ("windows",), (Rollout, "closed_window", None)),
    "a followed release lowers no version": Guard(3, ("follow",), (forward, "AUTOMATIC_RULES", Rules())),
    "a followed release spares rollbacks": Guard(
        3, ("follow", "rollbacks"), (decisions._DecisionUpdate, "_rolled_back_by_others", lambda *_: set())
    ),
    "a reboot that is due gets a run": Guard(3, ("upkeep",), _without_trigger(forward.reboot_signal)),
    "a dead worker starts no run": Guard(4, ("upkeep", "absence"), (forward, "is_dead", lambda _: False)),
    "a rollback ignores windows and Freezes": Guard(
        5,
        ("rollbacks", "freezes"),
        (backward, "ROLLBACK_RULES", replace(backward.ROLLBACK_RULES, scheduled=True)),
    ),
    "a run that waits gives way": Guard(
        6, ("windows", "upkeep"), (decide, "queue_of", _first_come_first_served)
    ),
    "a failed release needs a retry": Guard(7, ("failures",), (faults, "failure_among", lambda *_: None)),
    "a withdrawn release is dropped": Guard(
        8, ("follow", "windows"), (follow.Follower, "without_withdrawn", lambda _, following: following)
    ),
    "a late crash halts a Complete Upgrade": Guard(
        9, ("late crashes",), (Goal, "failure_after_completion", None)
    ),
    "a crashed host goes back": Guard(9, ("late crashes",), _without_trigger(backward.late_crash)),
    "a Freeze holds the run": Guard(10, ("freezes",), (Rollout, "pause", None)),
    "requests survive kubectl replace": Guard(
        10, ("requests", "windows"), (status, "_copy_of_requests", lambda *_: "")
    ),
}


def play_without(name, seed, story=None):
    guard = GUARDS[name]
    with mock.patch.object(*guard.removal):
        return play(seed, story, guard.themes)


def catch(name):
    """The first seed that breaks the guard's rule without the guard, and keeps the rules with it."""
    rule, themes, _ = GUARDS[name]
    for seed in range(MOST_SCENARIOS):
        broken = str(play_without(name, seed).error).startswith(f"rule {rule}:")
        if broken and play(seed, themes=themes).error is None:
            return seed
    return None
