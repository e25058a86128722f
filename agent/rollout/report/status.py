"""Builds the write of an Upgrade's status from its run's progress, what is observed now, and the conditions."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import datetime, timedelta

from msgspec.structs import replace

from agent.api.kinds import UPGRADE
from agent.api.meta import replacing_patch, to_json
from agent.api.requests import requests_for, stored_requests
from agent.api.run import Run
from agent.api.units import moment, seconds, some
from agent.api.upgrade import Condition, Failure, Phase, UpgradeStatus
from agent.api.waits import Code, Wait
from agent.k0s.version import Version
from agent.rollout.cluster.snapshot import Cluster, Member
from agent.rollout.cluster.writes import Note, Write, patch
from agent.rollout.intent import follow
from agent.rollout.intent.configs import unmet_in_cluster_config
from agent.rollout.intent.failures import FAILURES_KEPT, forgives
from agent.rollout.intent.goal import Goal, times_outstanding
from agent.rollout.intent.targets import Difference, Gap, differences, is_dead, unmet_in_file
from agent.rollout.report import notes


def _conditions(status: UpgradeStatus, unmet: str, now: datetime) -> tuple[Condition, ...]:
    phase = status.phase
    late = next((wait for wait in status.waits if stalls(wait, now)), None)
    complete, halted = phase is Phase.COMPLETE, phase is Phase.HALTED
    stalled = halted or (late is not None and not complete)
    summary = (unmet or str(phase), status.message)
    stall = (late.code, f"{wait_summary(late)}. {late.remedy}") if late and not halted else summary
    wanted = [
        ("Complete", complete and not unmet, summary),
        ("Failed", halted, summary),
        ("Ready", complete and not unmet, summary),
        ("Reconciling", not (complete or stalled or phase is Phase.PAUSED), summary),
        ("Stalled", stalled, stall),
        ("Drifted", bool(status.drift), ("Drift" if status.drift else "NoDrift", some(status.drift))),
    ]
    since = {(each.type, each.status == "True"): each.last_transition_time for each in status.conditions}
    return tuple(
        Condition(
            type=name,
            status="True" if holds else "False",
            reason=reason,
            message=message if holds or name == "Ready" else "",
            observed_generation=status.observed_generation,
            last_transition_time=since.get((name, holds), now.replace(microsecond=0)),
        )
        for name, holds, (reason, message) in wanted
    )


def _holding(status: UpgradeStatus, name: str) -> Condition | None:
    return next((each for each in status.conditions if (each.type, each.status) == (name, "True")), None)


def _note(name: str, was: UpgradeStatus, status: UpgradeStatus, unmet: str) -> Note | None:
    run = status.run
    if status.phase is not was.phase or (run and run.id) != (was.run and was.run.id):
        bad = status.phase is Phase.HALTED or bool(unmet or (run and run.cause))
        return Note(name, str(status.phase), status.message, bad)
    if (stall := _holding(status, "Stalled")) and not _holding(was, "Stalled"):
        return Note(name, "Stalled", stall.message, warning=True)
    if status.follow and status.follow.problem and not (was.follow and was.follow.problem):
        return Note(name, Code.SOURCE, f"the list of releases cannot be used: {status.follow.problem}", True)
    return Note(name, unmet, status.message, warning=True) if unmet and _holding(was, "Ready") else None


def _awaiting(goal: Goal, status: UpgradeStatus, now: datetime) -> UpgradeStatus:
    """Turn Complete into Pending while a restart or reboot time, or a followed release, is still to come."""
    times = times_outstanding(goal.spec, status.run) if status.run and status.phase is Phase.COMPLETE else {}
    remedy = "None needed. To call it off, remove that field, or run `agentctl abort`."
    waits = [
        Wait(
            Code.NOT_YET,
            f"the {name} begins at {after}",
            remedy,
            deadline=moment(after) + timedelta(minutes=5),
        )
        for name, after in sorted(times.items(), key=lambda each: moment(each[1]))
    ]
    if status.phase is Phase.COMPLETE and goal.release_wait:
        waits.insert(0, goal.release_wait)
    return waiting(goal, status, Phase.PENDING, waits[:1], now) if waits else status


def _with_standing_facts(goal: Goal, status: UpgradeStatus, snapshot: Cluster) -> UpgradeStatus:
    """Refresh the warnings and `status.follow`, which may change long after the run has ended."""
    if snapshot.upgraders is not None:
        others = (each for each in status.warnings if not each.startswith(notes.ARMED))
        status = replace(status, warnings=(*notes.armed(snapshot), *others))
    if goal.invalid:
        return status
    others = (each for each in status.warnings if not each.startswith(notes.NO_SIGNAL))
    selected = (snapshot.members[name] for name in goal.selection.hosts)
    status = replace(status, warnings=(*others, *notes.standing_warnings(goal.spec, selected)))
    if goal.following and status.phase in (Phase.COMPLETE, Phase.HALTED):
        paused = "once the pause is lifted" if goal.schedule(snapshot).pause else ""
        if outlook := follow.outlook(
            goal.following, "after a retry" if status.phase is Phase.HALTED else paused
        ):
            stop = " " if status.message.endswith(".") else "; "
            status = replace(status, message=f"{status.message}{stop}{outlook}")
    return replace(status, follow=goal.following)


def _failed(goal: Goal, status: UpgradeStatus) -> tuple[Failure, ...]:
    """Return the Upgrade's own failed releases, and those of other Upgrades that it asks for or would follow."""
    candidates = goal.following.candidates if goal.following else ()
    wanted = {goal.spec.version, *(each.release.version for each in candidates)}
    known = {(each.failure.key, each.failure.version) for each in goal.known_failures}
    new = (each for each in status.failed if each.key and (each.key, each.version) not in known)
    relevant = (
        each for each in (*goal.failures, *new) if each.upgrade == goal.name or each.version in wanted
    )
    standing = (each for each in relevant if not (status.run and forgives(goal.upgrade, status.run, each)))
    return tuple(dict.fromkeys(standing))[-FAILURES_KEPT:]


def _copy_of_requests(goal: Goal, status: UpgradeStatus) -> str:
    """Return the requests to copy into the status, or "" if they name an earlier run.

    Such requests have had their effect, or were taken over by the run that followed.
    """
    same_run = requests_for(goal.upgrade).run == (status.run.id if status.run else 0)
    return stored_requests(goal.upgrade) if same_run else ""


def status_write(goal: Goal, status: UpgradeStatus, snapshot: Cluster) -> Write | None:
    upgrade = goal.upgrade
    status = _awaiting(goal, status, snapshot.now)
    status, unmet = observed(goal, status, snapshot)
    status = _with_standing_facts(goal, status, snapshot)
    status = replace(
        status,
        observed_generation=upgrade.metadata.generation,
        invalid=bool(goal.invalid),
        failed=_failed(goal, status),
        requests=_copy_of_requests(goal, status),
    )
    status = replace(status, conditions=_conditions(status, unmet, snapshot.now))
    if status == upgrade.status:
        return None
    note = _note(goal.name, upgrade.status, status, unmet)
    change = replacing_patch(to_json(upgrade.status), to_json(status))
    return patch(UPGRADE, upgrade, {"status": change}, note, "status")


# The waits in an Upgrade's status: their dates, their order, and the message that sums them up.


MOST_LISTED = 20
PAUSE_PATIENCE = 24 * 3600


def waiting(
    goal: Goal, status: UpgradeStatus, phase: Phase, waits: Iterable[Wait], now: datetime
) -> UpgradeStatus:
    earlier = {(wait.code, wait.host): wait for wait in goal.upgrade.status.waits}
    patience = seconds(goal.spec.prepare_timeout)
    dated = [
        wait.dated(
            earlier.get((wait.code, wait.host)), now, PAUSE_PATIENCE if wait.code == Code.PAUSED else patience
        )
        for wait in dict.fromkeys(waits)
    ]
    dated.sort(key=lambda wait: not stalls(wait, now))
    if not dated:
        # No wait exists for an instant between two writes of the slot protocol. Keep the last message, so
        # that the status does not flicker.
        message = status.message if status.phase is phase else "taking the next step"
        return replace(status, phase=phase, waits=(), message=message)
    more = f" (and {len(dated) - 1} more)" if len(dated) > 1 else ""
    return replace(
        status, phase=phase, waits=tuple(dated[:MOST_LISTED]), message=wait_summary(dated[0]) + more
    )


def wait_summary(wait: Wait) -> str:
    return f"{wait.host}: {wait.reason}" if wait.host else wait.reason


def stalls(wait: Wait, now: datetime) -> bool:
    return wait.code != Code.PAUSED and wait.overdue(now)


# Whether the cluster is as an Upgrade asks, judged afresh for as long as the Upgrade exists.


# A run that starts by itself closes these gaps.
_DUE = {Gap.CERTIFICATES: "the certificates of {} expire soon", Gap.REBOOT: "a reboot is needed on {}"}


def observed(goal: Goal, status: UpgradeStatus, snapshot: Cluster) -> tuple[UpgradeStatus, str]:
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


def _overwritten(goal: Goal, snapshot: Cluster) -> tuple[str, str] | None:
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
    goal: Goal, members: list[Member], off_target: dict[str, Difference], snapshot: Cluster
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


def _when(goal: Goal, hosts: list[str], snapshot: Cluster) -> str:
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
