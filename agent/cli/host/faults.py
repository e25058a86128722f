"""Finds the problems that a Host's status shows apart from the host's state and k0s's health."""

from collections.abc import Iterator
from datetime import datetime

from agent.api.host import HostStatus, Outcome, Result, State
from agent.api.waits import Code

TROUBLED_STATES = (State.BLOCKED, State.ROLLING_BACK, State.ROLLED_BACK, State.STRANDED)

# The waits that are part of normal work, and are a problem only when overdue. Any code that is neither here
# nor in _NEVER_LATE counts as a problem, including unknown codes from a newer agent.
_WORK = (
    *(Code.DOWNLOADING, Code.IMPORTING, Code.HOOK, Code.CHECKING, Code.CHECK_DEFERRED),
    *(Code.SNAPSHOT, Code.STOPPING, Code.STARTING, Code.VERIFYING),
)
# These waits are never overdue: a host's turn may be weeks away, and probation succeeds at its deadline.
_NEVER_LATE = (Code.TURN, Code.PROBATION)


def faults(seen: HostStatus, current: datetime) -> Iterator[str]:
    wait, step = seen.wait, seen.step
    if wait and wait.code not in _NEVER_LATE:
        if wait.code not in _WORK:
            yield f"{wait.reason} [{wait.code}]"
        elif wait.deadline and wait.deadline.timestamp() <= current.timestamp():
            yield f"its wait is overdue [{wait.code}]"
    if step and step.fault:
        yield f"its step has failed: {step.fault}"
    if step and any(check.result is Result.FAIL for check in step.checks):
        yield "a preflight check fails"
    if step and _drain_hook_failed(seen):
        yield "a before-drain hook has failed"
    if step and _order_failed(seen) and seen.order and seen.order.step == step.hash:
        yield "its last order failed"
    if not all(each.ready for each in seen.directories):
        yield "its directories are not in place"
    if seen.images and seen.images.problem:
        yield f"an image is missing: {seen.images.problem}"


def past_failure(seen: HostStatus) -> str:
    """Describe a failure that no longer blocks a run, but stays in the status until the host's next turn.

    Return "" if there is none.
    """
    if _order_failed(seen):
        return "its last order failed"
    return "its last before-drain hooks failed" if _drain_hook_failed(seen) else ""


def _order_failed(seen: HostStatus) -> bool:
    return seen.order is not None and seen.order.outcome is Outcome.FAILED


def _drain_hook_failed(seen: HostStatus) -> bool:
    return seen.drain_hooks is not None and bool(seen.drain_hooks.failure)
