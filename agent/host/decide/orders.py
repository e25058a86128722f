"""The host's side of the slot protocol, in which the coordinator orders a restart and the host answers."""

from enum import Enum, auto

from msgspec.structs import replace

from agent.api.host import Host, Order, OrderStatus, Outcome, State
from agent.host.state.journal import Attempt, AttemptState, Journal, Undone, run_of


class Answer(Enum):
    # Write `accepted` and the order's id to the status, as a compare-and-swap on the Host that carried the order.
    ACCEPT = auto()
    # The acceptance has been seen in the API: journal the order's id, and start the attempt.
    BEGIN = auto()
    # The order was accepted, but the host is no longer ready: journal the order's id, and change nothing.
    REFUSE = auto()


def answer(host: Host, journal: Journal, state: State) -> Answer | None:
    """How to answer the coordinator's order to restart k0s, or None if there is nothing to do.

    The host first accepts the order in its status, and begins only once it sees that write in the API. `state` is
    how far the host has come with the downloads and the preflight.
    """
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
    """The value for `status.order`.

    Its id never falls below the stored one, and it has a final outcome only when no restart remains.
    """
    if host and accepting:
        return OrderStatus(host.spec.order.id, Outcome.ACCEPTED, host.spec.order.step)
    if host and host.status.order and host.status.order.id > journal.order_id:
        return host.status.order
    if (attempt := journal.attempt) and not attempt.local:
        outcome = Outcome.STRANDED if attempt.state is AttemptState.STRANDED else Outcome.ACCEPTED
        return OrderStatus(journal.order_id, outcome, attempt.step.hash, attempt.failure, attempt.log)
    return journal.outcome


def outcome_of_step(host: Host, journal: Journal) -> Outcome | None:
    """How the last order ended, if it was for the step in `host.spec`."""
    step, outcome = host.spec.step, journal.outcome
    return outcome.outcome if step and outcome and outcome.step == step.hash else None


def may_prepare(host: Host, journal: Journal) -> bool:
    """False if the step has failed on this host or a person has rolled it back. It is then not prepared again."""
    failed = outcome_of_step(host, journal) in (Outcome.ROLLED_BACK, Outcome.FAILED)
    return not failed and journal.undone is None


def caught_up(host: Host, journal: Journal) -> Journal:
    """The journal, with its record of a rollback brought up to date with the Host's current spec.

    The host reports a rollback until it is given new work (a step). After `agentctl rollback --local`, that work
    must come from another run of an Upgrade than the one that was undone.
    """
    step, undone = host.spec.step, journal.undone
    if undone and (undone.run is None or step is None):
        # Treat the Host's current run as the undone one. A run that began while the host was out of contact
        # may be what the person wanted to undo.
        return replace(journal, undone=Undone(undone.message, run_of(step)))
    if journal.attempt or step is None:
        return journal
    if undone:
        return journal if undone.run == run_of(step) else replace(journal, undone=None, rolled_back=False)
    return journal if outcome_of_step(host, journal) else replace(journal, rolled_back=False)


def released(host: Host | None, journal: Journal) -> bool:
    """Whether the coordinator has closed or replaced the order that this host last took up.

    The host then no longer has permission to be down. The order of a recreated Host is closed too.
    """
    return host is not None and (host.spec.order.closed or host.spec.order.id > journal.order_id)


def begun(journal: Journal, order: Order, attempt: Attempt) -> Journal:
    """The journal once the host has begun to carry out an order to restart."""
    return replace(journal, order_id=order.id, attempt=attempt, outcome=None, rolled_back=False, undone=None)


def refused(journal: Journal, order: Order, message: str, postponed: bool = False) -> Journal:
    """The journal once the host has refused an order to restart.

    `postponed` asks the coordinator for another turn.
    """
    outcome = OrderStatus(order.id, Outcome.REFUSED, order.step, message, postponed=postponed)
    # A refusal must not erase a local rollback, or the next order would upgrade the host again.
    rolled_back = journal.rolled_back and journal.undone is not None
    return replace(journal, order_id=order.id, outcome=outcome, rolled_back=rolled_back)
