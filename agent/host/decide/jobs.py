"""Decides when a task runs in a child process, when it has taken too long, and when it runs again."""

from collections.abc import Callable, Mapping
from math import inf
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from agent.api.errors import AgentError
from agent.host.state.decision import JobState, Todo
from agent.host.state.observation import Child
from agent.host.state.tasks import Task

_MOST_DOUBLINGS = 16


class Backoff(NamedTuple):
    """The seconds before a retry. The wait doubles with each failure in a row, from `first` up to `longest`."""

    first: float
    longest: float

    def after(self, failures: int) -> float:
        return min(self.first * (1 << min(failures - 1, _MOST_DOUBLINGS)), self.longest)


class Polled(NamedTuple):
    state: JobState
    todo: Todo
    # The result or error of the run that has just ended. None in every other pass.
    result: object = None


def _is_error(result: object) -> bool:
    return isinstance(result, AgentError)


class Job(Struct, frozen=True):
    """The rules for running a task in a child process. Times are in seconds."""

    # The name of the child process. Only one child of each name runs at a time.
    name: str
    timeout: float = inf
    # The result of a run that is killed at its timeout.
    timeout_error: AgentError = AgentError("it did not finish in time")
    # The wait after a failure, and the wait after a success. With the defaults, the job does not run again.
    retry: Backoff = Backoff(inf, inf)
    period: float = inf

    def due(self, state: JobState) -> float:
        """When the next run may begin."""
        if state.ended is None:
            return -inf
        return state.ended + (self.retry.after(state.failures) if state.failures else self.period)

    def poll(
        self,
        state: JobState,
        task: Task,
        children: Mapping[str, Child],
        now: float,
        is_failure: Callable[[object], bool] = _is_error,
    ) -> Polled:
        """Start the task if it is due, keep it running, or collect its result.

        The loop kills every child that a decision does not ask for. So to cancel a job, stop polling it.
        """
        if now < (due := self.due(state)):
            return Polled(state, Todo(delay=due - now))
        child = children.get(self.name)
        child = child if child and child.task == task else None
        deadline = state.deadline if child and state.deadline is not None else now + self.timeout
        result = child.result if child else None
        if result is None and now < deadline:
            running = replace(state, task=task, deadline=deadline)
            return Polled(running, Todo(children={self.name: task}, delay=deadline - now))
        result = self.timeout_error if result is None else result
        failures = state.failures + 1 if is_failure(result) else 0
        ended = JobState(task, ended=now, result=result, failures=failures)
        return Polled(ended, Todo(delay=self.due(ended) - now), result)

    def leave_running(self, children: Mapping[str, Child]) -> Todo:
        """Keep the job's child process alive through a pass that cannot use its result.

        The loop kills every child that a pass does not ask for.
        """
        child = children.get(self.name)
        return Todo(children={self.name: child.task} if child else {})
