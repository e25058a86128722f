"""Updates the journal as an attempt begins, progresses and ends."""

from datetime import datetime

from msgspec.structs import replace

from agent.api.host import Order, OrderStatus, Outcome, Step, Turn
from agent.host.decide.hooklegs import first_leg
from agent.host.decide.latecrash import new_watch
from agent.host.state.decision import Transition
from agent.host.state.journal import Attempt, AttemptState, Journal, Undone
from agent.host.state.values import Staged
from agent.k0s.install import Install

TURNS_KEPT = 100
_LONGEST_MESSAGE = 300


def ordered_attempt(
    order: Order,
    step: Step,
    install: Install,
    staged: Staged | None,
    hooks: dict[AttemptState, float],
    boot: str,
    now: float,
) -> Attempt:
    attempt = Attempt(step, order.health_timeout, order.probation, install, staged, boot, now)
    last_stop = staged is not None and not step.spares
    attempt = replace(attempt, proven=order.proven == order.id and last_stop and not install.role.controls)
    attempt = replace(attempt, release=order.release)
    return replace(attempt, state=first_leg(hooks), hooks=hooks, may_restore=order.restore, run=order.run)


def begun(journal: Journal, order: Order, attempt: Attempt) -> Journal:
    return replace(journal, order_id=order.id, attempt=attempt, outcome=None, rolled_back=False, undone=None)


def begun_locally(journal: Journal, attempt: Attempt) -> Journal:
    """Record the start of a local rollback. The last order's id and outcome stay, since they are still true."""
    return replace(journal, attempt=attempt, rolled_back=False, undone=Undone(attempt.failure))


def refused(journal: Journal, order: Order, message: str, postponed: bool = False) -> Journal:
    outcome = OrderStatus(order.id, Outcome.REFUSED, order.step, message, postponed=postponed)
    # A refusal must not erase a local rollback, or the next order would upgrade the host again.
    rolled_back = journal.rolled_back and journal.undone is not None
    return replace(journal, order_id=order.id, outcome=outcome, rolled_back=rolled_back)


def moved(journal: Journal, move: Transition) -> Journal:
    attempt = move.attempt
    if move.outcome is None:
        return replace(journal, attempt=attempt)
    back = move.outcome is Outcome.ROLLED_BACK
    ended = replace(journal, attempt=None, rolled_back=back, rollbacks=journal.rollbacks + back)
    if attempt.local:
        return replace(ended, undone=Undone(move.message, journal.undone.run if journal.undone else None))
    outcome = OrderStatus(journal.order_id, move.outcome, attempt.step.hash, move.message, attempt.log)
    mended = move.outcome is Outcome.FAILED and attempt.state is AttemptState.STRANDED
    postponed = (
        move.outcome is Outcome.REFUSED
        and attempt.postponed_reboot is not None
        and attempt.postponed_reboot.blocked
    )
    return replace(ended, outcome=replace(outcome, was_stranded=mended, postponed=postponed))


def with_aftermath(journal: Journal, move: Transition, respawns: int, now: datetime) -> Journal:
    """If the move ends the attempt, record what remains: a watch for a late crash, or hooks to run again."""
    attempt, outcome = move.attempt, move.outcome
    # An attempt that ends as Refused only because its reboot was postponed has still started the new version.
    passed = outcome is Outcome.SUCCEEDED or (outcome is Outcome.REFUSED and attempt.incoming is not None)
    if outcome is None or (outcome is Outcome.REFUSED and not passed):
        return journal
    watch = new_watch(journal.order_id, attempt, respawns, now) if passed and attempt.staged else None
    hooks_failed = outcome is Outcome.FAILED and bool(attempt.hook_failures) and not attempt.going_back
    owes_hooks = hooks_failed or (journal.owes_hooks and not passed and not attempt.local)
    return replace(journal, watch=watch, late_crash=None, owes_hooks=owes_hooks)


def with_turn(journal: Journal, move: Transition, now: datetime) -> Journal:
    """If the move ends the attempt, add the attempt to the host's history."""
    attempt, ended = move.attempt, now.replace(microsecond=0)
    if move.outcome is None:
        return journal
    turn = Turn(attempt.began or ended, ended, move.outcome, local=attempt.asked, backup=attempt.backup)
    turn = replace(turn, message="" if move.outcome is Outcome.SUCCEEDED else move.message[:_LONGEST_MESSAGE])
    old = attempt.before.components.k0s if attempt.before else attempt.previous
    if attempt.local:
        turn = replace(turn, previous=attempt.step.version, target=old)
    else:
        turn = replace(turn, previous=old, target=attempt.step.version or old)
        turn = replace(turn, order=journal.order_id, run=attempt.run)
    return replace(journal, turns=(*journal.turns, turn)[-TURNS_KEPT:])
