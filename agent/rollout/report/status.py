"""An Upgrade's status: what is observed, summed up."""

from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from itertools import chain, islice

from msgspec.structs import replace

from agent.api.kinds import UPGRADE
from agent.api.meta import replacing_patch, to_json
from agent.api.units import moment, seconds, some
from agent.api.upgrade import ABORTED, Condition, Failure, Phase, Run, UpgradeStatus
from agent.api.waits import Code, Wait
from agent.releases.official import ARCHITECTURES
from agent.rollout.cluster.snapshot import Snapshot
from agent.rollout.cluster.writes import Note, Write, patch
from agent.rollout.executor.faults import ABORT, RELEASE_FAILED
from agent.rollout.intent import follow
from agent.rollout.intent.failures import LONGEST_CAUSE, failures, release_of, tried_before
from agent.rollout.intent.goal import Goal, way_back
from agent.rollout.intent.upkeep import outstanding, rolled_back_since
from agent.rollout.report import notes, verdict
from agent.rollout.report.history import summary
from agent.rollout.slots.turns import Turns
from agent.rollout.triggers import takeback
from agent.rollout.triggers.route import new_run, refused_start

MOST_LISTED = 20
RUNS_KEPT = 10
PAUSE_PATIENCE = 24 * 3600
ROLLED_BACK = "RolledBack"


def invalid(goal: Goal) -> UpgradeStatus:
    return replace(goal.upgrade.status, phase=Phase.HALTED, message=goal.invalid, waits=())


def pending(goal: Goal, waits: list[Wait], now: datetime) -> UpgradeStatus:
    return _waiting(goal, goal.upgrade.status, Phase.PENDING, waits, now)


def started(goal: Goal, snapshot: Snapshot) -> UpgradeStatus:
    run = new_run(goal, snapshot)
    fresh = _followed_by(run, goal.upgrade.status)
    if goal.handed_on.abort:
        return _ended(fresh, replace(run, reason=ABORTED), Phase.HALTED, ABORT, run.started)
    if fault := refused_start(goal, snapshot):
        reason = "NoWayBack" if run.rollback else "NoSuchHost"
        return _ended(fresh, replace(run, reason=reason), Phase.HALTED, fault, run.started)
    return replace(fresh, message="; ".join([fresh.message, *_requests_at_start(goal, run)]))


def _requests_at_start(goal: Goal, run: Run) -> Iterator[str]:
    if run.due:
        yield run.due
    if run.paused:
        yield "it is still paused"
    elif goal.requests.pause and not (goal.requests.retry or run.rollback):
        yield "its new version ends the pause"
    skipped = dict.fromkeys([*goal.upgrade.status.skipped, *goal.requests.skip])
    if again := [name for name in skipped if name in run.hosts and name not in run.skip]:
        yield f"it takes in {some(again)} again, which had been skipped"


def _followed_by(run: Run, status: UpgradeStatus) -> UpgradeStatus:
    history = status.history
    if last := status.run:
        last = replace(last, ended=last.ended or run.started, result=last.result or "Superseded")
        history = (summary(last), *history)[:RUNS_KEPT]
    return UpgradeStatus(
        phase=Phase.PREPARING,
        message=_taking_back(run) or f"run {run.id} has started",
        conditions=status.conditions,
        run=run,
        history=history,
        progress=f"0/{len(run.hosts)}",
        behind=run.hosts,
        failed=status.failed,
    )


def _taking_back(run: Run) -> str:
    what = f"{some(run.hosts)} back to {run.version}" if run.version else "the worker profile back"
    return run.cause and f"{run.cause}. Taking {what}."


def running(turns: Turns, waits: list[Wait], slots_moving: bool, busy: bool) -> UpgradeStatus:
    """`slots_moving`: some slot of the run can end without a person. `busy`: a write for the run is due."""
    rollout = turns.rollout
    goal, now = rollout.goal, rollout.snapshot.stamp
    staged = {
        each.arch: report.sha256
        for each in rollout.members
        if each.arch in ARCHITECTURES
        if (report := rollout.report(each)) and report.sha256 and report.version == rollout.run.version
    }
    run = replace(rollout.run, digests=staged | rollout.run.digests, path=tuple(map(str, rollout.stops)))
    run = replace(run, system=rollout.system.record, images=turns.images.known)
    warnings = chain(filter(None, [_taking_back(run)]), notes.warnings(rollout), turns.images.warnings())
    if not run.ready and not turns.preparing and not turns.fault:
        run = replace(run, ready=now)
    if rollout.profiles and not (
        turns.stopped or turns.preparing or any(e.controller for e in rollout.pending)
    ):
        run = replace(run, configured=True)
    if turns.fault:
        run = replace(run, message=turns.fault, reason=turns.coded_fault[1])
    elif not run.rollback:
        # There is nothing to retry yet, and a halt that comes later must stand.
        run = replace(run, retry=goal.spec.retry or "")
    skipped = tuple(name for name in goal.requests.skip if name in run.covered)
    run = replace(run, absent=(*rollout.absent, *(name for name in run.absent if name in run.settled)))
    passed = sum(name in run.hosts for name in (*skipped, *rollout.absent))
    done = len(rollout.members) - len(rollout.behind)
    status = replace(
        goal.upgrade.status,
        run=run,
        progress=f"{done}/{len(rollout.members) + passed}",
        behind=tuple(sorted(rollout.behind)),
        skipped=skipped,
        warnings=tuple(islice(warnings, MOST_LISTED)),
        failed=tuple(_failed_system(turns)),
    )
    # A halt is announced once the cordons are lifted, so that whoever reads Halted finds the cluster at rest.
    if turns.fault and not slots_moving:
        halted = _ended(status, run, Phase.HALTED, _halt(turns), now)
        back = takeback.next_run(rollout, run)
        if back:
            return _followed_by(back, halted)
        present = [rollout.snapshot.members[name] for name in run.hosts if name in rollout.snapshot.members]
        left = verdict.left_behind(run, present, goal.following is not None)
        if left:
            halted = _ended(status, run, Phase.HALTED, f"{halted.message.rstrip('.')}. {left}", now)
        # A host that the halt does not wait for may still restart, so the same write names it.
        holders = {slot.host for slot in rollout.snapshot.ledger.slots if slot.upgrade == goal.name}
        held = (wait for wait in waits if wait.host in holders)
        return replace(_waiting(goal, halted, Phase.HALTED, held, now), message=halted.message)
    if turns.fault:
        return replace(_waiting(goal, status, Phase.ROLLING, waits, now), message=f"halting: {turns.fault}")
    if not (waits or busy or rollout.behind or rollout.slots or turns.unready):
        return _ended(status, run, Phase.COMPLETE, _completion(run, done, skipped), now)
    if turns.preparing and not rollout.slots and not goal.requests.pause:
        return _waiting(goal, status, Phase.PREPARING, waits, now)
    if goal.paused and all(slot.upgrade != goal.name for slot in rollout.snapshot.ledger.slots):
        remedy = "Set spec.paused to false." if goal.spec.paused else "Run `agentctl resume`."
        paused = Wait(Code.PAUSED, "the run is paused", remedy)
        return _waiting(goal, status, Phase.PAUSED, [paused, *waits], now)
    if rollout.wave and not (turns.line or rollout.slots or waits):
        reason = f"spec.restartOnly leaves out {some(each.name for each in rollout.wave)}"
        left_out = Wait(Code.PAUSED, reason, "Add the next host to spec.restartOnly, or remove that field.")
        return _waiting(goal, status, Phase.PAUSED, [left_out], now)
    closed = not rollout.slots and any(wait.code == Code.WINDOW for wait in waits)
    return _waiting(goal, status, Phase.PENDING if closed else Phase.ROLLING, waits, now)


def _failed_system(turns: Turns) -> Iterator[Failure]:
    run, system = turns.rollout.run, turns.rollout.system
    if turns.fault and not run.rollback and system.failure and system.broken_by_release and system.moved:
        first = system.moved[0]
        sha256 = run.digests.get(first.arch, "") if first.status.version == run.version else ""
        yield Failure(release_of(first.status.version, sha256), run.id, system.failure[:LONGEST_CAUSE])


def _halt(turns: Turns) -> str:
    """The first fault, and what has become of the cluster besides."""
    run = turns.rollout.run
    before = run.cause and f"{run.cause}. The way back{run.version and f' to {run.version}'} has halted too:"
    down = turns.rollout.system.finding
    besides = takeback.system_fault(turns.rollout) or (down and f"Also, {down}.")
    return " ".join(filter(None, dict.fromkeys([before, turns.fault, besides])))


def at_rest(goal: Goal, run: Run, slot_waits: list[Wait], now: datetime) -> UpgradeStatus:
    """For a run that has ended. A stranded host may still hold its slot."""
    status = _waiting(goal, goal.upgrade.status, _last_phase(run), slot_waits, now)
    return replace(status, message=run.message)


def overturned(goal: Goal, run: Run, snapshot: Snapshot) -> UpgradeStatus | None:
    """A Complete run ends in a halt after all if a released host fails, or a person rolls one back."""
    status, now = goal.upgrade.status, snapshot.stamp
    if _last_phase(run) is not Phase.COMPLETE:
        return None
    if fault := tried_before(goal.spec, (run.version,), failures(goal, snapshot, run)):
        return _ended(status, replace(run, reason=RELEASE_FAILED), Phase.HALTED, fault, now)
    if not (back := rolled_back_since(run, status.skipped, snapshot)):
        return None
    record = way_back(goal, now, back[0].status.version, tuple(each.name for each in back))
    record = replace(record, asked_by="agentctl rollback --local", previous=(run.version,))
    message = (
        f"{some(record.hosts)} is back on {record.version}, by `agentctl rollback --local`. "
        "`agentctl retry` goes forward again."
    )
    after = replace(_followed_by(record, status), progress=f"{len(back)}/{len(back)}", behind=())
    return _ended(after, record, Phase.COMPLETE, message, now)


def _last_phase(run: Run) -> Phase:
    """After a rollback the spec is not met, however well that went."""
    return Phase.COMPLETE if run.result == "Complete" and not run.rollback else Phase.HALTED


def _completion(run: Run, done: int, skipped: tuple[str, ...]) -> str:
    if run.cause and not run.version:
        return f"{run.cause}. The worker profile {some(run.old_profiles)} has its old values again."
    if run.cause and skipped:
        return (
            f"{run.cause}. {some(skipped)} was skipped on the way back to {run.version}, and may lead again."
        )
    if run.cause:
        return f"{run.cause}. {some(run.hosts)} went back to {run.version}, whose system components are up."
    if run.back_to:
        back = {name: version for name, version in run.back_to.items() if name not in (*skipped, *run.absent)}
        versions = sorted(set(back.values()))
        said = [f"{some(n for n in back if back[n] == each)} went back to {each}" for each in versions]
        said += [f"{some(left)} did not"] if (left := sorted(run.back_to.keys() - back.keys())) else []
        return f"On request, {', and '.join(said)}. `agentctl retry` goes forward again."
    if run.rollback and done:
        return f"{some(run.hosts)} is back on {run.version}, on request. `agentctl retry` goes forward again."
    hosts = f"{done} host{'' if done == 1 else 's'}"
    message = f"{run.version} runs on {hosts}" if run.version else f"the change is in place on {hosts}"
    if run.settled and done:
        message = f"{run.version or 'the change'} has reached {some(run.hosts)} too"
    passed = {"skipped": skipped, "absent": run.absent}
    return "; ".join([message, *(f"{how}: {some(hosts)}" for how, hosts in passed.items() if hosts)])


def _ended(status: UpgradeStatus, run: Run, phase: Phase, message: str, now: datetime) -> UpgradeStatus:
    reason = run.reason or (ROLLED_BACK if run.rollback else "")
    run = replace(run, ended=now, result=phase.value, message=message, reason=reason)
    warnings = tuple(each for each in status.warnings if each != _taking_back(run))
    return replace(status, phase=_last_phase(run), message=message, run=run, waits=(), warnings=warnings)


def _waiting(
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
    dated.sort(key=lambda wait: not _stalls(wait, now))
    if not dated:
        # Between two writes of the protocol. The last reason stands for that instant, rather than flicker.
        message = status.message if status.phase is phase else "taking the next step"
        return replace(status, phase=phase, waits=(), message=message)
    more = f" (and {len(dated) - 1} more)" if len(dated) > 1 else ""
    return replace(status, phase=phase, waits=tuple(dated[:MOST_LISTED]), message=_said(dated[0]) + more)


def _said(wait: Wait) -> str:
    return f"{wait.host}: {wait.reason}" if wait.host else wait.reason


def _stalls(wait: Wait, now: datetime) -> bool:
    return wait.code != Code.PAUSED and wait.overdue(now)


def _conditions(status: UpgradeStatus, unmet: str, now: datetime) -> tuple[Condition, ...]:
    phase = status.phase
    late = next((wait for wait in status.waits if _stalls(wait, now)), None)
    complete, halted = phase is Phase.COMPLETE, phase is Phase.HALTED
    stalled = halted or (late is not None and not complete)
    summary = (unmet or str(phase), status.message)
    stall = (late.code, f"{_said(late)}. {late.remedy}") if late and not halted else summary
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
    """A run that is over does not make the Upgrade Complete while the spec names a time that is still to come."""
    times = outstanding(goal.spec, status.run) if status.run and status.phase is Phase.COMPLETE else {}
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
    if status.phase is Phase.COMPLETE and goal.unchosen:
        waits.insert(0, goal.unchosen)
    return _waiting(goal, status, Phase.PENDING, waits[:1], now) if waits else status


def _with_standing_facts(goal: Goal, status: UpgradeStatus, snapshot: Snapshot) -> UpgradeStatus:
    """What may change long after the run has ended."""
    if snapshot.upgraders is not None:
        others = (each for each in status.warnings if not each.startswith(notes.ARMED))
        status = replace(status, warnings=(*notes.armed(snapshot), *others))
    if goal.invalid:
        return status
    if goal.following and status.phase in (Phase.COMPLETE, Phase.HALTED):
        paused = "once the pause is lifted" if goal.paused else ""
        if outlook := follow.outlook(
            goal.following, "after a retry" if status.phase is Phase.HALTED else paused
        ):
            stop = " " if status.message.endswith(".") else "; "
            status = replace(status, message=f"{status.message}{stop}{outlook}")
    return replace(status, follow=goal.following)


def status_write(goal: Goal, status: UpgradeStatus, snapshot: Snapshot) -> Write | None:
    upgrade = goal.upgrade
    status = _awaiting(goal, status, snapshot.now)
    status, unmet = verdict.observed(goal, status, snapshot)
    status = _with_standing_facts(goal, status, snapshot)
    failed = failures(goal, snapshot, status.run, status.failed)
    status = replace(status, observed_generation=upgrade.metadata.generation, failed=failed)
    status = replace(status, conditions=_conditions(status, unmet, snapshot.now))
    if status == upgrade.status:
        return None
    note = _note(goal.name, upgrade.status, status, unmet)
    change = replacing_patch(to_json(upgrade.status), to_json(status))
    return patch(UPGRADE, upgrade, {"status": change}, note, "status")
