"""Builds the write of an Upgrade's status: its waits, its conditions, and what is observed now.

Whether the cluster is as the Upgrade asks is judged afresh for as long as the Upgrade exists.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import NamedTuple

from msgspec.structs import replace

from agent.api.meta import merge_patch, replacing_patch, to_json
from agent.api.requests import requests_for, stored_requests
from agent.api.run import Run, RunPhase
from agent.api.units import moment, seconds, some
from agent.api.upgrade import Condition, Failure, Phase, UpgradeStatus
from agent.api.upgradekinds import UPGRADE, NewerUpgrade
from agent.api.waits import Code, Wait
from agent.rollout.cluster.snapshot import Cluster, Member
from agent.rollout.cluster.writes import Note, Write, patch
from agent.rollout.intent import follow
from agent.rollout.intent.configs import unmet_in_cluster_config
from agent.rollout.intent.failures import FAILURES_KEPT, forgives
from agent.rollout.intent.goal import Goal, times_outstanding
from agent.rollout.intent.targets import Difference, Gap, differences, is_dead, unmet_in_file
from agent.rollout.report import notes

MOST_LISTED = 20
PAUSE_PATIENCE = 24 * 3600
# Nothing checks a run's warnings again once the run has ended, so they are shown for only this long.
WARNINGS_LAST = timedelta(hours=24)
# A run starts by itself for these two ways of differing from the spec, so they do not count as drift.
_DUE = {Gap.CERTIFICATES: "the certificates of {} expire soon", Gap.REBOOT: "a reboot is needed on {}"}


class _Unmet(NamedTuple):
    """Why the result of a Complete run no longer holds."""

    # The reason of the Ready condition.
    reason: str
    finding: str


def status_write(goal: Goal, status: UpgradeStatus, snapshot: Cluster) -> Write | None:
    """Return the patch that stores the Upgrade's status, or None if nothing has changed.

    The hosts' present versions, drift, failures and conditions are filled in here.
    """
    upgrade = goal.upgrade
    status = _pending_if_more_to_come(goal, status, snapshot.now)
    status, unmet = observed(goal, status, snapshot)
    status = _with_current_facts(goal, status, snapshot)
    status = replace(
        status,
        observed_generation=upgrade.metadata.generation,
        invalid=bool(goal.invalid),
        target=(upgrade.target if goal.invalid else goal.spec.version) or None,
        failed=_failures_to_show(goal, status),
        requests=_copy_of_requests(goal, status),
    )
    status = replace(status, conditions=_conditions(status, unmet, snapshot.now))
    if status == upgrade.status:
        return None
    note = _event(goal.name, upgrade.status, status, unmet)
    # A NewerUpgrade holds stand-ins for the values that this agent does not know, which must not be written back.
    diff = merge_patch if isinstance(upgrade, NewerUpgrade) else replacing_patch
    change = diff(to_json(upgrade.status), to_json(status))
    return patch(UPGRADE, upgrade, {"status": change}, note, "status")


def _conditions(status: UpgradeStatus, unmet: str | None, now: datetime) -> tuple[Condition, ...]:
    """Return the Upgrade's conditions. `unmet` is the reason why a Complete Upgrade is not Ready, if there is one."""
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
        for name, holds, (reason, message) in _condition_table(status, unmet, now)
    )


def _condition_table(
    status: UpgradeStatus, unmet: str | None, now: datetime
) -> list[tuple[str, bool, tuple[str, str]]]:
    """Return each condition's type, whether it holds, and its reason and message."""
    phase = status.phase
    late = next((wait for wait in status.waits if stalls(wait, now)), None)
    complete, halted = phase is Phase.COMPLETE, phase is Phase.HALTED
    ready = complete and unmet is None
    stalled = halted or (late is not None and not complete)
    summary = (unmet or str(phase), status.message)
    stall = (late.code, f"{late.summary}. {late.remedy}") if late and not halted else summary
    return [
        ("Complete", ready, summary),
        ("Failed", halted, summary),
        ("Ready", ready, summary),
        ("Reconciling", not (stalled or phase in (Phase.COMPLETE, Phase.PAUSED)), summary),
        ("Stalled", stalled, stall),
        ("Drifted", bool(status.drift), ("Drift" if status.drift else "NoDrift", some(status.drift))),
    ]


def true_condition(status: UpgradeStatus, name: str) -> Condition | None:
    return next((each for each in status.conditions if (each.type, each.status) == (name, "True")), None)


def _event(name: str, was: UpgradeStatus, status: UpgradeStatus, unmet: str | None) -> Note | None:
    """Return the Event that announces this change of the Upgrade's status, if the change deserves one."""
    if status.phase is not was.phase or _run_id(status) != _run_id(was):
        return _phase_event(name, status, unmet)
    if (stall := true_condition(status, "Stalled")) and not true_condition(was, "Stalled"):
        return Note(name, "Stalled", stall.message, warning=True)
    if (unusable := _unusable_source(status)) and not _unusable_source(was):
        return Note(name, Code.SOURCE, unusable, warning=True)
    return Note(name, unmet, status.message, warning=True) if unmet and true_condition(was, "Ready") else None


def _phase_event(name: str, status: UpgradeStatus, unmet: str | None) -> Note:
    """Return the Event for a new phase or run. A requested rollback ends as Halted too, but is no failure."""
    run = status.run
    if run and run.rolled_back_on_request and not status.invalid:
        return Note(name, run.reason, status.message)
    undoing = run is not None and bool(run.cause)
    warning = status.phase is Phase.HALTED or unmet is not None or undoing
    return Note(name, str(status.phase), status.message, warning)


def _run_id(status: UpgradeStatus) -> int | None:
    return status.run.id if status.run else None


def _unusable_source(status: UpgradeStatus) -> str | None:
    return status.follow.unusable if status.follow else None


def _pending_if_more_to_come(goal: Goal, status: UpgradeStatus, now: datetime) -> UpgradeStatus:
    """Turn Complete into Pending while a restart or reboot time, or a followed release, is still to come."""
    times = times_outstanding(goal.spec, status.run) if status.run and status.phase is Phase.COMPLETE else {}
    remedy = "No action is needed. To cancel, remove the time from the spec, or run `agentctl abort`."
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


def _with_current_facts(goal: Goal, status: UpgradeStatus, snapshot: Cluster) -> UpgradeStatus:
    """Refresh the warnings and `status.follow`, which may change long after the run has ended."""
    if status.run and status.run.ended and snapshot.now >= status.run.ended + WARNINGS_LAST:
        standing = (each for each in status.warnings if each.startswith((notes.ARMED, notes.NO_SIGNAL)))
        status = replace(status, warnings=tuple(standing))
    if snapshot.upgraders is not None:
        others = (each for each in status.warnings if not each.startswith(notes.ARMED))
        status = replace(status, warnings=(*notes.armed(snapshot), *others))
    if goal.invalid:
        return status
    others = (each for each in status.warnings if not each.startswith(notes.NO_SIGNAL))
    selected = (snapshot.members[name] for name in goal.selection.hosts)
    status = replace(status, warnings=(*others, *notes.standing_warnings(goal.spec, selected)))
    return replace(
        status,
        follow=goal.following,
        expedited=goal.expedited,
        message=_with_next_release(goal, status, snapshot),
    )


def _with_next_release(goal: Goal, status: UpgradeStatus, snapshot: Cluster) -> str:
    """Return the status's message, followed by what `spec.follow` will take next if the run has ended."""
    if goal.following is None or status.phase not in (Phase.COMPLETE, Phase.HALTED):
        return status.message
    paused = "once the pause is lifted" if goal.schedule(snapshot).pause else ""
    outlook = follow.outlook(goal.following, "after a retry" if status.phase is Phase.HALTED else paused)
    separator = " " if status.message.endswith(".") else "; "
    return f"{status.message}{separator}{outlook}" if outlook else status.message


def _failures_to_show(goal: Goal, status: UpgradeStatus) -> tuple[Failure, ...]:
    """Return the Upgrade's own failed releases, and those of other Upgrades that it asks for or would follow."""
    candidates = goal.following.candidates if goal.following else ()
    wanted = {goal.spec.version, *(each.release.version for each in candidates)}
    known = {(each.failure.key, each.failure.version) for each in goal.known_failures}
    new = (each for each in status.failed if each.key and (each.key, each.version) not in known)
    relevant = (
        each for each in (*goal.failures, *new) if each.upgrade == goal.name or each.version in wanted
    )
    unretried = (each for each in relevant if not (status.run and forgives(goal.upgrade, status.run, each)))
    return tuple(dict.fromkeys(unretried))[-FAILURES_KEPT:]


def _copy_of_requests(goal: Goal, status: UpgradeStatus) -> str:
    """Return the requests made with agentctl, to copy into the status so that they survive `kubectl replace`.

    Returns "" if they name an earlier run. Such requests have had their effect, or were taken over by the next run.
    """
    same_run = requests_for(goal.upgrade).run == (status.run.id if status.run else 0)
    return stored_requests(goal.upgrade) if same_run else ""


def waiting(
    goal: Goal, status: UpgradeStatus, phase: Phase, waits: Iterable[Wait], now: datetime
) -> UpgradeStatus:
    """Return the status with this phase and these waits, with the overdue waits first.

    Each wait keeps the time when it was first seen, and gets a deadline if it has none.
    """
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
        message = status.message if status.phase is phase else "continuing the run"
        return replace(status, phase=phase, waits=(), message=message)
    others = len(dated) - 1
    more = f" (and {others} more wait{'s' * (others > 1)})" if others else ""
    return replace(status, phase=phase, waits=tuple(dated[:MOST_LISTED]), message=dated[0].summary + more)


def stalls(wait: Wait, now: datetime) -> bool:
    return wait.code != Code.PAUSED and wait.overdue(now)


def observed(goal: Goal, status: UpgradeStatus, snapshot: Cluster) -> tuple[UpgradeStatus, str | None]:
    """Return the status with the hosts' present versions and drift, and a reason for the conditions.

    The reason says why a Complete run's result no longer holds, and is None if it does hold.
    """
    run = status.run
    members = _hosts_of_run(goal, run, snapshot)
    absent = tuple(each.name for each in members if run and each.name in run.absent and is_dead(each))
    excused = {*_accounted_for(status), *absent}
    selected = () if status.phase is Phase.PENDING else goal.selection.hosts
    compared = {*selected, *(each.name for each in members)} - excused
    off_target = differences(goal, filter(None, map(snapshot.members.get, compared)), snapshot.stamp)
    status = replace(
        _with_versions(status, members),
        drift=_drift(selected, off_target, run),
        absent=absent,
        decided_by=_decided_by_others(goal),
    )
    if run is None or status.phase is not Phase.COMPLETE:
        return status, None
    judged = [each for each in members if each.name not in excused]
    unmet = _overwritten(goal, snapshot) or _unmet(goal, judged, off_target, snapshot)
    return replace(
        status, message=_complete_message(goal, run, status, unmet)
    ), unmet.reason if unmet else None


def _hosts_of_run(goal: Goal, run: Run | None, snapshot: Cluster) -> list[Member]:
    """Return the hosts whose versions the status reports: those that the run covers, or in a rollback all selected."""
    if run is None:
        return []
    names = goal.selection.hosts if run.rollback else run.covered
    return [snapshot.members[name] for name in names if name in snapshot.members]


def _with_versions(status: UpgradeStatus, members: list[Member]) -> UpgradeStatus:
    seen = Counter(str(member.version) if member.version else "" for member in members)
    return replace(
        status,
        version=next(iter(seen)) if len(seen) == 1 else "",
        versions={version: count for version, count in seen.items() if version},
    )


def _drift(selected: Iterable[str], off_target: dict[str, Difference], run: Run | None) -> tuple[str, ...]:
    """Return the selected hosts that differ from the spec, though nobody meant them to."""
    differing = (off_target[name] for name in selected if name in off_target)
    if run and run.rollback and run.phase is RunPhase.COMPLETE:
        # After a rollback, hosts are meant to lack the spec's version and config.
        return tuple(each.member.name for each in differing if Gap.DIRECTORIES in each.gaps)
    return tuple(each.member.name for each in differing if _is_drift(each))


def _complete_message(goal: Goal, run: Run, status: UpgradeStatus, unmet: _Unmet | None) -> str:
    remarks = [f"run {run.id} completed, but now {unmet.finding}" if unmet else status.message]
    remarks += [
        f"Upgrade {name} decides the version of {some(hosts)}" for name, hosts in status.decided_by.items()
    ]
    if status.drift:
        retry = f"agentctl retry --upgrade {goal.name}"
        remarks.append(
            f"drift on {some(status.drift)}: `{retry}` starts a run that includes every selected host"
        )
    return "; ".join(remarks)


def _accounted_for(status: UpgradeStatus) -> tuple[str, ...]:
    """Return the hosts that do not count as drift, since the status shows them as part of a run or as skipped."""
    run = status.run
    if run and run.rollback and run.ended:
        return ()
    return status.skipped if status.phase is Phase.COMPLETE or run is None else run.hosts


def _is_drift(found: Difference) -> bool:
    """Whether the host differs from the spec in a way that a retry of this Upgrade would put right."""
    target = found.target
    ours = target.version is not None and target.decided_by is None
    if found.member.status.agent is None:
        return ours or target.directories_of is not None
    closable = (Gap.DIRECTORIES, Gap.CONFIG, *((Gap.BEHIND, Gap.AHEAD) if ours else ()))
    return any(gap in closable for gap in found.gaps)


def _decided_by_others(goal: Goal) -> dict[str, tuple[str, ...]]:
    """Return the selected hosts whose version another, more recently changed Upgrade sets, by that Upgrade's name."""
    hosts = defaultdict(list)
    for name in goal.selection.hosts if goal.spec.version else ():
        if not goal.decides(name) and (decider := goal.deciders[name]).version:
            hosts[decider.upgrade].append(name)
    return {other: tuple(hosts[other]) for other in sorted(hosts)}


def _overwritten(goal: Goal, snapshot: Cluster) -> _Unmet | None:
    """Report a ClusterConfig that has lost the Upgrade's change."""
    wanted = goal.wanted_config
    if not (wanted and (fields := unmet_in_cluster_config(goal.name, wanted.change, snapshot))):
        return None
    retry = f"agentctl retry --upgrade {goal.name}"
    return _Unmet(
        "Drift",
        f"the ClusterConfig differs from spec.config in {some(fields)}. `{retry}` applies it again",
    )


def _unmet(
    goal: Goal, members: list[Member], off_target: dict[str, Difference], snapshot: Cluster
) -> _Unmet | None:
    """Return how these hosts differ from their targets, or None if none does."""
    found = [off_target[each.name] for each in members if each.name in off_target]
    if off := [each for each in found if each.gaps[0] not in _DUE]:
        return _drifted(off)
    if goal.spec.version and members and not any(_is_ours_or_on_version(each, goal) for each in members):
        return _Unmet("Superseded", f"no host runs {goal.spec.version}")
    return _due_restarts(goal, found, snapshot)


def _drifted(found: list[Difference]) -> _Unmet:
    reason = "Unknown" if all(each.member.status.unknown for each in found) else "Drift"
    return _Unmet(reason, some(f"{each.member.name} {_described(each)}" for each in found))


def _due_restarts(goal: Goal, found: list[Difference], snapshot: Cluster) -> _Unmet | None:
    """Report hosts that are due for a reboot or for new certificates, and when the run for them starts."""
    for gap, words in _DUE.items():
        if hosts := [each.member.name for each in found if gap in each.gaps]:
            return _Unmet(
                "Due", f"{words.format(some(hosts))}. A run starts {_when_run_starts(goal, hosts, snapshot)}"
            )
    return None


def _is_ours_or_on_version(member: Member, goal: Goal) -> bool:
    """Whether this Upgrade sets the host's version, or the host runs the Upgrade's version anyway."""
    return goal.decides(member.name) or member.status.version == goal.spec.version


def _when_run_starts(goal: Goal, hosts: list[str], snapshot: Cluster) -> str:
    if goal.schedule(snapshot).pause:
        return "once the pause is lifted"
    return "once the Node is Ready" if all(is_dead(snapshot.members[name]) for name in hosts) else "shortly"


def _described(found: Difference) -> str:
    member, target, status = found.member, found.target, found.member.status
    words = {
        Gap.UNKNOWN: f"is Unknown ({status.unknown or 'no agent has reported'})",
        Gap.ROLLING_BACK: "is rolling back",
        Gap.DIRECTORIES: "lacks its directories",
        Gap.CONFIG: f"differs from spec.config in {some(unmet_in_file(member, target.config))} of its k0s.yaml",
    }
    return words.get(found.gaps[0], f"runs {status.version or 'no k0s'}, not {target.version}")
