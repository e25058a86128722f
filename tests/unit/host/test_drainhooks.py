"""When the `before-drain` hooks run, and what is reported of them."""

import pytest

from agent.api.errors import AgentError
from agent.api.host import DrainHooks, Host, HostSpec, HostStatus, Order
from agent.host.decide.hooks import due_before_drain
from tests.unit.host.passes import Passes


def look(agent, draining, closed=0, stored=None, hooks=1):
    spec = HostSpec(order=Order(closed), draining=draining)
    agent.settle(Host(spec=spec, status=HostStatus(drain_hooks=stored)), hooks={"before-drain": hooks})
    return agent.status.drain_hooks


@pytest.mark.parametrize(
    ("draining", "order", "done", "expected"),
    [
        (0, Order(), 0, False),
        (2, Order(1), 1, True),
        (2, Order(1), 2, False),
        (2, Order(2, closed=False), 1, True),
        (2, Order(2), 1, False),
        (2, Order(3, closed=False), 1, False),
    ],
)
def test_they_are_due_once_for_a_slot_that_has_not_closed(draining, order, done, expected):
    assert due_before_drain(HostSpec(order=order, draining=draining), done) is expected


def test_a_host_with_no_such_hooks_reports_nothing_and_starts_nothing():
    agent = Passes()
    assert (look(agent, 1, hooks=0), agent.jobs) == (None, [])


@pytest.mark.parametrize(
    ("ending", "failure"), [("before-drain", ""), (AgentError("it failed"), "it failed")]
)
def test_they_run_once_even_across_a_restart_of_the_agent(ending, failure):
    agent, restarted = Passes(), Passes()
    assert look(agent, 0) == look(agent, 1) == look(agent, 1) == DrainHooks()
    agent.jobs[0].result = ending
    assert look(agent, 1) == look(agent, 1) == DrainHooks(1, failure)
    assert look(restarted, 1, stored=agent.status.drain_hooks) == DrainHooks(1, failure)
    assert (len(agent.jobs), restarted.jobs, agent.memory.spec.drain_job.deadline) == (1, [], None)


def test_they_are_killed_when_their_slot_closes():
    agent = Passes()
    look(agent, 1)
    assert (look(agent, 1, closed=1), agent.jobs[0].killed, agent.memory.spec.drain_job.deadline) == (
        DrainHooks(),
        True,
        None,
    )


def test_they_start_anew_for_the_next_slot():
    agent = Passes()
    look(agent, 1)
    look(agent, 2, closed=1)
    assert [job.killed for job in agent.jobs] == [True, False]


def test_a_child_that_hangs_is_killed_and_is_a_failure():
    agent = Passes()
    look(agent, 1)
    agent.now = agent.memory.spec.drain_job.deadline
    assert "did not finish" in look(agent, 1).failure and agent.jobs[0].killed


def test_they_run_again_when_the_ids_have_started_again():
    look(agent := Passes(), 1, stored=DrainHooks(5))
    assert len(agent.jobs) == 1
