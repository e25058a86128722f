"""The slot protocol, as the host speaks it."""

from enum import Enum, auto

from msgspec.structs import replace

from agent.api.host import Host, OrderStatus, Outcome, State
from agent.host.state.journal import Journal, Leg, Undone, run_of


class Answer(Enum):
    # Write `accepted id` on the version of the Host that carried the order.
    ACCEPT = auto()
    # That write is seen stored: journal the id, and act.
    BEGIN = auto()
    # It was accepted, but the host is no longer ready: journal the id, and touch nothing.
    REFUSE = auto()


def answer(host: Host, journal: Journal, state: State) -> Answer | None:
    """`state` is how the host stands to the step in `host.spec`."""
    order, step, stored = host.spec.order, host.spec.step, host.status.order
    if order.closed or order.id <= journal.order_id or journal.attempt:
        return None
    ready = state is State.PREPARED and step is not None and step.hash == order.step
    if stored is None or stored.id < order.id:
        return Answer.ACCEPT if ready else None
    if (stored.id, stored.outcome) != (order.id, Outcome.ACCEPTED) or state is State.STAGING:
        return None
    return Answer.BEGIN if ready else Answer.REFUSE


def order_status(host: Host | None, journal: Journal, accepting: bool) -> OrderStatus | None:
    """It never falls below what is stored, and has an outcome only when no restart remains."""
    if host and accepting:
        return OrderStatus(host.spec.order.id, Outcome.ACCEPTED, host.spec.order.step)
    if host and host.status.order and host.status.order.id > journal.order_id:
        return host.status.order
    if (attempt := journal.attempt) and not attempt.local:
        outcome = Outcome.STRANDED if attempt.leg is Leg.STRANDED else Outcome.ACCEPTED
        return OrderStatus(journal.order_id, outcome, attempt.step.hash, attempt.failure, attempt.log)
    return journal.outcome


def outcome_of_step(host: Host, journal: Journal) -> Outcome | None:
    """How the last order ended, if it was for the step in `host.spec`."""
    step, outcome = host.spec.step, journal.outcome
    return outcome.outcome if step and outcome and outcome.step == step.hash else None


def may_prepare(host: Host, journal: Journal) -> bool:
    """A step that has failed here, or that a person has undone, is not got ready for again."""
    failed = outcome_of_step(host, journal) in (Outcome.ROLLED_BACK, Outcome.FAILED)
    return not failed and journal.undone is None


def caught_up(host: Host, journal: Journal) -> Journal:
    """The journal, once a current Host has been seen. A rollback is shown until another step comes."""
    step, undone = host.spec.step, journal.undone
    if undone and (undone.run is None or step is None):
        # Whatever was asked while the host could not hear may be what the person wanted undone.
        return replace(journal, undone=Undone(undone.message, run_of(step)))
    if journal.attempt or step is None:
        return journal
    if undone:
        return journal if undone.run == run_of(step) else replace(journal, undone=None, rolled_back=False)
    return journal if outcome_of_step(host, journal) else replace(journal, rolled_back=False)


def released(host: Host | None, journal: Journal) -> bool:
    """Whether the slot of the order in the journal is gone. A Host that was made anew has a closed mark too."""
    return host is not None and (host.spec.order.closed or host.spec.order.id > journal.order_id)
