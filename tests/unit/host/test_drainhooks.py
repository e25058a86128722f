"""When the `before-drain` hooks run, and what is reported of them."""

from types import SimpleNamespace

import pytest

from agent.api.errors import AgentError
from agent.api.host import DrainHooks, Host, HostSpec, HostStatus, Order
from agent.host import drainhooks
from agent.host.act import hooks
from agent.host.drainhooks import BeforeDrain, due


@pytest.fixture
def jobs(monkeypatch, tmp_path):
    """The children that were started, on a host with one hook."""
    started = []

    def start(*_):
        job = SimpleNamespace(ending=None, killed=False)
        job.result, job.kill = lambda: job.ending, lambda: setattr(job, "killed", True)
        started.append(job)
        return job

    monkeypatch.setattr(drainhooks, "Job", start)
    monkeypatch.setattr(hooks, "HOOKS_DIR", tmp_path)
    (tmp_path / "before-drain").mkdir()
    (tmp_path / "before-drain/hook").touch(0o755)
    return started


def look(runner, draining, closed=0, stored=None):
    runner.advance(
        Host(spec=HostSpec(order=Order(closed), draining=draining), status=HostStatus(drain_hooks=stored)),
        "worker",
        True,
    )
    return runner.status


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
    assert due(HostSpec(order=order, draining=draining), done) is expected


def test_a_host_with_no_such_hooks_reports_nothing_and_starts_nothing(jobs, tmp_path):
    (tmp_path / "before-drain/hook").chmod(0o644)
    assert (look(BeforeDrain(60, print), 1), jobs) == (None, [])


@pytest.mark.parametrize(
    ("ending", "failure"), [("before-drain", ""), (AgentError("it failed"), "it failed")]
)
def test_they_run_once_even_across_a_restart_of_the_agent(jobs, ending, failure):
    runner = BeforeDrain(60, print)
    assert look(runner, 0) == look(runner, 1) == look(runner, 1) == DrainHooks()
    jobs[0].ending = ending
    assert look(runner, 1) == look(runner, 1) == DrainHooks(1, failure)
    assert look(BeforeDrain(60, print), 1, stored=runner.status) == DrainHooks(1, failure)
    assert (len(jobs), runner.hold) == (1, None)


def test_they_are_killed_when_their_slot_closes(jobs):
    runner = BeforeDrain(60, print)
    look(runner, 1)
    assert (look(runner, 1, closed=1), jobs[0].killed, runner.hold) == (DrainHooks(), True, None)


def test_a_child_that_hangs_is_killed_and_is_a_failure(jobs, monkeypatch):
    runner = BeforeDrain(60, print)
    look(runner, 1)
    deadline = runner.hold.deadline
    monkeypatch.setattr(drainhooks, "uptime", lambda: deadline)
    assert "did not finish" in look(runner, 1).failure and jobs[0].killed


def test_they_run_again_when_the_ids_have_started_again(jobs):
    look(BeforeDrain(60, print), 1, stored=DrainHooks(5))
    assert len(jobs) == 1
