"""Whether the cluster is as an Upgrade asks, judged afresh for as long as the Upgrade exists."""

from collections import Counter

from msgspec.structs import replace

from agent.api.host import State
from agent.api.units import some
from agent.api.upgrade import Phase, Run, UpgradeStatus
from agent.releases.version import Version
from agent.rollout.cluster.snapshot import Member, Snapshot
from agent.rollout.intent import upkeep as wishes
from agent.rollout.intent.converge import is_dead
from agent.rollout.intent.goal import Goal


def observed(goal: Goal, status: UpgradeStatus, snapshot: Snapshot) -> tuple[UpgradeStatus, str]:
    """The status with what is seen now. And a code for why a Complete run's result no longer holds, if so."""
    run = status.run
    names = () if run is None else goal.selection.hosts if run.rollback else run.covered
    members = [snapshot.members[name] for name in names if name in snapshot.members]
    seen = Counter(str(member.version) if member.version else "" for member in members)
    # Hosts that the run is to change, or has failed to, are `behind`. Skipped ones are named as such.
    accounted = set(status.skipped if status.phase is Phase.COMPLETE or run is None else run.hosts)
    absent = tuple(each.name for each in members if run and each.name in run.absent and is_dead(each))
    accounted = set() if run and run.rollback and run.ended else accounted
    judged = () if status.phase is Phase.PENDING else goal.selection.hosts
    accounted |= set(absent)
    drift = tuple(name for name in judged if name not in accounted and _differs(goal, snapshot.members[name]))
    message, unmet = status.message, ""
    if run and status.phase is Phase.COMPLETE:
        taking_part = [each for each in members if each.name not in accounted]
        if off := [(each, how) for each in taking_part if (how := _off_target(goal, run, each))]:
            unmet = "Unknown" if all(each.status.unknown for each, _ in off) else "Drift"
            message = f"run {run.id} completed, but now " + some(f"{e.name} {how}" for e, how in off)
        elif due := wishes.unmet(goal.spec, taking_part, snapshot.now):
            when = "once the pause is lifted" if goal.paused else "shortly"
            unmet, message = "Due", f"run {run.id} completed, but now {due[0]}. A run starts {when}"
        if drift:
            message += (
                f"; drift on {some(drift)}: `agentctl retry` starts a run that includes every selected host"
            )
    versions = {version: count for version, count in seen.items() if version}
    version = next(iter(seen)) if len(seen) == 1 else ""
    return replace(
        status, version=version, versions=versions, drift=drift, message=message, absent=absent
    ), unmet


def _off_target(goal: Goal, run: Run, member: Member) -> str:
    status = member.status
    if status.unknown or status.agent is None:
        return f"is Unknown ({status.unknown or 'no agent has reported'})"
    if run.version not in ("", status.version):
        return f"runs {status.version or 'no k0s'}, not {run.version}"
    if status.phase is State.ROLLING_BACK:
        return "is rolling back"
    return "lacks its directories" if _lacks_directories(goal, member) else ""


def _lacks_directories(goal: Goal, member: Member) -> bool:
    found = member.status.directories if goal.directories else ()
    return any(each.upgrade == goal.name and not each.ready for each in found)


def _differs(goal: Goal, member: Member) -> bool:
    status, version = member.status, goal.spec.version
    if status.agent is None:
        return bool(version or goal.directories)
    return _lacks_directories(goal, member) or bool(version and status.version not in ("", version))


def left_behind(run: Run, members: list[Member], follows: bool = False) -> str:
    """For a halt: the hosts that stay on the new version, and the way back. Empty if there are none."""
    ahead = [
        (each, kept)
        for each in members
        if each.version and each.status.version in (run.version, *run.path)
        if (kept := each.status.kept) and (Version.of(kept.version) or each.version) < each.version
    ]
    if run.rollback or not ahead:
        return ""
    versions = some(sorted({each.status.version for each, _ in ahead}))
    left = f"Left on {versions}: {some(each.name for each, _ in ahead)}."
    goods = [
        each.status.kept_of(good.version) if (good := each.host.spec.last_good) else kept
        for each, kept in ahead
    ]
    ways = [(each, good or kept) for (each, kept), good in zip(ahead, goods, strict=True)]
    if barred := [(each, way) for each, way in ways if way.danger]:
        return f"{left} {barred[0][0].name} cannot go back: {barred[0][1].danger.rstrip('.')}."
    olds = {way.version for _, way in ways}
    at_once = f"set spec.version to {olds.pop()}, or " if len(olds) == 1 and not follows else ""
    return f"{left} To go back, {at_once}run `agentctl rollback --all`."
