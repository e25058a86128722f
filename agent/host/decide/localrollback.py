"""Handles `agentctl rollback --local`, both during an attempt and on an idle host."""

from msgspec.structs import replace

from agent.api.errors import AgentError
from agent.api.host import Outcome, Step
from agent.host.decide import hooklegs, records, switching
from agent.host.decide.draft import Draft
from agent.host.decide.moves import (
    can_read_etcd_version_from_disk,
    enter,
    give_up,
    rollback_danger,
    turned_back,
)
from agent.host.state import tasks
from agent.host.state.decision import RESTORE_BY_HAND, Timers, Transition
from agent.host.state.journal import EARLY_STATES, Attempt, AttemptState
from agent.host.state.observation import Facts
from agent.host.state.tasks import RollbackPlan
from agent.host.state.values import Reply

CAUSE = "`agentctl rollback --local` was run on the host"
CHILD = "way back"
# Seconds allowed for checking the old binary. This is shorter than the client's own timeout.
LOOK_TIMEOUT = 120
# Seconds for the old k0s to become healthy. A local rollback has no order to take that timeout from.
HEALTH_TIMEOUT = 120


def answer(draft: Draft) -> None:
    """Work on a pending rollback request. The reply is set once the rollback is journalled or refused."""
    seen, attempt = draft.seen, draft.journal.attempt
    said = seen.unreadable or (_interrupt(draft, attempt) if attempt else _from_rest(draft))
    if said is not None:
        draft.reply = _as_reply(said)
        draft.remember(way_back_due=None)
    draft.within(1 if said is None else 0)


def _as_reply(said: str | Reply | AgentError) -> Reply:
    if isinstance(said, AgentError):
        return Reply(said.cause, refused=True, remedy=said.remedy)
    return Reply(said) if isinstance(said, str) else said


def _interrupt(draft: Draft, attempt: Attempt) -> str | AgentError | None:
    """Roll back the attempt under way. Returns the reply, or None while the facts are not yet known."""
    facts = draft.seen.facts
    if not isinstance(facts, Facts):
        return facts
    move = give_up_now(attempt, draft.memory.attempt.timers, facts)
    if isinstance(move, AgentError):
        return move
    if not switching.make(draft, attempt, move, facts):
        return draft.seen.unwritable
    if move.outcome or attempt.before is None:
        return "The switch was called off before k0s was touched."
    return f"Going back to {attempt.before.components.k0s}."


def _from_rest(draft: Draft) -> str | Reply | AgentError | None:
    """Start a rollback on an idle host. Returns None while a child process is still checking the old binary."""
    good = draft.seen.cluster.host.spec.last_good if draft.seen.cluster.host else None
    way = draft.run(CHILD, tasks.PlanRollback(last_good=good.version if good else None))
    due = draft.memory.way_back_due or draft.now + LOOK_TIMEOUT
    draft.remember(way_back_due=due)
    if isinstance(way, RollbackPlan):
        return begin(draft, way)
    if way is None and draft.now >= due:
        del draft.children[CHILD]
        return AgentError("the kept binary could not be checked in time", "Check the disk, and ask again.")
    return way if isinstance(way, AgentError) else None


def begin(draft: Draft, way: RollbackPlan) -> str | Reply | AgentError:
    if way.before is None:
        said = f"This host has {way.present.components.k0s}, and is not ahead of its last good version."
        return Reply(f"{said} Nothing was rolled back.", already_there=True)
    if draft.seen.unwritable:
        return draft.seen.unwritable
    attempt = local_attempt(way, hooklegs.time_allowed(draft.seen), draft.seen.boot, draft.now)
    attempt = replace(attempt, began=draft.seen.now.replace(microsecond=0))
    draft.record(records.begun_locally(draft.journal, attempt))
    draft.go_on()
    begun = f"Going back from {attempt.step.version} to {way.before.components.k0s}."
    return " ".join((begun, *(f"Note: {caveat}." for caveat in way.caveats)))


def local_attempt(way: RollbackPlan, hooks: dict[AttemptState, float], boot: str, now: float) -> Attempt:
    """An attempt that looks as if the installed binary had just been started and had failed."""
    step = Step(hash="", upgrade="", run=0, version=way.present.components.k0s)
    hooks = {
        leg: hooks[leg] for leg in (AttemptState.BEFORE_ROLLBACK, AttemptState.AFTER_ROLLBACK) if leg in hooks
    }
    leg = AttemptState.BEFORE_ROLLBACK if AttemptState.BEFORE_ROLLBACK in hooks else AttemptState.STOP
    attempt = Attempt(step, HEALTH_TIMEOUT, 0, way.install, way.present, boot, now, leg, way.before)
    outgoing = way.before.process if way.before else None
    return replace(attempt, outgoing=outgoing, failure=CAUSE, hooks=hooks, asked=True, local=True)


def give_up_now(attempt: Attempt, timers: Timers, facts: Facts) -> Transition | AgentError:
    """The move that cancels or rolls back the attempt, or the reason for refusing.

    A refusal leaves the attempt to continue unchanged.
    """
    if attempt.boot != facts.boot:
        return AgentError("the agent has not yet taken up the switch after the reboot", "Try again.")
    service = facts.service
    undisturbed = facts.process == attempt.outgoing and service.active and not service.changing
    unstopped = (
        attempt.state is AttemptState.STOP and facts.old_files and undisturbed and timers.stop_asked is None
    )
    if attempt.state in EARLY_STATES or (unstopped and not attempt.going_back):
        return Transition(attempt, outcome=Outcome.FAILED, message=f"{CAUSE}, before k0s was touched")
    attempt = replace(attempt, asked=True)
    if attempt.going_back and attempt.state is not AttemptState.STRANDED:
        return Transition(attempt, timers)
    if facts.tampered:
        remedy = "Put the k0s you want there by hand."
        return AgentError(f"{facts.tampered}, and it is not overwritten", remedy)
    if attempt.restore_pending:
        return AgentError(f"the datastore has not been restored from {attempt.backup}", RESTORE_BY_HAND)
    danger = rollback_danger(attempt.before, facts.datastore)
    if danger and not facts.old_files and not can_read_etcd_version_from_disk(attempt.before, facts):
        return AgentError(f"going back is not safe, because {danger}", RESTORE_BY_HAND)
    # Never restore the backup here: a person who asks for a rollback does not expect to lose data.
    attempt = replace(attempt, may_restore=False)
    if attempt.state is not AttemptState.STRANDED:
        return give_up(attempt, facts, CAUSE)
    cause = attempt.failure if CAUSE in attempt.failure else f"{attempt.failure}; then {CAUSE}"
    return Transition(enter(turned_back(attempt, facts, cause), AttemptState.STOP, facts))
