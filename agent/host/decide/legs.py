"""Decides the next move of an attempt, with one function for each leg (stage).

Each function decides from what is on the host now, so any leg is safe to repeat after a crash.
"""

import dataclasses
from collections.abc import Callable

from msgspec.structs import replace

from agent.api.errors import AgentError
from agent.api.host import Outcome
from agent.api.profiles import profiles_in
from agent.api.units import some, spoken
from agent.api.waits import Code
from agent.host.decide import hooklegs, verdict
from agent.host.decide.moves import (
    can_read_etcd_version_from_disk,
    enter,
    give_up,
    rollback_danger,
    strand,
    without_reboot,
)
from agent.host.state.decision import AFTER_THE_BLOCKERS, BY_ITSELF, Effect, TimedWait, Timers, Transition
from agent.host.state.journal import EARLY_STATES, HOOK_POINTS, Attempt, AttemptState, Before, PostponedReboot
from agent.host.state.observation import Facts

CHECK_TIMEOUT = 120
# Seconds that a drained host waits for a package manager or shutdown inhibitor, such as one that a hook
# started, before it gives up its slot.
BLOCKER_PATIENCE = 60
SNAPSHOT_TIMEOUT = 1800
RESTORE_TIMEOUT = 1800
SHUTDOWN_TIMEOUT = 1800
# This matches the stop timeout in k0s's own service files.
STOP_TIMEOUT = 90
KILL_TIMEOUT = 30
# Seconds between SIGTERM and SIGKILL for processes that k0s left running. It is short because k0s has
# signalled them once already: an API server exits at once on a second signal, and etcd follows.
LEFTOVER_TIMEOUT = 10
DATASTORE_TIMEOUT = 30
OLD_PROFILE_TIMEOUT = 30
START_TIMEOUT = 120
START_AGAIN = 2
MOST_STARTS = 3
MOST_BOOTS = 3


def decide(attempt: Attempt, timers: Timers, facts: Facts) -> Transition:
    """The attempt's next move. A reboot or a shutdown in progress takes precedence over the current leg."""
    before, started = attempt.before, attempt.boot != facts.boot or facts.process is not None
    if before and before.unstarted and started and attempt.state is AttemptState.STOP and not facts.old_files:
        # A boot or a person has started the new k0s after all, so it may have migrated etcd. The next pass
        # checks.
        return Transition(replace(attempt, before=replace(before, migrates=True, unstarted=False)), timers)
    if attempt.boot != facts.boot:
        return _rebooted(attempt, facts)
    seen = facts.now if timers.shutdown_seen is None else timers.shutdown_seen
    if facts.shutting_down and facts.now < seen + SHUTDOWN_TIMEOUT:
        # The init system may stop k0s before it stops the agent. That exit is not the release's fault.
        remedy = "None needed: it goes on at the next boot."
        code = Code.REBOOTING if attempt.state is AttemptState.REBOOT else Code.STOPPING
        hold = TimedWait(code, "the host is shutting down", remedy, seen + SHUTDOWN_TIMEOUT)
        return Transition(attempt, dataclasses.replace(timers, shutdown_seen=seen), wait=hold)
    move = _on_its_leg(attempt, timers, facts)
    if facts.shutting_down:
        # Remember when the shutdown was first seen, so that a hung shutdown is waited for only once.
        return dataclasses.replace(move, timers=dataclasses.replace(move.timers, shutdown_seen=seen))
    return move


def _on_its_leg(attempt: Attempt, timers: Timers, facts: Facts) -> Transition:
    unseen = attempt.state in (AttemptState.START, AttemptState.VERIFY) and attempt.incoming is None
    if unseen and not attempt.going_back and not facts.new_files:
        # A rollback that could not be journalled has already put the old files back.
        return give_up(attempt, facts, "the new files are no longer in place")
    return _LEGS[attempt.state](attempt, timers, facts)


def _rebooted(attempt: Attempt, facts: Facts) -> Transition:
    """Resume or end an attempt that began in an earlier boot."""
    attempt = replace(attempt, boot=facts.boot, boots=attempt.boots + 1, starts=0, incoming=None)
    # Any reboot counts as the one that the step asked for, whatever caused it.
    attempt = replace(attempt, rebooted=attempt.reboot is not None, postponed_reboot=None)
    if attempt.state is AttemptState.STRANDED:
        return Transition(enter(attempt, AttemptState.STRANDED, facts))
    if attempt.state in EARLY_STATES or (not attempt.going_back and facts.old_files and not facts.new_files):
        # The host may have been off for days and its slot released, so it refuses this order and awaits a new
        # one.
        message = "the host rebooted before anything was changed"
        start = None if facts.service.active else Effect.START
        return Transition(attempt, effect=start, outcome=Outcome.REFUSED, message=message)
    if attempt.boots > MOST_BOOTS:
        return give_up(attempt, facts, f"the host rebooted {attempt.boots} times during the switch")
    return Transition(enter(attempt, AttemptState.STOP, facts))


def _check(attempt: Attempt, timers: Timers, facts: Facts) -> Transition:
    result, deadline = facts.result, attempt.state_began + CHECK_TIMEOUT
    if facts.released:
        return Transition(attempt, outcome=Outcome.REFUSED, message="its slot was released")
    if facts.reboot_blockers:
        return _blocked_before_check(attempt, facts)
    if isinstance(result, Before) and facts.now < deadline:
        backs_up = result.migrates or attempt.step.backs_up(result.components.k0s)
        leg = AttemptState.SNAPSHOT if backs_up and not attempt.backup else AttemptState.STOP
        return Transition(enter(replace(attempt, before=result, outgoing=result.process), leg, facts))
    if result is not None or facts.now >= deadline:
        message = str(result) if isinstance(result, AgentError) else "the last preflight did not finish"
        return Transition(attempt, outcome=Outcome.REFUSED, message=message)
    hold = TimedWait(Code.CHECKING, "running the last preflight before the switch", BY_ITSELF, deadline)
    return Transition(attempt, effect=Effect.CHECK, wait=hold)


def _blocked_before_check(attempt: Attempt, facts: Facts) -> Transition:
    postponed_reboot, deadline = (
        PostponedReboot.because_of(facts.reboot_blockers),
        attempt.state_began + BLOCKER_PATIENCE,
    )
    # If the preflight has already finished, its result would be stale by the end of the wait.
    if facts.now >= deadline or facts.result is not None:
        return without_reboot(attempt, postponed_reboot)
    return Transition(
        attempt, wait=TimedWait(Code.REBOOT_BLOCKED, postponed_reboot.reason, AFTER_THE_BLOCKERS, deadline)
    )


def _snapshot(attempt: Attempt, timers: Timers, facts: Facts) -> Transition:
    result, deadline = facts.result, attempt.state_began + SNAPSHOT_TIMEOUT
    if isinstance(result, str):
        # The backup may have taken minutes, so run the preflight again.
        return Transition(enter(replace(attempt, backup=result), AttemptState.CHECK, facts))
    if isinstance(result, AgentError) or facts.now >= deadline:
        message = f"the backup failed, so k0s was not touched: {result or 'it did not finish'}"
        return Transition(attempt, outcome=Outcome.FAILED, message=message)
    asked = attempt.before and not attempt.before.migrates
    why = "as spec.backup asks" if asked else "since this step migrates the datastore"
    hold = TimedWait(Code.SNAPSHOT, f"taking a backup, {why}", BY_ITSELF, deadline)
    return Transition(attempt, effect=Effect.SNAPSHOT, wait=hold)


def _stop(attempt: Attempt, timers: Timers, facts: Facts) -> Transition:
    """Stop k0s and put the new files in place, or the old files in a rollback.

    k0s reopens its binary by path, so the files are replaced only while no k0s runs.
    """
    service, process, back = facts.service, facts.process, attempt.going_back
    undisturbed = timers.stop_asked is None and not service.changing
    untouched = undisturbed and not back and process == attempt.outgoing and service.active
    if untouched and facts.tampered:
        return Transition(
            attempt, outcome=Outcome.FAILED, message=f"{facts.tampered}, so k0s was not touched"
        )
    if untouched and (facts.released or facts.now >= attempt.state_began + CHECK_TIMEOUT):
        message = "the agent was away before anything was changed"
        return Transition(attempt, outcome=Outcome.REFUSED, message=message)
    if untouched and facts.reboot_blockers:
        return without_reboot(attempt, PostponedReboot.because_of(facts.reboot_blockers))
    if facts.tampered:
        return strand(attempt, facts, facts.tampered)
    placed = facts.old_files if back else facts.new_files
    down = process is None and not service.active and not service.changing and not facts.leftovers
    cleared = process != attempt.outgoing if process else not facts.leftovers
    if attempt.reboot and not (attempt.rebooted or back) and placed and (untouched or down):
        # If no file changes, k0s is left for the shutdown to stop, so that the kubelet can end pods gracefully.
        return Transition(enter(attempt, AttemptState.REBOOT, facts))
    if back and undisturbed and (hold := _awaiting_old_profile(attempt, facts)):
        return Transition(attempt, timers, wait=hold)
    if attempt.restore_pending:
        if placed and down:
            return Transition(enter(attempt, AttemptState.RESTORE, facts))
    elif placed and not service.changing and cleared:
        return Transition(enter(attempt, AttemptState.START, facts))
    # Check that going back is safe both before and after the stop. etcd migrates when its last member starts
    # on the new version, which may happen in between.
    in_question = back and not placed and not attempt.restoring and (down or undisturbed)
    if in_question and (danger := rollback_danger(attempt.before, facts.datastore)):
        deadline = attempt.state_began + DATASTORE_TIMEOUT
        if facts.datastore is None and facts.now < deadline:
            hold = TimedWait(Code.STOPPING, "asking etcd whether going back is safe", BY_ITSELF, deadline)
            return Transition(attempt, timers, wait=hold)
        if can_read_etcd_version_from_disk(attempt.before, facts):
            return _bring_down(attempt, timers, facts)
        if attempt.may_restore and attempt.backup:
            if _alone(attempt, facts):
                return Transition(replace(attempt, restoring=True))
            danger += ", and the backup was not restored, because this is not etcd's only member"
        return strand(attempt, facts, f"it was not put back, because {danger}")
    if not down:
        return _bring_down(attempt, timers, facts)
    if timers.placing:
        return give_up(attempt, facts, facts.mishap or "the files are not what was put in place")
    return Transition(attempt, Timers(placing=True), Effect.RESTORE if back else Effect.INSTALL)


def _awaiting_old_profile(attempt: Attempt, facts: Facts) -> TimedWait | None:
    """The wait for the cluster to serve the old worker profile again, or None if the rollback can continue.

    k0s fetches its profile from the cluster at each start, so the host cannot revert a profile by itself.
    """
    step, install, deadline = attempt.step, attempt.install, attempt.state_began + OLD_PROFILE_TIMEOUT
    changed = install.role.runs_kubelet and install.profile in (step.profiles or profiles_in(step.config))
    if not changed or facts.old_profiles or attempt.asked or attempt.boots or facts.now >= deadline:
        return None
    return TimedWait(
        Code.STOPPING, "waiting for the cluster to serve the old worker profile", BY_ITSELF, deadline
    )


def _reboot(attempt: Attempt, timers: Timers, facts: Facts) -> Transition:
    """Reboot the host.

    The next boot normally ends this leg.

    If the host stays up, k0s is started if necessary and then verified as it is.
    """
    deadline = attempt.state_began + attempt.health_timeout
    if isinstance(facts.result, PostponedReboot):
        if facts.process is not None and facts.process == attempt.outgoing:
            return without_reboot(attempt, facts.result)
        # k0s was stopped to install its new files, and must not stay down for as long as the reboot is blocked.
        return Transition(enter(replace(attempt, postponed_reboot=facts.result), AttemptState.START, facts))
    if isinstance(facts.result, AgentError):
        failure = facts.result.cause
    elif facts.now >= deadline:
        failure = f"it was still up {spoken(attempt.health_timeout)} after it was told to"
    elif facts.released and timers.stop_asked is None:
        failure = "its slot was released"
    else:
        hold = TimedWait(Code.REBOOTING, "rebooting", BY_ITSELF, deadline)
        return Transition(attempt, Timers(stop_asked=attempt.state_began), Effect.REBOOT, hold)
    return Transition(enter(replace(attempt, reboot_failure=failure), AttemptState.START, facts))


def _bring_down(attempt: Attempt, timers: Timers, facts: Facts) -> Transition:
    """Stop k0s, escalating to SIGKILL after STOP_TIMEOUT."""
    # Time the stop from the request, not from the start of the leg. The agent may have been down for a long
    # time, and must not kill a k0s that it has not first asked to stop.
    asked = facts.now if timers.stop_asked is None else timers.stop_asked
    deadline, mishap = asked + STOP_TIMEOUT + KILL_TIMEOUT, f": {facts.mishap}" if facts.mishap else ""
    if facts.leftovers and not facts.service.active and not facts.service.changing:
        return _clear_leftovers(attempt, dataclasses.replace(timers, stop_asked=asked), facts)
    if facts.now >= deadline:
        cause = f"k0s did not stop in {spoken(deadline - asked)}, even for SIGKILL{mishap}"
        return strand(attempt, facts, cause)
    effect = None
    if facts.process and facts.now - asked >= STOP_TIMEOUT:
        effect = Effect.KILL
    elif facts.service.active and not facts.service.changing:
        effect = Effect.STOP
    elif not facts.service.changing and timers.stop_asked is None:
        # The init system has lost track of this k0s, so signal the process directly.
        effect = Effect.TERMINATE
    remedy = f"None needed: it is killed after {spoken(STOP_TIMEOUT)}."
    hold = TimedWait(Code.STOPPING, f"stopping k0s{mishap}", remedy, deadline)
    return Transition(attempt, Timers(stop_asked=asked), effect, hold)


def _clear_leftovers(attempt: Attempt, timers: Timers, facts: Facts) -> Transition:
    """Stop the processes that k0s left running, which hold the ports and data that the next k0s needs."""
    asked = facts.now if timers.leftovers_asked is None else timers.leftovers_asked
    names, deadline = some(sorted(facts.leftovers.values())), asked + LEFTOVER_TIMEOUT + KILL_TIMEOUT
    if facts.now >= deadline:
        return strand(attempt, facts, f"k0s has stopped, but {names} did not, even for SIGKILL")
    effect = Effect.KILL if facts.now >= asked + LEFTOVER_TIMEOUT else None
    hold = TimedWait(Code.STOPPING, f"stopping {names}, which k0s left running", BY_ITSELF, deadline)
    first = Effect.TERMINATE if timers.leftovers_asked is None else None
    return Transition(attempt, dataclasses.replace(timers, leftovers_asked=asked), effect or first, hold)


def _alone(attempt: Attempt, facts: Facts) -> bool:
    """Whether this host is etcd's only member.

    A restore creates a single-member cluster, which would cut off any other member.
    """
    return attempt.before is not None and len(attempt.before.etcd_peers) == 1 and facts.members in (None, 1)


def _restore(attempt: Attempt, timers: Timers, facts: Facts) -> Transition:
    result, deadline = facts.result, attempt.state_began + RESTORE_TIMEOUT
    if isinstance(result, str):
        return Transition(enter(replace(attempt, set_aside=result), AttemptState.START, facts))
    if facts.now < deadline and (facts.process or facts.service.active or facts.leftovers):
        # At boot, the init system may start k0s after the agent has started. Stop it again before restoring.
        return Transition(enter(attempt, AttemptState.STOP, facts))
    if result is not None or facts.now >= deadline:
        return strand(attempt, facts, f"the restore failed, so k0s is down: {result or 'it did not finish'}")
    reason = f"restoring the datastore from {attempt.backup}; all writes since then are lost"
    return Transition(
        attempt, effect=Effect.RESTORE_BACKUP, wait=TimedWait(Code.RESTORING, reason, BY_ITSELF, deadline)
    )


def _start(attempt: Attempt, timers: Timers, facts: Facts) -> Transition:
    service, deadline = facts.service, attempt.state_began + START_TIMEOUT
    # Under systemd a crashed service stays active while it waits to be restarted, and only an explicit start
    # ends that wait. So an active service counts as started only after the agent has requested a start.
    if facts.process or (attempt.starts and service.active and not service.changing):
        return Transition(enter(replace(attempt, incoming=facts.process), AttemptState.VERIFY, facts))
    hold = TimedWait(Code.STARTING, "starting k0s", BY_ITSELF, deadline)
    refused = attempt.starts and facts.mishap and facts.now < attempt.state_began + START_AGAIN
    if refused or (service.changing and facts.now < deadline):
        return Transition(attempt, wait=hold)
    if attempt.starts >= MOST_STARTS or (service.changing and attempt.starts):
        said = facts.mishap or service.exit or "the init system gives no reason"
        return give_up(attempt, facts, f"k0s did not start: {said}")
    counted = replace(attempt, starts=attempt.starts + 1)
    return Transition(enter(counted, AttemptState.START, facts), effect=Effect.START, wait=hold)


_LEGS: dict[AttemptState, Callable[[Attempt, Timers, Facts], Transition]] = {
    **dict.fromkeys(HOOK_POINTS, hooklegs.run),
    AttemptState.CHECK: _check,
    AttemptState.SNAPSHOT: _snapshot,
    AttemptState.STOP: _stop,
    AttemptState.REBOOT: _reboot,
    AttemptState.RESTORE: _restore,
    AttemptState.START: _start,
    AttemptState.VERIFY: verdict.judge,
    AttemptState.PROBATION: verdict.judge,
    AttemptState.STRANDED: verdict.stranded,
}
