"""The Prometheus metrics. They are made at each scrape, from what the daemon last saw."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from agent import __version__
from agent.api.errors import AgentError
from agent.api.host import Report, Result, State
from agent.api.upgrade import Phase
from agent.api.waits import Code, Wait
from agent.plan.snapshot import Snapshot
from agent.releases.version import Version

# So that no cluster, however large or broken, can give a metric unbounded labels.
MOST_NAMED_HOSTS = 50

# From the values of the labels, as a tuple, to the value of the sample.
Samples = Mapping[Any, float]


def _gauge(name: str, text: str, labels: list[str], samples: Samples) -> Metric:
    family = GaugeMetricFamily(f"k0s_agent_{name}", text, labels=labels)
    for values, value in samples.items():
        family.add_metric(values, value)
    return family


def _counter(name: str, text: str, labels: list[str], samples: Samples) -> Metric:
    family = CounterMetricFamily(f"k0s_agent_{name}", text, labels=labels)
    for values, value in samples.items():
        family.add_metric(values, value)
    return family


def _version(text: str) -> Samples:
    return {(str(version),): 1} if (version := Version.of(text)) else {}


def _code(wait: Wait) -> str:
    return wait.code if wait.code in list(Code) else "Other"


@dataclass
class Readings(Collector):
    # Gives None unless this process is the coordinator.
    snapshot: Callable[[], Snapshot | None]
    report: Report | None = None
    rollbacks: int = 0
    expiries: dict[str, float] = field(default_factory=dict)
    _spent: dict[State, float] = field(default_factory=lambda: dict.fromkeys(State, 0.0))
    _entered: float = field(default_factory=time.monotonic)

    def take(self, report: Report, rollbacks: int, expiries: dict[str, float]) -> None:
        if self.report is None or self.report.status.phase is not report.status.phase:
            now = time.monotonic()
            if self.report:
                self._spent[self.report.status.phase] += now - self._entered
            self._entered = now
        self.report, self.rollbacks, self.expiries = report, rollbacks, expiries

    def collect(self) -> Iterable[Metric]:
        report, snapshot = self.report, self.snapshot()
        yield _gauge("build_info", "The agent's own version.", ["version"], {(__version__,): 1})
        yield _gauge("coordinator", "1 if this process is the coordinator.", [], {(): snapshot is not None})
        yield from self._host(report) if report else ()
        yield from _cluster(snapshot) if snapshot else ()

    def _host(self, report: Report) -> Iterator[Metric]:
        status, wait = report.status, report.status.wait
        states = [state for state in State if state is not State.NO_AGENT]
        age = time.monotonic() - self._entered
        target = (status.step and status.step.version) or status.version
        checks = status.step.checks if status.step else ()
        yield _gauge(
            "running_version_info", "The k0s version seen running.", ["version"], _version(status.version)
        )
        yield _gauge("target_version_info", "The k0s version to run.", ["version"], _version(target))
        yield _gauge("k0s_healthy", "1 if k0s runs and is healthy.", [], {(): status.healthy})
        yield _gauge("api_reachable", "1 if the agent can watch its Host.", [], {(): not report.api_problem})
        yield _gauge(
            "state", "1 for the host's state.", ["state"], {(each,): each is status.phase for each in states}
        )
        yield _gauge("state_age_seconds", "Time in the present state.", [], {(): age})
        spent = {(each,): self._spent[each] + age * (each is status.phase) for each in states}
        yield _counter("state_seconds", "Time spent in each state.", ["state"], spent)
        results = {(check.name, each): check.result is each for check in checks for each in Result}
        yield _gauge("preflight", "1 for each check's last result.", ["check", "result"], results)
        yield _gauge(
            "wait", "1 for what the host waits for.", ["reason"], {(_code(wait),): 1} if wait else {}
        )
        overdue = wait is not None and wait.overdue(datetime.now(UTC))
        yield _gauge("wait_overdue", "1 if that wait is past its deadline.", [], {(): overdue})
        yield _counter("rollbacks", "Rollbacks on this host.", [], {(): self.rollbacks})
        expiries = {(name,): expiry for name, expiry in self.expiries.items()}
        yield _gauge(
            "certificate_expiry_timestamp_seconds",
            "When a client certificate expires.",
            ["certificate"],
            expiries,
        )


def _cluster(snapshot: Snapshot) -> Iterator[Metric]:
    phases: dict[tuple[str, ...], float] = {}
    progress: dict[tuple[str, ...], float] = {}
    stalled: dict[tuple[str, ...], float] = {}
    behind: dict[tuple[str, ...], float] = {}
    waits = Counter[tuple[str, ...]]()
    for name, upgrade in snapshot.upgrades.items():
        status = upgrade.status
        phases |= {(name, phase): phase is status.phase for phase in Phase}
        stuck = any((each.type, each.status) == ("Stalled", "True") for each in status.conditions)
        stalled[(name,)] = stuck
        groups = {"behind": status.behind, "skipped": status.skipped, "drift": status.drift}
        progress[name, "done"] = int(status.progress.partition("/")[0] or 0)
        progress |= {(name, group): len(hosts) for group, hosts in groups.items()}
        waits.update((name, _code(wait)) for wait in status.waits)
        # While a run moves, those that have not had their turn are not left behind.
        left = [
            (host, group) for group, hosts in groups.items() for host in hosts if stuck or group != "behind"
        ]
        behind |= {(name, host, group): 1 for host, group in left[:MOST_NAMED_HOSTS]}
    states = Counter(host.status.phase for host in snapshot.hosts.values())
    yield _gauge("upgrade_phase", "1 for each Upgrade's phase.", ["upgrade", "phase"], phases)
    yield _gauge("upgrade_hosts", "Hosts of each Upgrade, by progress.", ["upgrade", "progress"], progress)
    yield _gauge("upgrade_stalled", "1 if it is halted, or a wait is overdue.", ["upgrade"], stalled)
    yield _gauge("upgrade_waits", "What each Upgrade waits for.", ["upgrade", "reason"], waits)
    yield _gauge(
        "host_left_behind", "1 for a host that no run is moving.", ["upgrade", "host", "reason"], behind
    )
    yield _gauge(
        "hosts", "Hosts of the cluster, by state.", ["state"], {(each,): states[each] for each in State}
    )
    yield _gauge("slots", "Hosts that may be down now.", [], {(): len(snapshot.ledger.slots)})


def serve(address: str, readings: Readings) -> None:
    host, _, port = address.rpartition(":")
    registry = CollectorRegistry()
    registry.register(readings)
    try:
        start_http_server(int(port), host.strip("[]") or "0.0.0.0", registry)
    except OSError as error:
        raise AgentError(
            f"cannot serve metrics on {address}: {error.strerror}",
            "Change metrics.address in the agent's config.",
        ) from error
