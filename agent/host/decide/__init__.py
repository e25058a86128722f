"""Decides what the host does in one pass.

The decision is pure: the same observation and memory always give the same result.
"""

from msgspec.structs import replace

from agent.api.host import Host, Outcome
from agent.host.decide import latecrash, localrollback, orders, preparation, records, spec, status, switching
from agent.host.decide.draft import Draft
from agent.host.decide.orders import Answer
from agent.host.state.decision import Decision, Memory
from agent.host.state.journal import AttemptState
from agent.host.state.observation import Observation

# Seconds for which a worker delays reporting its last preflight. That preflight usually ends sooner, and is
# then not worth a write to the API.
BRIEF = 0.3


def decide(seen: Observation, memory: Memory) -> Decision:
    draft, host = Draft(seen, memory), seen.cluster.host
    if seen.mishap is not None:
        draft.remember(attempt=replace(memory.attempt, mishap=seen.mishap))
    if seen.rollback_asked:
        localrollback.answer(draft)
    elif attempt := draft.journal.attempt:
        switching.advance(draft, attempt)
    elif not seen.unreadable:
        latecrash.advance(draft)
    _notice_progress(draft)
    accepting = False
    if host and not (seen.unreadable or seen.config_fault):
        spec.follow(draft, host)
        if seen.cluster.current and not (seen.rollback_asked or draft.awaits_look):
            accepting = _answer_order(draft, host)
    return _conclude(draft, accepting)


def _notice_progress(draft: Draft) -> None:
    """Request a fresh look at k0s when an attempt ends or enters probation.

    The status must not report a restart from what was seen before it. After a refused order or a local
    rollback, the step's preparation is discarded too.
    """
    before, now, outcome = draft.seen.journal.attempt, draft.recorded.attempt, draft.recorded.outcome
    if before and (
        now is None or (now.state is AttemptState.PROBATION and before.state is not AttemptState.PROBATION)
    ):
        draft.look_again()
    refused = before and now is None and outcome and outcome.outcome is Outcome.REFUSED
    if refused or draft.journal.undone:
        draft.remember(preparation=None)


def _answer_order(draft: Draft, host: Host) -> bool:
    """Begin, refuse or accept the coordinator's order to restart. Returns whether the status should accept it."""
    order, k0s, ready = host.spec.order, draft.k0s, draft.memory.preparation
    if order.closed or draft.journal.attempt:
        return False
    state, wait = status.phase_of(draft, status.progress(draft))
    answer = orders.answer(host, draft.recorded, state)
    if (
        answer is Answer.BEGIN
        and ready
        and order.spares_pods == order.id
        and switching.reboots(draft, ready.step)
    ):
        message = "a reboot has become due since its drain, which left pods that a reboot would stop"
        draft.record(records.refused(draft.journal, order, message, postponed=True))
    elif answer is Answer.BEGIN and ready and k0s.install:
        staged = ready.staging.staged(ready.step.version) if ready.step.version != k0s.version else None
        switching.begin(draft, order, ready.step, k0s.install, staged)
    elif answer in (Answer.BEGIN, Answer.REFUSE):
        draft.record(records.refused(draft.journal, order, wait.reason if wait else "it has no such step"))
    # An order is left unaccepted while the reboot is blocked. The coordinator withdraws it once it sees why.
    return answer is Answer.ACCEPT and not draft.seen.files.reboot_blockers


def _conclude(draft: Draft, accepting: bool) -> Decision:
    """Turn the draft into a Decision, adding the status and the time of the next pass."""
    seen, host, attempt = draft.seen, draft.seen.cluster.host, draft.recorded.attempt
    if child := draft.memory.attempt.child:
        draft.children[switching.CHILD] = child
    # An overdue look at k0s wakes the loop itself when it finishes.
    draft.within(seen.k0s.next_at - draft.now if seen.k0s.next_at > draft.now else 1)
    if seen.unwritable:
        draft.within(1)
    publish, said = draft.settled and not draft.awaits_look, None
    if publish or draft.reply:
        said = status.status_of(draft, status.progress(draft), accepting)
        draft.remember(wait=said.wait)
    # A controller reports without that delay, since stopping its k0s may take the API down.
    checking = attempt and attempt.state is AttemptState.CHECK and not attempt.install.role.controls
    if attempt and checking and 0 <= (lasted := draft.now - attempt.state_began) < BRIEF:
        publish = False
        draft.within(BRIEF - lasted)
    ready = draft.memory.preparation if host and orders.may_prepare(host, draft.recorded) else None
    standby = (
        attempt.state is not AttemptState.STRANDED
        if attempt
        else bool(ready and preparation.checks_to_come(ready))
    )
    draft.remember(unsaved=None if draft.journal is draft.recorded else draft.journal)
    work = (draft.recorded, tuple(draft.actions), draft.children, standby)
    return Decision(*work, said, publish, draft.reply, draft.delay, draft.memory)
