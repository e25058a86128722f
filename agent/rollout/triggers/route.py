"""A run as a whole: what it is to do when it starts, and every restart that it has yet to make."""

import dataclasses
from collections import Counter

from msgspec.structs import replace

from agent.api.meta import MANAGER
from agent.api.requests import ALL_HOSTS, REQUESTER_ANNOTATION, Requests
from agent.api.upgrade import Run
from agent.releases.version import Version
from agent.rollout.cluster.snapshot import Member, Snapshot
from agent.rollout.executor.rollout import Rollout
from agent.rollout.intent.goal import Goal, next_run, way_back
from agent.rollout.intent.lastgood import way_back_for_all
from agent.rollout.intent.oldprofiles import old_profiles
from agent.rollout.intent.upkeep import with_times_that_have_come
from agent.rollout.system.health import left_by

ALREADY_GOOD = "No host is ahead of its last good version, so there is nothing to go back to."


def new_run(goal: Goal, snapshot: Snapshot) -> Run:
    last, spec = goal.upgrade.status.run, goal.spec
    if name := goal.rollback:
        run = _all_back(goal, snapshot) if name == ALL_HOSTS else _one_back(goal, name, snapshot)
        # The person has the last word: only a change of spec.retry that came after the request outlives it.
        run = replace(run, retry=goal.requests.seen.retry) if goal.requests.seen else run
    else:
        digests = {each.arch: each.sha256 for each in spec.binaries if each.sha256 and not each.version}
        run = replace(next_run(goal, snapshot.stamp), digests=digests, retried=goal.retry)
        run = replace(run, version=spec.version or "", hosts=goal.selection.hosts)
        if goal.stragglers and last and not goal.retry:
            settled = set(last.covered).intersection(run.hosts).difference(goal.stragglers)
            run = replace(run, hosts=goal.stragglers, settled=tuple(sorted(settled)))
            run = replace(run, absent=tuple(name for name in last.absent if name in settled))
        run = with_times_that_have_come(run, spec, snapshot.now)
        run = replace(run, due=goal.due, old_profiles=old_profiles(spec, last, snapshot))
    run = replace(run, system=left_by(last), asked_by=_asker(goal, snapshot))
    run = replace(run, previous=versions_on(run.hosts, snapshot))
    rollout = Rollout(dataclasses.replace(goal, requests=Requests(run.id, skip=run.skip)), run, snapshot)
    return replace(run, path=tuple(map(str, rollout.stops)), restarts=len(itinerary(rollout)))


def _one_back(goal: Goal, name: str, snapshot: Snapshot) -> Run:
    member = snapshot.members.get(name)
    kept = member.status.kept if member and not refused_rollback(member, name) else None
    return way_back(goal, snapshot.stamp, kept.version if kept else "", (name,))


def _all_back(goal: Goal, snapshot: Snapshot) -> Run:
    versions = way_back_for_all(goal, snapshot)
    commonest = max(sorted(set(versions.values())), key=Counter(versions.values()).__getitem__, default="")
    return replace(way_back(goal, snapshot.stamp, commonest, tuple(versions)), back_to=versions)


def _asker(goal: Goal, snapshot: Snapshot) -> str:
    if goal.rollback or goal.requests.retry:
        run, _, who = goal.upgrade.metadata.annotations.get(REQUESTER_ANNOTATION, "").partition(" ")
        return who[:200] if run == str(goal.requests.run) else "unknown"
    return MANAGER if goal.due and not goal.retry else snapshot.editors.get(goal.name, "")


def versions_on(hosts: tuple[str, ...], snapshot: Snapshot) -> tuple[str, ...]:
    seen = {snapshot.members[name].version for name in hosts if name in snapshot.members}
    return tuple(map(str, sorted(filter(None, seen))))[:8]


def refused_start(goal: Goal, snapshot: Snapshot) -> str:
    """Why a new run halts at once. Empty if it does not."""
    name = goal.rollback
    if name == ALL_HOSTS:
        return "" if way_back_for_all(goal, snapshot) else ALREADY_GOOD
    return refused_rollback(snapshot.members.get(name), name) if name else goal.selection.fault


def refused_rollback(member: Member | None, name: str, version: str = "") -> str:
    """Why the host cannot go back to that kept binary, or else to its previous one. Empty if it can."""
    if member is None:
        return f"There is no host {name}. `agentctl status --cluster` lists them."
    kept, running = member.status.kept_of(version) or member.status.kept, member.version
    if running is None:
        return f"No k0s is seen running on {name}. Run `agentctl rollback --local` there."
    if kept is None or (Version.of(kept.version) or running) >= running:
        return f"{name} has kept no binary older than {running}, so it has nothing to go back to."
    if kept.danger:
        return f"{name} cannot go back to {kept.version}: {kept.danger.rstrip('.')}."
    return ""


def itinerary(rollout: Rollout) -> list[tuple[str, Version]]:
    """The restarts for a new version that are still to come, in order."""
    restarts = [
        (rollout.rank(member, version), at, member.name, version)
        for at, member in enumerate(rollout.members)
        for version in rollout.routes[member.name]
        if version != member.version
    ]
    return [(name, version) for _, _, name, version in sorted(restarts)]
