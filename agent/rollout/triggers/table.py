"""Asks each trigger in turn whether an Upgrade needs a new run, and turns the plan into that run."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import asdict, replace

from agent.api.records import DecisionRecord, read_record
from agent.api.requests import Requests
from agent.api.run import ABORTED, Halt, Plan, Run, RunPhase, Trigger
from agent.api.upgrade import Upgrade
from agent.k0s.version import Version
from agent.rollout.cluster.snapshot import Cluster
from agent.rollout.executor.faults import ABORT, RELEASE_FAILED
from agent.rollout.executor.rollout import Rollout
from agent.rollout.intent import decisions
from agent.rollout.intent.completions import completions
from agent.rollout.intent.configs import series_for
from agent.rollout.intent.failures import known_failures
from agent.rollout.intent.goal import Goal
from agent.rollout.system.health import first_record
from agent.rollout.triggers import backward, forward
from agent.rollout.triggers.backward import refused_request
from agent.rollout.triggers.forward import whole_spec

_MOST_VERSIONS_NOTED = 8
# The first trigger that returns a plan wins. To add a trigger, write its function and list it here.
TRIGGERS: tuple[Callable[[Goal, Cluster], Plan | None], ...] = (
    backward.rollback_request,
    forward.retry,
    forward.new_release,
    forward.edit,
    backward.late_crash,
    forward.rollout_resumed,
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


def intent_of(snapshot: Cluster) -> Intent:
    """Read all Upgrades together: which of them sets each host's version, and which need a new run."""
    stored, failures = read_record(snapshot.decisions), known_failures(snapshot)
    living = [each for _, each in sorted(snapshot.upgrades.items()) if not each.metadata.deletion_timestamp]
    goals = [Goal.of(upgrade, snapshot, failures) for upgrade in living]
    upgrades_seen = [_as_seen(upgrade, goal) for upgrade, goal in zip(living, goals, strict=True)]
    record = DecisionRecord(
        decisions=decisions.updated(stored.decisions, upgrades_seen, snapshot.hosts),
        failures=failures,
        completions=completions(snapshot, failures),
    )
    deciders, latest = (
        decisions.deciders(record.decisions, upgrades_seen),
        decisions.latest_by_upgrade(record.decisions),
    )
    stale = any(each.uid in latest and each.is_older_than(latest[each.uid]) for each in upgrades_seen)
    planned = [_with_plan(dataclasses.replace(goal, deciders=deciders), snapshot) for goal in goals]
    return Intent(planned, record, recorded=record == stored and not stale)


def goal_of(upgrade: Upgrade, snapshot: Cluster) -> Goal:
    """Return the goal that the coordinator would see if the cluster held this copy of the Upgrade."""
    snapshot = dataclasses.replace(snapshot, upgrades=snapshot.upgrades | {upgrade.name: upgrade})
    found = (goal for goal in intent_of(snapshot).goals if goal.name == upgrade.name)
    return next(found, None) or Goal.of(upgrade, snapshot)


def _as_seen(stored: Upgrade, goal: Goal) -> decisions.UpgradeSeen:
    """Return the version and hosts that the Upgrade asks for, to work out which Upgrade sets each host's version.

    A release that `spec.follow` has picked counts only once the Upgrade's status holds it.
    """
    if goal.invalid:
        return decisions.UpgradeSeen(stored, None, None)
    version = stored.target if stored.spec.follow else goal.spec.version
    retrying = bool(goal.retry and goal.last_run and goal.last_run.ended)
    return decisions.UpgradeSeen(stored, version or None, frozenset(goal.selection.hosts), retrying)


def _with_plan(goal: Goal, snapshot: Cluster) -> Goal:
    """Return the goal with the plan of a new run, if one is due for a cause such as an edit or a retry."""
    plans = () if goal.invalid else (trigger(goal, snapshot) for trigger in TRIGGERS)
    plan = next(filter(None, plans), None)
    return dataclasses.replace(goal, plan=plan) if plan else goal


def new_run(goal: Goal, snapshot: Cluster, plan: Plan | None = None, last: Run | None = None) -> Run:
    """Build the run for `plan`, or else for the goal's plan.

    Pass the previous run as `last` if the status does not yet show that it has ended.
    """
    plan, last = plan or goal.plan or whole_spec(goal, snapshot), last or goal.last_run
    requests, spec = goal.inherited_requests, goal.spec
    running = {snapshot.members[name].version for name in plan.hosts if name in snapshot.members}
    binaries = spec.binaries if plan.work.release else ()
    run = Run(
        id=last.id + 1 if last else 1,
        inputs=goal.inputs,
        started=snapshot.stamp,
        phase=RunPhase.QUEUED,
        digests={each.arch: each.sha256 for each in binaries if each.sha256 and not each.version},
        system=first_record(last),
        images=last.images if last and plan.rollback else None,
        config_series=series_for(goal, plan, last, snapshot),
        previous=tuple(map(str, sorted(filter(None, running))))[:_MOST_VERSIONS_NOTED],
        reason=_undone_failure_code(plan, last),
        asked="" if plan.work.release else spec.version or "",
        retry=_consumed_retry_value(goal, plan, last),
        retried=plan.trigger == Trigger.RETRY,
        paused=requests.pause,
        skip=requests.skip,
        **asdict(plan),
    )
    rollout = rollout_at_start(goal, run, snapshot)
    return replace(run, path=tuple(map(str, rollout.stops)), restarts=len(itinerary(rollout)))


def rollout_at_start(goal: Goal, run: Run, snapshot: Cluster) -> Rollout:
    """Return the Rollout of a run that is not stored yet, without the requests that named the previous run."""
    return Rollout(dataclasses.replace(goal, requests=Requests(run.id, skip=run.skip)), run, snapshot)


def refused_start(goal: Goal, snapshot: Cluster) -> Halt | None:
    """Return the halt with which the goal's new run must end as it starts, or None if it can go ahead."""
    if goal.inherited_requests.abort and not (goal.plan and goal.plan.trigger == Trigger.LATE_CRASH):
        return Halt(ABORTED, ABORT)
    if goal.rollback:
        return Halt("NoWayBack", refusal) if (refusal := refused_request(goal, snapshot)) else None
    return Halt("NoSuchHost", goal.selection.fault) if goal.selection.fault else None


def _undone_failure_code(plan: Plan, last: Run | None) -> str:
    """Return the code of the failure that an automatic rollback undoes, or "" for any other run."""
    if plan.trigger == Trigger.LATE_CRASH:
        return RELEASE_FAILED
    if plan.trigger == Trigger.UNDO and last:
        return "SystemDown" if plan.version else last.reason
    return ""


def _consumed_retry_value(goal: Goal, plan: Plan, last: Run | None) -> str:
    """Return the value of `spec.retry` that the new run records as handled. Any other value asks for a retry."""
    if not plan.rollback or last is None:
        return goal.spec.retry or ""
    # Keep a pending change of spec.retry, so that it still applies after this rollback. If a person asked for
    # the rollback, only a change made after that request stays pending.
    return goal.requests.seen.retry if goal.rollback and goal.requests.seen else last.retry


def itinerary(rollout: Rollout) -> list[tuple[str, Version]]:
    """The restarts for a new version that are still to come, in order."""
    restarts = [
        (rollout.rank(member, version), at, member.name, version)
        for at, member in enumerate(rollout.members)
        for version in rollout.routes[member.name]
        if version != member.version
    ]
    return [(name, version) for _, _, name, version in sorted(restarts)]
