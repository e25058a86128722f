"""When a job's task runs, times out and runs again."""

from agent.api.errors import AgentError
from agent.host.decide.jobs import Backoff, Job
from agent.host.state import tasks
from agent.host.state.decision import JobState
from agent.host.state.observation import Child

LATE, BROKEN = AgentError("it is late"), AgentError("it is broken")
JOB = Job("read", timeout=30, timeout_error=LATE, retry=Backoff(2, 10), period=60)
TASK, OTHER = tasks.ReadComponents("/k0s"), tasks.ReadComponents("/other")


def poll(state, now, child=None, job=JOB):
    return job.poll(state, TASK, {job.name: child} if child else {}, now)


def test_a_run_that_reaches_its_timeout_is_killed_and_counts_as_a_failure():
    started = poll(JobState(), 100)
    assert (started.todo.children, started.todo.delay) == ({"read": TASK}, 30)
    assert poll(started.state, 129, Child(TASK)).todo.children == {"read": TASK}

    late = poll(started.state, 130, Child(TASK))
    assert (late.result, late.todo.children, late.todo.delay) == (LATE, {}, 2)


def test_retries_slow_down_and_a_success_starts_the_period_and_the_count_anew():
    state, now, waits = JobState(), 0, []
    for result in (BROKEN, BROKEN, BROKEN, BROKEN, "read", BROKEN):
        state, todo, _ = poll(poll(state, now).state, now, Child(TASK, result))
        waits.append(todo.delay)
        now += todo.delay
        assert not poll(state, now - 0.5).todo.children
    assert waits == [2, 4, 8, 10, 60, 2]


def test_a_job_with_no_retry_and_no_period_runs_once():
    for result in (BROKEN, "read"):
        ended = poll(JobState(), 0, Child(TASK, result), Job("read"))
        later = poll(ended.state, 1e9, job=Job("read"))
        assert (ended.result, later.result, later.todo.children) == (result, None, {})


def test_the_result_of_another_task_is_not_taken():
    polled = poll(JobState(), 0, Child(OTHER, "read"))
    assert (polled.result, polled.todo.children) == (None, {"read": TASK})


def test_a_run_that_was_cancelled_begins_again_with_its_whole_timeout():
    again = poll(poll(JobState(), 0).state, 500)
    assert (again.result, again.state.deadline) == (None, 530)
