"""`agentctl abort`, `retry`, `skip` and `release`, which store requests about the current run."""

import argparse
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from agent.api.core import Lease
from agent.api.errors import AgentError, BadInput
from agent.api.kinds import HOST
from agent.api.meta import NAMESPACE
from agent.api.requests import (
    RELEASED_ANNOTATION,
    REQUESTER_ANNOTATION,
    REQUESTS_ANNOTATION,
    Requests,
    asked,
    requests_for,
)
from agent.api.slots import Slot
from agent.api.units import some
from agent.api.upgrade import Upgrade
from agent.api.upgradekinds import UPGRADE
from agent.api.validation import checked_upgrade
from agent.cli.cluster.access import (
    Connection,
    connect,
    named,
    phase_of,
    retry_on_conflict,
    survey,
    warn_if_no_coordinator,
)
from agent.cli.cluster.follow import follow
from agent.cli.cluster.freezes import warn_of_freezes
from agent.cli.cluster.judgement import upgrade_state
from agent.cli.cluster.requester import asker, confirm_runs, record
from agent.cli.output import answer, confirm, current_scope, note, now, set_scope, suggested
from agent.rollout.cluster.snapshot import Cluster
from agent.rollout.executor.gates import still_held_by
from agent.rollout.executor.rollout import Rollout
from agent.rollout.intent.goal import Goal, asked_for, inputs_hash
from agent.rollout.triggers.table import goal_of, new_run

_LOOK = "See `agentctl status --cluster`."


def abort(args: argparse.Namespace) -> int:
    with connect(args) as cluster:
        upgrade = _under_way(cluster, args.upgrade)
        request(cluster, upgrade, abort=True)
        return done(
            cluster,
            args,
            upgrade,
            "will halt. Hosts that are already restarting will finish, and none is rolled back.",
        )


def retry(args: argparse.Namespace) -> int:
    """Run `agentctl retry`: ask for a new run of an Upgrade whose run has ended, preferring one that is not Ready."""
    with connect(args) as cluster:
        ended = [each for each in cluster.upgrades(args.upgrade) if each.status.run and not unfinished(each)]
        unmet = [each for each in ended if not upgrade_state(each, ()).ready or each.status.drift]
        upgrade = only_candidate(unmet or ended, args.upgrade, "has ended")
        # This raises if the spec is invalid, which no retry could fix.
        spec = checked_upgrade(upgrade)
        confirm_runs(cluster, args, lambda: [replace(upgrade, spec=spec)])
        run = requests_for(upgrade).run
        stored = request(cluster, upgrade, may_lapse=True, retry=True)
        effect = "will be followed by a new one."
        if skipped := requests_for(upgrade).skip:
            effect += f" The new run includes {some(skipped)} again."
        warn_of_freezes(cluster, [upgrade.name])
        if args.no_wait:
            return done(cluster, args, upgrade, effect)
        announce(cluster, args, upgrade, effect)
        return follow(cluster, [stored], args.json, after_run=run)


def skip(args: argparse.Namespace) -> int:
    """Run `agentctl skip`: let the run go on without a host. Fail if the run still cannot finish without it."""
    with connect(args) as cluster:
        host = named(cluster.hosts(), args.host, "Host").name
        upgrade = _under_way(
            cluster, args.upgrade, "Run `agentctl retry --no-wait` first, and then skip the host."
        )
        stored = _skip(cluster, upgrade, host)
        if any(slot.host == host for slot in cluster.slots()):
            remedy = suggested("agentctl", "release", host)
            note(
                f"warning: the turn of {host} has already begun. If that host is off for good, run {remedy}."
            )
        if cause := _still_held(cluster, stored, host):
            announce(cluster, args, upgrade, f"skips {host}, and cannot end without it.")
            raise AgentError(f"{host} is skipped, but the run cannot go on to its end: {cause}")
        return done(cluster, args, upgrade, f"will go on without {host}.", host=host)


def _still_held(cluster: Connection, upgrade: Upgrade, host: str) -> str | None:
    """Return why the run cannot finish even with this host skipped, or None if it can."""
    snapshot, _ = survey(cluster, workloads=False)
    goal = goal_of(upgrade, snapshot)
    if goal.invalid or host not in snapshot.members:
        return None
    rollout = Rollout(goal, goal.run or new_run(goal, snapshot), snapshot)
    restarts = any(step.may_restart for step in rollout.steps.values())
    return still_held_by(snapshot.members[host], rollout.pending if restarts else [], rollout.target)


def release(args: argparse.Namespace) -> int:
    """Run `agentctl release`: take back a dead host's slot, its permission to be down, so that others can restart."""
    with connect(args) as cluster:
        host = named(cluster.hosts(), args.host, "Host").name
        slot = _slot_of(cluster, host, args.upgrade)
        if not args.yes:
            confirm(
                f"Cluster: {cluster.described}",
                f"Releasing {host} lets another host go down. If {host} is only cut off, and still restarting k0s,",
                "more hosts may be down than the Upgrade allows, and etcd may lose its quorum.",
                question="Is it off, or beyond repair?",
                otherwise="nothing was released",
            )
        # Skip the host before freeing its slot, or the coordinator would give it the next slot.
        upgrade = next((each for each in cluster.upgrades() if each.name == slot.upgrade), None)
        if upgrade and has_active_or_due_run(upgrade):
            _skip(cluster, upgrade, host)
        # The annotation holds the slot's id, so the request is safe to repeat and cannot free a later slot.
        annotations = {RELEASED_ANNOTATION: str(slot.id)}
        stored = cluster.client.patch(HOST, host, {"metadata": {"annotations": annotations}}, NAMESPACE)
        message = f"The turn of {host} will be ended."
        record(cluster.client, upgrade or stored, "release", message)
        warn_if_no_coordinator(cluster)
    result = {
        "request": "release",
        "upgrade": slot.upgrade,
        "host": host,
        "slot": slot.id,
        "message": message,
    }
    answer(args.json, result, message)
    return 0


def _slot_of(cluster: Connection, host: str, upgrade: str | None) -> Slot:
    """Return the host's slot (its permission to be down), or raise an error that names the hosts that hold one."""
    slots = [slot for slot in cluster.slots() if upgrade in (None, slot.upgrade)]
    for slot in slots:
        if slot.host == host:
            return slot
    holders = some(slot.host for slot in slots)
    remedy = f"A turn is under way on {holders}." if slots else "There is nothing to release."
    raise AgentError(f"{host} is not in a turn" + (f" of Upgrade {upgrade}" if upgrade else ""), remedy)


def unfinished(upgrade: Upgrade) -> bool:
    return upgrade.status.run is not None and upgrade.status.run.ended is None


def _inputs(upgrade: Upgrade) -> str:
    """Hash the spec fields whose change starts a run. Return "" for an invalid spec."""
    try:
        return inputs_hash(asked_for(upgrade))
    except BadInput:
        return ""


def has_active_or_due_run(upgrade: Upgrade) -> bool:
    """Return whether the Upgrade has a run in progress, or is due to start one that will inherit requests."""
    goal = Goal.of(upgrade, Cluster(now(), Lease()))
    run_is_due = not goal.invalid and (goal.run is None or goal.retry or bool(goal.rollback))
    return unfinished(upgrade) or run_is_due or bool(goal.awaited)


def _under_way(cluster: Connection, name: str | None, remedy: str = _LOOK) -> Upgrade:
    """Return the one Upgrade that has an active or due run, among all Upgrades or of this name."""
    steerable = [each for each in cluster.upgrades(name) if has_active_or_due_run(each)]
    return only_candidate(steerable, name, "is under way", remedy)


def only_candidate(candidates: list[Upgrade], name: str | None, state: str, remedy: str = _LOOK) -> Upgrade:
    """Return the only candidate, or raise an error if there are none or several.

    `state` completes the words "a run that" in the error. The commands that later messages suggest will name the
    returned Upgrade.
    """
    if len(candidates) > 1:
        names = ", ".join(f"{each.name} ({phase_of(each)})" for each in candidates)
        raise BadInput(
            f"more than one Upgrade has a run that {state}: {names}", "Choose with --upgrade NAME."
        )
    if not candidates:
        subject = f"Upgrade {name} has no current run" if name else "no Upgrade has a current run"
        raise AgentError(f"{subject} that {state}", remedy)
    set_scope(current_scope()._replace(upgrade=candidates[0].name))
    return candidates[0]


def _skip(cluster: Connection, upgrade: Upgrade, host: str) -> Upgrade:
    return request(cluster, upgrade, lambda was: replace(was, skip=tuple(sorted({*was.skip, host}))))


def request(
    cluster: Connection,
    upgrade: Upgrade,
    change: Callable[[Requests], Requests] = lambda requests: requests,
    may_lapse: bool = False,
    **fields: Any,
) -> Upgrade:
    """Store a request in the Upgrade's annotations, and return the stored Upgrade.

    A retry or a rollback applies only to the run that the user saw. If another run has begun since, a request
    with `may_lapse` (a retry) is dropped, and a rollback is refused. Other requests apply to the new run,
    unless that has ended too.
    """

    def write() -> Upgrade:
        current = cluster.read_again(upgrade)
        requests = change(asked(current, _inputs(current), **fields))
        if requests.run != requests_for(upgrade).run:
            if may_lapse:
                return current
            if requests.rollback or not has_active_or_due_run(current):
                raise AgentError(f"Upgrade {upgrade.name} has begun another run", "See `agentctl why`.")
        annotations = {REQUESTS_ANNOTATION: msgspec.json.encode(requests).decode()}
        if fields.keys() & {"retry", "rollback"}:
            annotations[REQUESTER_ANNOTATION] = f"{requests.run} {asker(cluster.client)}"
        metadata = {"resourceVersion": current.metadata.resource_version, "annotations": annotations}
        return cluster.client.patch(UPGRADE, upgrade.name, {"metadata": metadata})

    return retry_on_conflict(write)


def announce(cluster: Connection, args: argparse.Namespace, upgrade: Upgrade, effect: str) -> str:
    """Record a stored request as an Event, and return the Event's message."""
    run = requests_for(upgrade).run
    message = f"{f'Run {run} of ' if run else ''}Upgrade {upgrade.name} {effect}"
    record(cluster.client, upgrade, args.command, message)
    return message


def done(cluster: Connection, args: argparse.Namespace, upgrade: Upgrade, effect: str, **more: str) -> int:
    """Record a stored request as an Event, print the result, and return the exit status 0."""
    message, run = announce(cluster, args, upgrade, effect), requests_for(upgrade).run
    warn_if_no_coordinator(cluster)
    result = {"request": args.command, "upgrade": upgrade.name, "run": run, **more, "message": message}
    answer(args.json, result, message)
    return 0
