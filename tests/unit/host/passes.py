"""Passes of the real decision, with a clock and children that the test controls."""

from datetime import UTC, datetime
from types import SimpleNamespace

from msgspec.structs import replace

from agent.host.decide import decide
from agent.host.state.decision import Memory
from agent.host.state.observation import Child, ClusterFacts, K0s, Observation
from agent.runtime.config import Config
from tests.unit.host.kit import BEFORE, BOOT, INSTALL, OLD

RUNS = K0s(install=INSTALL, process=OLD, version=BEFORE.components.k0s)


class Passes:
    def __init__(self):
        self.now, self.memory, self.status = 100.0, Memory(), None
        # Every child that was started. A test sets its `result` or `progress`.
        self.jobs, self._running = [], {}

    def once(self, host, k0s=RUNS, current=True, looked=True, **seen):
        """With `looked`, every look at k0s that was asked for has ended."""
        k0s = (
            replace(k0s, look=self.memory.look.number, at=self.now, next_at=self.now + 3600)
            if looked
            else k0s
        )
        children = {name: Child(job.task, job.result, job.progress) for name, job in self._running.items()}
        observed = Observation(
            datetime.now(UTC), self.now, BOOT, Config(), k0s=k0s, children=children, **seen
        )
        decision = decide(replace(observed, cluster=ClusterFacts(host, current)), self.memory)
        self.memory, self.status = decision.memory, decision.status or self.status
        for name, job in list(self._running.items()):
            if decision.children.get(name) != job.task:
                self._running.pop(name).killed = job.result is None
        for name in decision.children.keys() - self._running.keys():
            self._running[name] = SimpleNamespace(
                task=decision.children[name], result=None, progress=(0, 0), killed=False
            )
            self.jobs.append(self._running[name])
        return decision

    def settle(self, *arguments, **seen):
        """Until a pass asks for a pause, which is returned."""
        for _ in range(10):
            if delay := self.once(*arguments, **seen).delay:
                return delay
        raise AssertionError("it spins")
