"""The host's one decision. It is pure: the same observation and memory always give the same result."""

from msgspec.structs import replace

from agent import __version__
from agent.api.host import AgentInfo, Host, Outcome
from agent.host.decide import (
    directories,
    drainhooks,
    images,
    localrollback,
    orders,
    preparation,
    records,
    staging,
    status,
    switching,
)
from agent.host.decide.draft import Draft
from agent.host.decide.orders import Answer
from agent.host.decide.status import Preparing, StatusInputs
from agent.host.state.decision import Decision, Tidy
from agent.host.state.journal import EARLY_LEGS, Leg
from agent.host.state.memory import Memory, Preparation
from agent.host.state.observation import Observation
from agent.host.state.values import Install

# The last preflight is mostly over sooner, and then is not worth a write to the API.
BRIEF = 0.3
_AGENT = AgentInfo(__version__, preparation.CAPABILITIES)


def decide(seen: Observation, memory: Memory) -> Decision:
    draft, host = Draft(seen, memory), seen.cluster.host
    if seen.mishap is not None:
        draft.remember(switch=replace(memory.switch, mishap=seen.mishap))
    if seen.rollback_asked:
        localrollback.answer(draft)
    elif attempt := draft.journal.attempt:
        switching.advance(draft, attempt)
    _notice_progress(draft)
    accepting = False
    if host and not seen.unreadable:
        _follow_spec(draft, host)
        if seen.cluster.current and not (seen.rollback_asked or draft.awaits_look):
            accepting = _answer_order(draft, host)
    return _conclude(draft, accepting)


def _notice_progress(draft: Draft) -> None:
    """A status that tells of a restart must rest on a look at k0s from after it."""
    before, now, outcome = draft.seen.journal.attempt, draft.recorded.attempt, draft.recorded.outcome
    if before and (now is None or (now.leg is Leg.PROBATION and before.leg is not Leg.PROBATION)):
        draft.look_again()
    refused = before and now is None and outcome and outcome.outcome is Outcome.REFUSED
    if refused or draft.journal.undone:
        draft.remember(preparation=None)


def _follow_spec(draft: Draft, host: Host) -> None:
    """Do what the Host's spec asks, short of an order."""
    seen, install = draft.seen, draft.seen.k0s.install
    if seen.cluster.current:
        draft.record(orders.caught_up(host, draft.journal))
    at_rest = not (seen.journal.attempt or draft.journal.attempt)
    may_start = bool(at_rest and seen.cluster.current and install)
    drainhooks.advance(draft, host, install.role if install else "", may_start)
    if not at_rest:
        return
    step, was = host.spec.step, draft.memory.preparation
    if (was and was.step.hash) != (step and step.hash):
        wanted = step if status.may_prepare(host, draft.journal) else None
        draft.remember(preparation=wanted and Preparation(wanted))
        if wanted:
            draft.remember(tidy=False)
            draft.look_again()
    if draft.awaits_look:
        same_step = (staging.CHILD, preparation.CHILD) if was and was is draft.memory.preparation else ()
        for name in (directories.CHILD, images.LISTING, images.PULLING, *same_step):
            draft.leave_running(name)
    elif install:
        _prepare(draft, host, install)


def _prepare(draft: Draft, host: Host, install: Install) -> None:
    spec, step, k0s, now = host.spec, host.spec.step, draft.k0s, draft.memory.preparation
    if now and status.may_prepare(host, draft.journal):
        switched = orders.outcome_of_step(host, draft.journal) is Outcome.SUCCEEDED
        now = preparation.advance(draft, now, k0s.running, spec, switched)
        draft.remember(preparation=now)
    if not draft.memory.tidy and (step is None or (now and preparation.done(now))):
        draft.actions.append(Tidy(install, step, k0s.version, finished=True))
        draft.remember(tidy=True)
    # A binary that turns out to be bad leaves the host as it was, so its Upgrade's directories come after it.
    unproven = (
        step and step.version not in ("", k0s.version) and not (now and now.staging.staged(step.version))
    )
    held = step.upgrade if step and unproven else None
    wanted = [each for each in spec.directories if each.upgrade != held or each in draft.memory.directories]
    directories.advance(draft, wanted, install.data_dir)
    if k0s.running:
        images.advance(draft, spec, k0s.running)


def _answer_order(draft: Draft, host: Host) -> bool:
    """Whether the status is to accept it."""
    order, k0s, ready = host.spec.order, draft.k0s, draft.memory.preparation
    if order.closed or draft.journal.attempt:
        return False
    state, wait = status.state(host, _inputs(draft))
    answer = orders.answer(host, draft.recorded, state)
    if answer is Answer.BEGIN and ready and k0s.install:
        staged = ready.staging.staged(ready.step.version) if ready.step.version != k0s.version else None
        switching.begin(draft, order, ready.step, k0s.install, staged)
    elif answer in (Answer.BEGIN, Answer.REFUSE):
        draft.record(records.refused(draft.journal, order, wait.reason if wait else "it has no such step"))
    return answer is Answer.ACCEPT


def _conclude(draft: Draft, accepting: bool) -> Decision:
    seen, host, attempt = draft.seen, draft.seen.cluster.host, draft.recorded.attempt
    if child := draft.memory.switch.child:
        draft.children[switching.CHILD] = child
    # A look that is overdue wakes the loop when it ends.
    draft.within(seen.k0s.next_at - draft.now if seen.k0s.next_at > draft.now else 1)
    if seen.unwritable:
        draft.within(1)
    publish, said = draft.settled and not draft.awaits_look, None
    if publish or draft.reply:
        said = status.status(host, _inputs(draft), accepting)
        draft.remember(wait=said.wait)
    # A controller says it at once, since its stop may take the API away.
    checking = attempt and attempt.leg is Leg.CHECK and not attempt.install.role.controls
    if attempt and checking and 0 <= (lasted := draft.now - attempt.leg_began) < BRIEF:
        publish = False
        draft.within(BRIEF - lasted)
    ready = draft.memory.preparation if host and status.may_prepare(host, draft.recorded) else None
    standby = attempt.leg in EARLY_LEGS if attempt else bool(ready and preparation.checks_to_come(ready))
    draft.remember(unsaved=None if draft.journal is draft.recorded else draft.journal)
    actions, memory = tuple(draft.actions), draft.memory
    return Decision(
        draft.recorded, actions, draft.children, standby, said, publish, draft.reply, draft.delay, memory
    )


def _inputs(draft: Draft) -> StatusInputs:
    seen, memory, k0s, preparing = draft.seen, draft.memory, draft.k0s, None
    statuses = tuple(each for each, _ in memory.directories.values())
    if ready := memory.preparation:
        state, wait = preparation.state(ready, seen.children.get(staging.CHILD))
        missing = directories.missing(statuses, ready.step.upgrade)
        preparing = Preparing(state, wait, preparation.report(ready), ready.satisfied is not None, missing)
    return StatusInputs(
        now=seen.now,
        uptime=seen.uptime,
        agent=_AGENT,
        journal=draft.recorded,
        journal_fault=seen.unreadable or seen.unwritable,
        hold=memory.switch.hold,
        last_wait=memory.wait,
        machine=k0s.machine,
        version=k0s.version,
        problem=k0s.problem,
        etcd=k0s.etcd,
        etcd_version=k0s.etcd_version,
        kept=k0s.kept,
        link_wait=seen.cluster.wait,
        preparing=preparing,
        directories=statuses,
        missing=directories.missing(statuses),
        drain_hooks=memory.drain_hooks,
        drain_hold=memory.drain_hold,
        pins=k0s.pins,
        image_list=memory.images.listed,
        images=memory.images.status,
        programs=k0s.programs,
    )
