"""Holds what the daemon last observed, and turns that into the metrics of this host at each scrape."""

import socket
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from agent import __version__
from agent.api.host import Report, Result, State, Upkeep
from agent.api.proven import Proven
from agent.runtime.metrics.families import counter, gauge, version_sample, wait_code

if TYPE_CHECKING:
    from agent.rollout.cluster.snapshot import Cluster


@dataclass(eq=False)
class Readings(Collector):
    # Returns the coordinator's last snapshot, or None if this process is not the coordinator.
    snapshot: Callable[[], "Cluster | None"]
    # Returns the document for /proven, or None if this process cannot make it now.
    proven: Callable[[], Proven | None] = lambda: None
    report: Report | None = None
    rollbacks: int = 0
    expiries: dict[str, float] = field(default_factory=dict)
    _spent: dict[State, float] = field(default_factory=lambda: dict.fromkeys(State, 0.0))
    _entered: float = field(default_factory=time.monotonic)
    _last_version: str | None = None

    def take(self, report: Report, rollbacks: int, expiries: dict[str, float]) -> None:
        """Store the host loop's latest results for the next scrape, and count the time spent in the previous state."""
        if self.report is None or self.report.status.phase is not report.status.phase:
            now = time.monotonic()
            if self.report:
                self._spent[self.report.status.phase] += now - self._entered
            self._entered = now
        self._last_version = report.status.version or self._last_version
        self.report, self.rollbacks, self.expiries = report, rollbacks, expiries

    def collect(self) -> Iterable[Metric]:
        report, snapshot = self.report, self.snapshot()
        yield gauge("build_info", "The agent's own version.", {__version__: 1}, "version")
        yield gauge("coordinator", "1 if this process is the coordinator.", snapshot is not None)
        if report:
            yield from self._host(report)
            yield from self._states(report.status.phase)
            yield from self._upkeep(report.status.upkeep or Upkeep())
        if snapshot:
            # Imported here, so that the coordinator's code takes no memory on a worker.
            from agent.runtime.metrics.cluster import cluster_metrics

            yield from cluster_metrics(snapshot)

    def _host(self, report: Report) -> Iterator[Metric]:
        status, wait = report.status, report.status.wait
        target = (status.step and status.step.version) or status.version
        checks = status.step.checks if status.step else ()
        # The name is exported because service discovery knows a controller with no Node only by its address.
        name = report.name or socket.gethostname().lower()
        running, last = version_sample(status.version), version_sample(self._last_version)
        results = {(check.name, each): check.result is each for check in checks for each in Result}
        overdue = wait is not None and wait.overdue(datetime.now(UTC))
        yield gauge("host_info", "The name of this host's Host.", {name: 1}, "host")
        yield gauge(
            "running_version_info",
            "The k0s version seen running. Absent while none runs.",
            running,
            "version",
        )
        yield gauge(
            "last_version_info", "The k0s version last seen running since the agent started.", last, "version"
        )
        yield gauge(
            "target_version_info",
            "The k0s version that a run asks of the host, or else the one that runs.",
            version_sample(target),
            "version",
        )
        yield gauge("k0s_healthy", "1 if k0s runs and is healthy.", status.healthy)
        yield gauge(
            "api_reachable", "1 if the agent can watch its Host and write its status.", not report.api_problem
        )
        yield gauge(
            "preflight",
            "1 for each preflight check's last result: Pass, Warn, Deferred or Fail.",
            results,
            "check",
            "result",
        )
        yield gauge(
            "wait",
            "1 for the code of what the host waits for.",
            {wait_code(wait): 1} if wait else {},
            "reason",
        )
        yield gauge("wait_overdue", "1 if the host's wait is past its deadline.", overdue)
        yield counter("rollbacks", "Rollbacks on this host. The count survives restarts.", self.rollbacks)
        on_request = any(turn.local for turn in status.turns[-1:])
        yield gauge(
            "rolled_back_on_request", "1 if the host's last turn was `agentctl rollback --local`.", on_request
        )

    def _states(self, phase: State) -> Iterator[Metric]:
        states = [state for state in State if state not in (State.NO_AGENT, State.UNKNOWN)]
        age = time.monotonic() - self._entered
        present = {each: each is phase for each in states}
        spent = {each: self._spent[each] + age * present[each] for each in states}
        yield gauge("state", "1 for the host's state, and 0 for the others.", present, "state")
        yield gauge("state_age_seconds", "Time in the present state, at most since the agent started.", age)
        yield counter("state_seconds", "Time spent in each state since the agent started.", spent, "state")

    def _upkeep(self, upkeep: Upkeep) -> Iterator[Metric]:
        """Yield the metrics that show whether the host is due for a reboot, or its certificates for renewal."""
        yield gauge(
            "reboot_needed", "1 if the host's operating system asks for a reboot.", bool(upkeep.reboot_needed)
        )
        yield gauge(
            "certificate_expiry_timestamp_seconds",
            "When the `kubelet` or `admin` client certificate expires, or the first one that a `controller` "
            "issues at its start. Read hourly, and when k0s starts.",
            self.expiries
            | ({"controller": expiry.timestamp()} if (expiry := upkeep.certificates_expire) else {}),
            "certificate",
        )
