"""The host's side of the slot protocol."""

import pytest

from agent.api.host import Host, HostSpec, HostStatus, Order, OrderStatus, Outcome, State
from agent.host.decide.orders import Answer, answer, order_status, released
from agent.host.state.journal import AttemptState, Journal
from tests.unit.host.kit import STEP, at, table

OPEN, CLOSED = Order(2, False, STEP.hash), Order(2, True, STEP.hash)
EARLIER = OrderStatus(1, Outcome.SUCCEEDED, "step-0")
ACCEPTED, SUCCEEDED = (OrderStatus(2, each, STEP.hash) for each in (Outcome.ACCEPTED, Outcome.SUCCEEDED))
IDLE, BUSY = Journal(order_id=1, outcome=EARLIER), Journal(order_id=2, attempt=at(AttemptState.VERIFY))
DONE = Journal(order_id=2, outcome=SUCCEEDED)


def host(order=OPEN, stored=None, step=STEP):
    return Host(spec=HostSpec(step=step, order=order), status=HostStatus(order=stored))


ANSWERS = {
    "no order": (host(Order()), Journal(), State.PREPARED, None),
    "a first order": (host(), Journal(), State.PREPARED, Answer.ACCEPT),
    "a later one": (host(stored=EARLIER), IDLE, State.PREPARED, Answer.ACCEPT),
    "not ready": (host(), IDLE, State.BLOCKED, None),
    "for another step": (host(Order(2, False, "step-0")), IDLE, State.PREPARED, None),
    "for no step": (host(step=None), IDLE, State.PREPARED, None),
    "the acceptance is stored": (host(stored=ACCEPTED), IDLE, State.PREPARED, Answer.BEGIN),
    "closed since": (host(CLOSED, ACCEPTED), IDLE, State.PREPARED, None),
    "a restarted agent checks first": (host(stored=ACCEPTED), IDLE, State.STAGING, None),
    "no longer ready": (host(stored=ACCEPTED), IDLE, State.BLOCKED, Answer.REFUSE),
    "the step is gone": (host(stored=ACCEPTED, step=None), IDLE, State.PREPARED, Answer.REFUSE),
    "under way": (host(stored=ACCEPTED), BUSY, State.PREPARED, None),
    "a stale read after the end": (host(stored=ACCEPTED), DONE, State.PREPARED, None),
    "a restored datastore": (host(), Journal(order_id=5), State.PREPARED, None),
    "a lost journal, after the end": (host(stored=SUCCEEDED), Journal(), State.PREPARED, None),
    "a lost journal, after the restart": (host(stored=ACCEPTED), Journal(), State.IDLE, Answer.REFUSE),
    "one at a time": (host(Order(3, False, STEP.hash)), BUSY, State.PREPARED, None),
}


@pytest.mark.parametrize(("seen", "journal", "state", "expected"), **table(ANSWERS))
def test_the_answer_to_an_order(seen, journal, state, expected):
    assert answer(seen, journal, state) is expected


def troubled(state):
    return Journal(order_id=2, attempt=at(state, failure="it exited", log=("panic",)))


STATUSES = {
    "nothing yet": (host(), Journal(), False, None),
    "accepting": (host(stored=EARLIER), IDLE, True, ACCEPTED),
    "stored but not begun": (host(stored=ACCEPTED), IDLE, False, ACCEPTED),
    "under way": (host(stored=ACCEPTED), BUSY, False, ACCEPTED),
    "with no API server": (None, BUSY, False, ACCEPTED),
    "a rollback is no outcome yet": (
        host(stored=ACCEPTED),
        troubled(AttemptState.VERIFY_OLD),
        False,
        OrderStatus(2, Outcome.ACCEPTED, STEP.hash, "it exited", ("panic",)),
    ),
    "stranded": (
        host(stored=ACCEPTED),
        troubled(AttemptState.STRANDED),
        False,
        OrderStatus(2, Outcome.STRANDED, STEP.hash, "it exited", ("panic",)),
    ),
    "ended": (host(stored=ACCEPTED), DONE, False, SUCCEEDED),
    "a Host made anew": (host(Order()), DONE, False, SUCCEEDED),
    "a lost journal": (host(stored=SUCCEEDED), Journal(), False, SUCCEEDED),
}


@pytest.mark.parametrize(("seen", "journal", "accepting", "expected"), **table(STATUSES))
def test_what_is_reported_of_an_order(seen, journal, accepting, expected):
    assert order_status(seen, journal, accepting) == expected


@pytest.mark.parametrize(
    ("seen", "expected"),
    [
        (None, False),
        (host(), False),
        (host(CLOSED), True),
        (host(Order(3, False)), True),
        (host(Order()), True),
    ],
)
def test_a_slot_is_released_once_the_mark_has_passed_it(seen, expected):
    assert released(seen, BUSY) is expected
