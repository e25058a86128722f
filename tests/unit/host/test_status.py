"""What the host says of itself around hooks and a local rollback."""

from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from agent.api.host import Host, HostSpec, Order, OrderStatus, Outcome, State
from agent.api.waits import Code
from agent.host.decide import attempts, localrollback, orders
from agent.host.decide.status import status_of
from agent.host.state.decision import JobState, Memory, Preparation, SpecMemory, Transition
from agent.host.state.journal import AttemptState, Journal, Undone
from agent.host.state.observation import ClusterFacts, Observation
from agent.runtime.config import Config
from tests.unit.host.kit import STEP, at

NOW = datetime(2026, 1, 1, tzinfo=UTC)
UPGRADED = Journal(order_id=3, outcome=OrderStatus(3, Outcome.SUCCEEDED, STEP.hash, "it is healthy"))
LOCAL = at(AttemptState.STOP_NEW, failure="asked", local=True, asked=True)
GOING_BACK = localrollback.begun(UPGRADED, LOCAL)
BACK = attempts.recorded(
    GOING_BACK, Transition(LOCAL, outcome=Outcome.ROLLED_BACK, message="the old one runs"), 0, NOW
)
READY = Preparation(STEP, satisfied=False, findings=())


def given(step=STEP, **spec):
    return Host(spec=HostSpec(step=step, **spec))


def status(host, journal, preparing=None, **remembered):
    seen = Observation(NOW, 100, "", Config(), journal, cluster=ClusterFacts(host))
    return status_of(seen, journal, Memory(spec=SpecMemory(preparing, **remembered)), accepting=False)


@pytest.mark.parametrize(("journal", "phase"), [(GOING_BACK, State.ROLLING_BACK), (BACK, State.ROLLED_BACK)])
def test_a_local_rollback_leaves_the_order_true_and_faults_the_step(journal, phase):
    said = status(given(), journal, preparing=READY)
    assert (said.phase, said.order, said.journal) == (phase, UPGRADED.outcome, 3)
    assert "rollback --local" in said.step.fault and not said.step.done
    assert orders.answer(given(order=Order(4, False, STEP.hash)), journal, said.phase) is None


def test_it_holds_for_every_step_of_the_run_that_the_host_hears_of_first_and_for_no_later_run():
    next_hop, retried = given(replace(STEP, hash="hop-2")), given(replace(STEP, hash="again", run=2))
    bound = orders.caught_up(given(), BACK)
    assert orders.caught_up(next_hop, bound) == bound
    assert status(next_hop, bound).step.fault and not orders.may_prepare(next_hop, bound)

    assert not status(retried, bound).step.fault
    freed = orders.caught_up(retried, bound)
    assert freed.phase is State.IDLE and orders.may_prepare(retried, freed)


def test_with_no_step_it_is_shown_and_does_not_halt_an_upgrade_that_is_made_anew():
    idle = orders.caught_up(given(None), orders.caught_up(given(), BACK))
    said = status(given(None), idle)
    assert (said.phase, said.message) == (State.ROLLED_BACK, "the old one runs")
    assert orders.caught_up(given(), idle).undone is None


def test_refusing_an_order_does_not_forget_it():
    journal = orders.refused(BACK, Order(4, False, STEP.hash), "not ready")
    assert (journal.order_id, journal.phase, journal.undone) == (
        4,
        State.ROLLED_BACK,
        Undone("the old one runs"),
    )


def test_a_host_stays_prepared_while_its_before_drain_hooks_run_and_says_until_when():
    said = status(given(), Journal(), preparing=READY, drain_job=JobState(deadline=160))
    assert (said.phase, said.wait.code) == (State.PREPARED, Code.HOOK)
    assert (said.wait.deadline - NOW).total_seconds() == 60
