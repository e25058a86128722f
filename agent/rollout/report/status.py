"""Builds the write of an Upgrade's status from its run's progress, what is observed now, and the conditions."""

from datetime import datetime, timedelta

from msgspec.structs import replace

from agent.api.kinds import UPGRADE
from agent.api.meta import replacing_patch, to_json
from agent.api.requests import requests_for, stored_requests
from agent.api.units import moment, some
from agent.api.upgrade import Condition, Failure, Phase, UpgradeStatus
from agent.api.waits import Code, Wait
from agent.rollout.cluster.snapshot import Snapshot
from agent.rollout.cluster.writes import Note, Write, patch
from agent.rollout.intent import follow
from agent.rollout.intent.failures import FAILURES_KEPT, forgives
from agent.rollout.intent.goal import Goal, times_outstanding
from agent.rollout.report import notes, verdict
from agent.rollout.report.waiting import said, stalls, waiting


def _conditions(status: UpgradeStatus, unmet: str, now: datetime) -> tuple[Condition, ...]:
    phase = status.phase
    late = next((wait for wait in status.waits if stalls(wait, now)), None)
    complete, halted = phase is Phase.COMPLETE, phase is Phase.HALTED
    stalled = halted or (late is not None and not complete)
    summary = (unmet or str(phase), status.message)
    stall = (late.code, f"{said(late)}. {late.remedy}") if late and not halted else summary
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


def _with_standing_facts(goal: Goal, status: UpgradeStatus, snapshot: Snapshot) -> UpgradeStatus:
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


def status_write(goal: Goal, status: UpgradeStatus, snapshot: Snapshot) -> Write | None:
    upgrade = goal.upgrade
    status = _awaiting(goal, status, snapshot.now)
    status, unmet = verdict.observed(goal, status, snapshot)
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
