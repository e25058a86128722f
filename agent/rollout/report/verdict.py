"""Whether the cluster is as an Upgrade asks, judged afresh for as long as the Upgrade exists."""

from collections import Counter, defaultdict

from msgspec.structs import replace

from agent.api.run import Run
from agent.api.units import some
from agent.api.upgrade import Phase, UpgradeStatus
from agent.k0s.version import Version
from agent.rollout.cluster.snapshot import Member, Snapshot
from agent.rollout.intent.configs import unmet_in_cluster_config
from agent.rollout.intent.goal import Goal
from agent.rollout.intent.targets import Difference, Gap, differences, is_dead, unmet_in_file

# A run that starts by itself closes these gaps.
_DUE = {Gap.CERTIFICATES: "the certificates of {} expire soon", Gap.REBOOT: "a reboot is needed on {}"}


def observed(goal: Goal, status: UpgradeStatus, snapshot: Snapshot) -> tuple[UpgradeStatus, str]:
    """Return the status with the hosts' present versions and drift, and a code.

    The code says why a Complete run's result no longer holds, and is empty if it does hold.
    """
    run = status.run
    names = () if run is None else goal.selection.hosts if run.rollback else run.covered
    members = [snapshot.members[name] for name in names if name in snapshot.members]
    seen = Counter(str(member.version) if member.version else "" for member in members)
    absent = tuple(each.name for each in members if run and each.name in run.absent and is_dead(each))
    excused = {*_accounted_for(status), *absent}
    judged = () if status.phase is Phase.PENDING else goal.selection.hosts
    compared = (snapshot.members[name] for name in {*judged, *names} - excused if name in snapshot.members)
    off_target = differences(goal, compared, snapshot.stamp)
    status = replace(
        status,
        version=next(iter(seen)) if len(seen) == 1 else "",
        versions={version: count for version, count in seen.items() if version},
        drift=tuple(name for name in judged if name in off_target and _is_drift(off_target[name])),
        absent=absent,
        decided_by=_decided_by_others(goal),
    )
    if run is None or status.phase is not Phase.COMPLETE:
        return status, ""
    judged_now = [each for each in members if each.name not in excused]
    unmet, finding = _overwritten(goal, snapshot) or _unmet(goal, judged_now, off_target, snapshot)
    remarks = [f"run {run.id} completed, but now {finding}" if unmet else status.message]
    remarks += [
        f"Upgrade {name} decides the version of {some(hosts)}" for name, hosts in status.decided_by.items()
    ]
    if status.drift:
        retry = f"agentctl retry --upgrade {goal.name}"
        remarks.append(
            f"drift on {some(status.drift)}: `{retry}` starts a run that includes every selected host"
        )
    return replace(status, message="; ".join(remarks)), unmet


def _accounted_for(status: UpgradeStatus) -> tuple[str, ...]:
    """Return the hosts that do not count as drift, since the status shows them as part of a run or as skipped."""
    run = status.run
    if run and run.rollback and run.ended:
        return ()
    return status.skipped if status.phase is Phase.COMPLETE or run is None else run.hosts


def _is_drift(found: Difference) -> bool:
    """Whether a retry of this Upgrade would close the gap."""
    target = found.target
    ours = target.version is not None and target.decided_by is None
    if found.member.status.agent is None:
        return ours or target.directories_of is not None
    closable = (Gap.DIRECTORIES, Gap.CONFIG, *((Gap.BEHIND, Gap.AHEAD) if ours else ()))
    return any(gap in closable for gap in found.gaps)


def _decided_by_others(goal: Goal) -> dict[str, tuple[str, ...]]:
    hosts = defaultdict(list)
    for name in goal.selection.hosts if goal.spec.version else ():
        if not goal.decides(name) and (decider := goal.deciders[name]).version:
            hosts[decider.upgrade].append(name)
    return {other: tuple(hosts[other]) for other in sorted(hosts)}


def _overwritten(goal: Goal, snapshot: Snapshot) -> tuple[str, str] | None:
    """Return the code and message for a ClusterConfig that has lost the Upgrade's change, or else None."""
    wanted = goal.wanted_config
    if not (wanted and (fields := unmet_in_cluster_config(goal.name, wanted.change, snapshot))):
        return None
    retry = f"agentctl retry --upgrade {goal.name}"
    return (
        "Drift",
        f"the ClusterConfig differs from spec.config in {some(fields)}. `{retry}` applies it again",
    )


def _unmet(
    goal: Goal, members: list[Member], off_target: dict[str, Difference], snapshot: Snapshot
) -> tuple[str, str]:
    """Return the code and message for how these hosts differ from their targets. Both are empty if none does."""
    found = [off_target[each.name] for each in members if each.name in off_target]
    if off := [each for each in found if each.gaps[0] not in _DUE]:
        code = "Unknown" if all(each.member.status.unknown for each in off) else "Drift"
        return code, some(f"{each.member.name} {_described(each)}" for each in off)
    if goal.spec.version and members and not any(_follows(each, goal) for each in members):
        return "Superseded", f"no host runs {goal.spec.version}"
    for gap, words in _DUE.items():
        if hosts := [each.member.name for each in found if gap in each.gaps]:
            return "Due", f"{words.format(some(hosts))}. A run starts {_when(goal, hosts, snapshot)}"
    return "", ""


def _follows(member: Member, goal: Goal) -> bool:
    return goal.decides(member.name) or member.status.version == goal.spec.version


def _when(goal: Goal, hosts: list[str], snapshot: Snapshot) -> str:
    if goal.schedule(snapshot).pause:
        return "once the pause is lifted"
    return "once the Node is Ready" if all(is_dead(snapshot.members[name]) for name in hosts) else "shortly"


def _described(found: Difference) -> str:
    member, target, status = found.member, found.target, found.member.status
    words = {
        Gap.UNKNOWN: f"is Unknown ({status.unknown or 'no agent has reported'})",
        Gap.ROLLING_BACK: "is rolling back",
        Gap.DIRECTORIES: "lacks its directories",
        Gap.CONFIG: f"differs from spec.config in {some(unmet_in_file(member, target))} of its k0s.yaml",
    }
    return words.get(found.gaps[0], f"runs {status.version or 'no k0s'}, not {target.version}")


def left_behind(run: Run, members: list[Member], follows: bool = False) -> str:
    """Return the sentences for a halt that name the hosts left on the new version and the way back, or ""."""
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
