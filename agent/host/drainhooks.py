"""The `before-drain` hooks. They come before any order, so the Host's status is their only record."""

from collections.abc import Callable

from agent.api.errors import AgentError
from agent.api.host import DrainHooks, Host, HostSpec
from agent.api.waits import Code
from agent.host.act import hooks
from agent.host.act.jobs import Job
from agent.host.decide.hooklegs import GRACE
from agent.host.observe.clock import uptime
from agent.host.state import tasks
from agent.host.state.switch import Hold

POINT = "before-drain"


def due(spec: HostSpec, done: int) -> bool:
    """Whether they are asked for, for a slot that has not closed."""
    order = spec.order
    return spec.draining > done and (
        spec.draining > order.id or (spec.draining == order.id and not order.closed)
    )


class BeforeDrain:
    def __init__(self, timeout: float, wake: Callable[[], None]) -> None:
        # None on a host that has no such hooks.
        self.status: DrainHooks | None = None
        self.hold: Hold | None = None
        self._timeout = timeout
        self._wake = wake
        self._job: Job[str] | None = None
        self._slot = 0

    def advance(self, host: Host, role: str, may_start: bool) -> None:
        spec = host.spec
        if not (count := hooks.count_hooks(POINT)) and not self._job:
            self.status = None
            return
        done = self.status or host.status.drain_hooks or DrainHooks()
        # The ids start again in a Host that was made anew, or restored.
        self.status = done if done.id <= spec.draining else DrainHooks()
        if self._slot != spec.draining or not due(spec, self.status.id):
            self.close()
        if self._job and self.hold:
            result = self._job.result()
            if result is None and uptime() >= self.hold.deadline:
                result = AgentError(f"the {POINT} hooks did not finish in time")
            if result is not None:
                self.status = DrainHooks(self._slot, str(result) if isinstance(result, AgentError) else "")
                self.close()
        elif may_start and due(spec, self.status.id):
            task = tasks.Hooks(POINT, hooks.environment(host.name, role, spec.step), self._timeout)
            self._job, self._slot = Job(task, str, self._wake), spec.draining
            remedy = "Their output goes to the agent's log. At the deadline they are killed."
            deadline = uptime() + count * self._timeout + GRACE
            self.hold = Hold(Code.HOOK, f"running the {POINT} hooks", remedy, deadline)

    def close(self) -> None:
        if self._job:
            self._job.kill()
        self._job = self.hold = None
