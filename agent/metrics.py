"""The Prometheus metrics, made at each scrape from what the daemon last saw, and their server.

docs/monitoring.md lists them. No label holds free text: a worker writes its own Host's status.
"""

import logging
import re
import socket
import socketserver
import ssl
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from agent import __version__
from agent.api.errors import AgentError
from agent.api.host import Report, Result, State
from agent.api.upgrade import Phase
from agent.api.waits import Code, Wait
from agent.config import Metrics, Tls
from agent.plan.snapshot import Snapshot
from agent.releases.version import Version

log = logging.getLogger(__name__)

# For each reason, so that no cluster, however large or broken, can give a metric unbounded labels.
MOST_NAMED_HOSTS = 50
# Each takes a thread of the daemon, until it has been silent for `CLIENT_TIMEOUT` seconds.
MOST_CLIENTS = 32
CLIENT_TIMEOUT = 10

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


@dataclass(eq=False)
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
        if report:
            yield from self._host(report)
        if snapshot:
            yield from _upgrades(snapshot)
            yield from _cluster(snapshot)

    def _host(self, report: Report) -> Iterator[Metric]:
        status, wait = report.status, report.status.wait
        states = [state for state in State if state is not State.NO_AGENT]
        age = time.monotonic() - self._entered
        target = (status.step and status.step.version) or status.version
        checks = status.step.checks if status.step else ()
        # Not left to discovery, which knows a controller with no Node only by its address.
        name = report.name or socket.gethostname().lower()
        yield _gauge("host_info", "The name of this host's Host.", ["host"], {(name,): 1})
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
        expiries = {(certificate,): expiry for certificate, expiry in self.expiries.items()}
        yield _gauge(
            "certificate_expiry_timestamp_seconds",
            "When a client certificate expires.",
            ["certificate"],
            expiries,
        )


def _upgrades(snapshot: Snapshot) -> Iterator[Metric]:
    phases: dict[tuple[str, ...], float] = {}
    progress: dict[tuple[str, ...], float] = {}
    stalled: dict[tuple[str, ...], float] = {}
    behind: dict[tuple[str, ...], float] = {}
    overdue: dict[tuple[str, ...], float] = {}
    waits = Counter[tuple[str, ...]]()
    for name, upgrade in snapshot.upgrades.items():
        status = upgrade.status
        phases |= {(name, phase): phase is status.phase for phase in Phase}
        stuck = any((each.type, each.status) == ("Stalled", "True") for each in status.conditions)
        stalled[(name,)] = stuck
        done = re.match(r"[0-9]{1,9}", status.progress)
        progress[name, "done"] = int(done[0]) if done else 0
        groups = {"behind": status.behind, "skipped": status.skipped, "drift": status.drift}
        for group, hosts in groups.items():
            progress[name, group] = len(hosts)
            # While a run moves, those that have not had their turn are not left behind.
            if stuck or group != "behind":
                # A run that has ended goes on listing a host that has since left the cluster.
                present = [host for host in hosts if host in snapshot.hosts]
                behind |= {(name, host, group): 1 for host in present[:MOST_NAMED_HOSTS]}
        for wait in status.waits:
            waits[name, _code(wait)] += 1
            if wait.overdue(snapshot.now):
                overdue[name, wait.host if wait.host in snapshot.hosts else "", _code(wait)] = 1
    by_host = ["upgrade", "host", "reason"]
    yield _gauge("upgrade_phase", "1 for each Upgrade's phase.", ["upgrade", "phase"], phases)
    yield _gauge("upgrade_hosts", "Hosts of each Upgrade, by progress.", ["upgrade", "progress"], progress)
    yield _gauge("upgrade_stalled", "1 if it is halted, or a wait is overdue.", ["upgrade"], stalled)
    yield _gauge("upgrade_waits", "What each Upgrade waits for.", ["upgrade", "reason"], waits)
    yield _gauge("upgrade_wait_overdue", "1 for a wait that is past its deadline.", by_host, overdue)
    yield _gauge("host_left_behind", "1 for a host that no run is moving.", by_host, behind)


def _cluster(snapshot: Snapshot) -> Iterator[Metric]:
    by_state: dict[State, list[str]] = {state: [] for state in State}
    for name, host in sorted(snapshot.hosts.items()):
        by_state[host.status.phase].append(name)
    counts = {(state,): len(names) for state, names in by_state.items()}
    yield _gauge("hosts", "Hosts of the cluster, by state.", ["state"], counts)
    # These may not be scraped themselves: one has no agent, and discovery drops a controller that is down.
    states = (State.NO_AGENT, State.STRANDED)
    named = {(name, state): 1 for state in states for name in by_state[state][:MOST_NAMED_HOSTS]}
    yield _gauge("host_needs_attention", "1 for a host that needs a person.", ["host", "state"], named)
    # Slots that cannot be read must not fail the whole scrape. The coordinator logs why.
    with suppress(AgentError):
        yield _gauge("slots", "Hosts that may be down now.", [], {(): len(snapshot.ledger.slots)})


def serve(settings: Metrics, readings: Readings) -> socketserver.TCPServer:
    """Answer scrapes from a thread of its own."""
    host, _, port = settings.address.rpartition(":")
    registry = CollectorRegistry()
    registry.register(readings)
    try:
        family, *_, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        server = _Server(family, address, registry, settings.tls)
    except (OSError, UnicodeError) as error:
        raise AgentError(
            f"cannot serve metrics on {settings.address}: {getattr(error, 'strerror', error)}",
            "Change metrics.address in the agent's config.",
        ) from error
    threading.Thread(target=server.serve_forever, name="metrics", daemon=True).start()
    return server


class _Server(socketserver.ThreadingTCPServer):
    """prometheus_client's own shakes hands in the accepting thread, so one silent client stops every scrape."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = MOST_CLIENTS

    def __init__(
        self, family: socket.AddressFamily, address: Any, registry: CollectorRegistry, tls: Tls | None
    ) -> None:
        self.address_family = family
        super().__init__(address, MetricsHandler.factory(registry))
        self._tls = tls
        self._clients: set[object] = set()
        self._problem = ""
        if tls:
            self._context(tls)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        self._clients.add(request)
        return len(self._clients) <= MOST_CLIENTS

    def shutdown_request(self, request: Any) -> None:
        self._clients.discard(request)
        super().shutdown_request(request)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            request.settimeout(CLIENT_TIMEOUT)
            if self._tls is None:
                super().finish_request(request, client_address)
            elif context := self._context(self._tls):
                with context.wrap_socket(request, server_side=True) as secured:
                    super().finish_request(secured, client_address)
        except OSError as error:
            log.debug("a scrape from %s failed: %s", client_address[0], error)

    def _context(self, tls: Tls) -> ssl.SSLContext | None:
        """Made for each connection, so that renewed files need no restart. None while they cannot be used."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        files = f"{tls.certificate} with the key {tls.key}"
        try:
            # With no password given, OpenSSL would ask the terminal for an encrypted key's.
            context.load_cert_chain(tls.certificate, tls.key, password="")
            if tls.client_ca:
                files = tls.client_ca
                context.load_verify_locations(tls.client_ca)
                context.verify_mode = ssl.CERT_REQUIRED
        except OSError as error:
            problem = f"cannot use {files}: {error.strerror}"
            if problem != self._problem:
                log.error("%s. No metrics are served until metrics.tls names unencrypted PEM files.", problem)
            self._problem = problem
            return None
        self._problem = ""
        return context
