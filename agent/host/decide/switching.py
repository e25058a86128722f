"""Advances an attempt by one move in each pass. Each move is journalled before it is acted on."""

import dataclasses

from msgspec.structs import replace

from agent.api.errors import AgentError
from agent.api.host import Order, Step
from agent.api.waits import Code
from agent.host.decide import hooklegs, legs, moves, records
from agent.host.decide.draft import Draft
from agent.host.decide.moves import give_up
from agent.host.state import tasks
from agent.host.state.decision import BY_ITSELF, AttemptMemory, Effect, Perform, TimedWait, Transition
from agent.host.state.journal import EARLY_STATES, Attempt, AttemptState
from agent.host.state.observation import Facts
from agent.host.state.values import Staged
from agent.k0s.install import Install

CHILD = "switch"
# The least and the most seconds between passes in each leg. Within those bounds, the delay is _SHARE of the
# time that the leg has taken so far.
_PACE = {
    AttemptState.STOP: (0.01, 0.1),
    AttemptState.START: (0.01, 0.1),
    AttemptState.VERIFY: (0.05, 0.2),
    AttemptState.STRANDED: (3.0, 3.0),
}
_SHARE = 0.02


def reboots(draft: Draft, step: Step) -> bool:
    """Whether this step reboots the host. An upgrade through several versions reboots only with the last one."""
    return draft.seen.files.reboot and not step.spares


def begin(draft: Draft, order: Order, step: Step, install: Install, staged: Staged | None) -> None:
    hooks = hooklegs.time_allowed(draft.seen)
    attempt = records.ordered_attempt(order, step, install, staged, hooks, draft.seen.boot, draft.now)
    good = draft.seen.cluster.host.spec.last_good if draft.seen.cluster.host else None
    attempt = replace(attempt, last_good=good.version if good else "", previous=draft.k0s.version)
    attempt = replace(attempt, began=draft.seen.now.replace(microsecond=0))
    if reboots(draft, step):
        attempt = replace(attempt, reboot=draft.seen.config.reboot)
    if draft.record(records.begun(draft.journal, order, attempt)):
        draft.go_on()


def advance(draft: Draft, attempt: Attempt) -> None:
    facts, switch = draft.seen.facts, draft.memory.attempt
    if isinstance(facts, AgentError):
        deadline = switch.wait.deadline if switch.wait else draft.now + attempt.health_timeout
        hold = TimedWait(Code.K0S_DOWN, facts.cause, facts.remedy or "Check the init system.", deadline)
        draft.remember(attempt=replace(switch, wait=hold))
    elif facts and facts.probing and attempt.state is not AttemptState.STRANDED:
        hold = TimedWait(
            Code.VERIFYING, "probing k0s's health", BY_ITSELF, draft.now + attempt.health_timeout
        )
        draft.remember(attempt=replace(switch, wait=switch.wait or hold))
    elif facts:
        child = draft.seen.children.get(CHILD)
        result = child.result if child and child.task == switch.child else None
        facts = dataclasses.replace(facts, result=result, mishap=switch.mishap)  # type: ignore[arg-type]
        make(draft, attempt, legs.decide(attempt, switch.timers, facts), facts)
    draft.within(1)


def make(draft: Draft, attempt: Attempt, wanted: Transition, facts: Facts) -> bool:
    """Journal the move and add its effect to the draft.

    Returns False if the journal's failure prevents any move.
    """
    move = _record(draft, attempt, moves.allowed(attempt, wanted, facts), facts)
    if move is None:
        return False
    stays = not move.outcome and moves.position(move.attempt) == moves.position(attempt)
    switch = replace(draft.memory.attempt if stays else AttemptMemory(), timers=move.timers, wait=move.wait)
    if move.effect and (task := _task(draft, move.effect, move.attempt)):
        switch = replace(switch, child=switch.child or task)
    elif move.effect:
        processes = (facts.process,) if facts.process else tuple(facts.leftovers)
        draft.actions.append(Perform(move.effect, move.attempt, processes))
    draft.remember(attempt=switch)
    if move.wait:
        least, most = _PACE.get(move.attempt.state, (1.0, 1.0))
        draft.within(min(max(least, _SHARE * (draft.now - move.attempt.state_began)), most))
    else:
        draft.go_on()
    return True


def _record(draft: Draft, attempt: Attempt, move: Transition, facts: Facts) -> Transition | None:
    """Journal the move, and return it.

    If the journal cannot be written, return the move that is safe to make regardless, such as a rollback, or
    None if there is none.
    """
    if facts.log and not move.attempt.log:
        move = dataclasses.replace(move, attempt=replace(move.attempt, log=facts.log))
    journal = records.with_turn(records.moved(draft.journal, move), move, draft.seen.now)
    journal = records.with_aftermath(journal, move, facts.service.respawns, draft.seen.now)
    if draft.record(journal):
        return move
    # Without the journal, an attempt that has not touched k0s just waits. So does a restore, which could
    # otherwise be left half done, or be repeated over newer writes.
    if attempt.state in EARLY_STATES or attempt.restore_pending != move.attempt.restore_pending:
        return None
    if not move.attempt.going_back and not move.outcome:
        return _record(draft, attempt, give_up(attempt, facts, str(draft.seen.unwritable)), facts)
    # A failed write stops an upgrade, but never a rollback.
    draft.journal = journal
    return move


def _task(draft: Draft, effect: Effect, attempt: Attempt) -> tasks.Task | None:
    """The task for an effect that runs in a child process, or None if the daemon performs the effect itself."""
    match effect:
        case Effect.CHECK:
            return tasks.LastCheck(attempt, draft.seen.cluster.endpoints)
        case Effect.SNAPSHOT:
            return tasks.TakeBackup(attempt.install, attempt.before is None or attempt.before.migrates)
        case Effect.RESTORE_BACKUP:
            return tasks.RestoreBackup(attempt.install, attempt.backup)
        case Effect.REBOOT if attempt.reboot:
            return tasks.Reboot(attempt, draft.seen.cluster.endpoints)
        case Effect.HOOKS:
            return hooklegs.task(draft.seen, attempt)
    return None
