"""Reads all Upgrades together, and asks each trigger in turn whether an Upgrade needs a new run."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from agent.api.decisions import DecisionRecord, read_record
from agent.api.run import Plan
from agent.api.upgrade import Upgrade
from agent.rollout.cluster.snapshot import Snapshot
from agent.rollout.intent import decisions
from agent.rollout.intent.failures import known_failures
from agent.rollout.intent.goal import Goal
from agent.rollout.triggers import backward, forward, systempods

# The first trigger that returns a plan wins. To add a trigger, write its function and list it here.
TRIGGERS: tuple[Callable[[Goal, Snapshot], Plan | None], ...] = (
    backward.rollback_request,
    forward.retry,
    forward.new_release,
    forward.edit,
    backward.late_crash,
    systempods.rollout_resumed,
    forward.scheduled_time,
    forward.reboot_signal,
    forward.expiring_certificates,
    forward.converge,
)


@dataclass(frozen=True)
class Intent:
    """What all Upgrades ask for now."""

    goals: list[Goal]
    # The record of decisions and failures, as it should be stored.
    record: DecisionRecord
    # Whether `record` is stored already, and no Upgrade in the snapshot is older than it. Only then may a run
    # start or a slot be granted, so that every coordinator agrees on which Upgrade decides a host's version.
    recorded: bool


def intent_of(snapshot: Snapshot) -> Intent:
    stored, failures = read_record(snapshot.decisions), known_failures(snapshot)
    living = [each for _, each in sorted(snapshot.upgrades.items()) if not each.metadata.deletion_timestamp]
    goals = [Goal.of(upgrade, snapshot, failures) for upgrade in living]
    claims = [_claim(upgrade, goal) for upgrade, goal in zip(living, goals, strict=True)]
    record = DecisionRecord(
        decisions=decisions.updated(stored.decisions, claims, snapshot.hosts), failures=failures
    )
    deciders, latest = (
        decisions.deciders(record.decisions, claims),
        decisions.latest_by_upgrade(record.decisions),
    )
    stale = any(each.uid in latest and each.is_older_than(latest[each.uid]) for each in claims)
    planned = [_planned(dataclasses.replace(goal, deciders=deciders), snapshot) for goal in goals]
    return Intent(planned, record, recorded=record == stored and not stale)


def goal_of(upgrade: Upgrade, snapshot: Snapshot) -> Goal:
    """Return the goal that the coordinator would see if the cluster held this copy of the Upgrade."""
    snapshot = dataclasses.replace(snapshot, upgrades=snapshot.upgrades | {upgrade.name: upgrade})
    found = (goal for goal in intent_of(snapshot).goals if goal.name == upgrade.name)
    return next(found, None) or Goal.of(upgrade, snapshot)


def _claim(stored: Upgrade, goal: Goal) -> decisions.Claim:
    """Return the version and hosts that the Upgrade claims.

    A followed release counts only once the status holds it.
    """
    if goal.invalid:
        return decisions.Claim(stored, None, None)
    version = stored.target if stored.spec.follow else goal.spec.version
    retrying = bool(goal.retry and goal.last_run and goal.last_run.ended)
    return decisions.Claim(stored, version or None, frozenset(goal.selection.hosts), retrying)


def _planned(goal: Goal, snapshot: Snapshot) -> Goal:
    plans = () if goal.invalid else (trigger(goal, snapshot) for trigger in TRIGGERS)
    plan = next(filter(None, plans), None)
    return dataclasses.replace(goal, plan=plan) if plan else goal
