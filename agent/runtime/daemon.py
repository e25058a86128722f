"""Runs the host loop and the coordinator, and reports to the init system.

Either of the two keeps going when the other fails.
"""

import contextlib
import fcntl
import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from msgspec.structs import replace

from agent import __version__
from agent.api.errors import AgentError
from agent.api.host import HostStatus, Report, State
from agent.api.notifications import Notification
from agent.api.proven import Proven
from agent.host import children
from agent.host.files.journal import load_journal
from agent.host.local import ReportServer
from agent.host.loop import HostLoop
from agent.host.state import tasks
from agent.kube.client import Client
from agent.kube.kubeconfig import load_kubeconfig, load_service_account
from agent.runtime import paths
from agent.runtime.config import Config, Metrics
from agent.runtime.loop import Loop, in_background
from agent.runtime.metrics.readings import Readings
from agent.runtime.metrics.server import serve
from agent.runtime.supervision import Supervisor

if TYPE_CHECKING:
    from agent.coordinator.loop import Coordinator

log = logging.getLogger(__name__)

T = TypeVar("T")

ROUND = 1
# A loop that has not finished a pass for this many seconds is hung. OpenRC has no watchdog, so the daemon
# exits by itself when the host loop hangs.
HUNG_AFTER = 100
# No new coordinator is started once this many are hung. A hung thread cannot be killed and may spin, so more
# of them would slow down the host loop.
MOST_HUNG = 3
# How many seconds a replacement coordinator waits to start, and the host loop may fail before that is
# reported. This is longer than the Lease's duration, and than any sleep of the host loop.
GRACE = 30
LIST_TIMEOUT = 60
FAILING = "k0s-agent's host loop keeps failing, so the health of k0s is unknown; see the agent's log"


def run(config: Config, config_fault: AgentError | None = None) -> int:
    """Run the daemon until it is stopped, and return its exit status.

    `config_fault` is the error in the config file, if `config` only stands in for that file.
    """
    supervisor = Supervisor()
    with _only_instance():
        daemon = _Daemon(config, supervisor, config_fault)
        _serve_metrics(config, daemon.readings)
        daemon.host.start()
        return _supervise(supervisor, daemon.tend, daemon.loops)


def run_without_config(fault: AgentError) -> int:
    """Run the daemon despite an invalid config file, but only to finish a restart or rollback of k0s.

    A typo in the config must not keep a host from rolling back. If the journal shows no such work under way, raise
    `fault`.
    """
    under_way = False
    with contextlib.suppress(AgentError):
        under_way = load_journal(paths.JOURNAL_FILE).attempt is not None
    if not under_way:
        raise fault
    log.error(
        "the agent will finish the restart that is under way, but do nothing else until its config is fixed: "
        "%s",
        fault,
    )
    # Serve no metrics, since the invalid config may have been meant to keep them off the network.
    return run(Config(metrics=Metrics(address="")), fault)


def run_coordinator(kubeconfig: Path | None, config: Config) -> int:
    """Run only the coordinator, for a hosted control plane.

    With no kubeconfig, use the pod's service account.
    """
    supervisor = Supervisor()
    # Load the credentials once here, so that a wrong path ends the process and is not retried for ever.
    if kubeconfig:
        load_kubeconfig(kubeconfig)
    else:
        load_service_account()
    coordinator = _new_coordinator(Client(kubeconfig or load_service_account), config, hosted=True)
    _serve_metrics(config, Readings(lambda: coordinator.snapshot, coordinator.proven.current))
    coordinator.start()
    # There is no host loop to keep alive here, so a hung coordinator is best replaced by a new process.
    return _supervise(supervisor, lambda now: now - coordinator.worked <= HUNG_AFTER, lambda: [coordinator])


def _new_coordinator(
    client: Client, config: Config, hosted: bool = False, config_fault: AgentError | None = None
) -> "Coordinator":
    """Build the coordinator, with functions that fetch release lists and send notifications in child processes.

    `hosted` means that the control plane runs elsewhere, with no agent. With a `config_fault`, those functions only
    raise it.
    """
    # Imported here, so that the coordinator's code takes no memory on a worker.
    from agent.api.upgrade import Release
    from agent.coordinator.loop import Coordinator
    from agent.coordinator.observer import Fetchers

    def fetch(task: tasks.Task, result: type[T]) -> T:
        if config_fault:
            # The invalid config may have restricted where this host reads from.
            raise config_fault
        return children.result_of(task, result, LIST_TIMEOUT)

    def deliver(url: str, notification: Notification, timeout: float) -> None:
        if config_fault:
            # The invalid config may have named the proxy or the CAs to use.
            raise config_fault
        children.result_of(tasks.Notify(url, notification, config), bool, timeout, "sending")

    fetchers = Fetchers(
        releases=lambda url: fetch(tasks.ReadReleases(url, config), tuple[Release, ...]),
        proven=lambda url: fetch(tasks.ReadProven(url, config), Proven),
    )
    return Coordinator(client, hosted, fetchers, deliver)


class _Daemon:
    def __init__(
        self, config: Config, supervisor: Supervisor, config_fault: AgentError | None = None
    ) -> None:
        self.host = HostLoop(config, self._publish_report, config_fault)
        self.readings = Readings(
            lambda: self._coordinator.snapshot if self._coordinator else None, self._proven
        )
        self._config, self._config_fault, self._supervisor = config, config_fault, supervisor
        self._report_server = ReportServer(self.host.local_rollback.ask)
        self._coordinator: Coordinator | None = None
        self._coordinating_on: object = None
        self._client: Client | None = None
        self._next_coordinator_at = 0.0
        # The API server to use while the local k0s restarts, or None for the kubeconfig's own.
        self._other_server: str | None = None
        self._last_logged = ("", "")

    def loops(self) -> list[Loop]:
        return [self.host, *filter(None, [self._coordinator])]

    def tend(self, now: float) -> bool:
        """Start or replace the coordinator, and report a failing host loop. This runs in the main thread.

        Return False if the host loop is stuck. The process must then exit, since a second host thread could
        act on k0s at the same time as the stuck one.
        """
        try:
            self._match_role(now)
        except Exception:
            log.exception("cannot start the coordinator; trying again in %ds", HUNG_AFTER)
            self._next_coordinator_at = now + HUNG_AFTER
        # The host loop keeps raising, so stop reporting k0s as healthy. The report keeps its timestamp, which
        # is when the host was last observed.
        if (last := self.readings.report) and self.host.beat - self.host.worked > GRACE:
            status = replace(last.status, healthy=False, problem=FAILING, message=FAILING)
            self.readings.report = replace(last, status=status)
            self._report_server.post(self.readings.report)
            self._supervisor.status(FAILING)
        return now - self.host.beat <= HUNG_AFTER

    def _proven(self) -> Proven | None:
        """Return the document served at /proven, of the releases that this cluster has completed, if it can be made."""
        coordinator = self._coordinator
        return coordinator.proven.current() if coordinator else None

    def _publish_report(self, report: Report) -> None:
        """Publish the host loop's report. This runs in the host loop's thread, after each pass."""
        self._spare_own_server(report.status)
        report = replace(report, coordinator=self.readings.snapshot() is not None)
        self._report_server.post(report)
        self.readings.take(report, self.host.journal.rollbacks, self.host.monitor.expiries)
        line = f"{report.status.phase}: {report.status.message}"
        self._supervisor.status(line)
        if line != self._last_logged[0]:
            log.info("%s", line)
        if bool(report.api_problem) != bool(self._last_logged[1]):
            log.info("%s", report.api_problem or "the cluster can be reached")
        self._last_logged = (line, report.api_problem)

    def _match_role(self, now: float) -> None:
        """Run a coordinator if this host is a controller, and replace one that has stopped working.

        Every controller's agent competes for the Lease. The role is checked repeatedly, since k0s may be
        installed after the agent.
        """
        link, old = self.host.link, self._coordinator
        if old and now - old.worked > HUNG_AFTER:
            log.error(
                "the coordinator keeps failing or has hung; starting a new one, unless %d have hung already",
                MOST_HUNG,
            )
            # Wait before starting the new one, so that a controller on which the coordinator may work can
            # take the Lease.
            self._next_coordinator_at, self._coordinating_on = now + GRACE, None
        if old and (link is None or link is not self._coordinating_on):
            self._coordinator = self._client = None
            in_background(old.depose)
        hung = sum(each.name == "coordinator" for each in threading.enumerate())
        room = not self._coordinator and hung < MOST_HUNG
        if room and now >= self._next_coordinator_at and link and link.install.role.controls:
            self._coordinating_on, self._client = link, Client(link.install.kubeconfig, link.servers)
            self._client.prefer(self._other_server)
            self._coordinator = _new_coordinator(self._client, self._config, config_fault=self._config_fault)
            self._coordinator.start()

    def _spare_own_server(self, status: HostStatus) -> None:
        """Move this agent's watches to another controller's API server while the local k0s restarts.

        An API server that is told to stop waits for its open watches, until k0s forces it to exit after 5 s.
        """
        link, machine = self.host.link, status.machine
        restarting = status.phase in (State.SWITCHING, State.VERIFYING, State.ROLLING_BACK)
        others = [url for url in link.endpoints if url != machine.endpoint] if link and machine else []
        if (other_server := others[0] if restarting and others else None) != self._other_server:
            self._other_server = other_server
            if link and link.install.role.controls:
                link.client.prefer(other_server)
            if client := self._client:
                # A hung coordinator may hold its client's lock.
                in_background(lambda: client.prefer(self._other_server))


def _supervise(supervisor: Supervisor, tend: Callable[[float], bool], loops: Callable[[], list[Loop]]) -> int:
    """Run the main thread: call `tend` every second and feed systemd's watchdog, until a signal stops the daemon.

    If `tend` returns False, a loop is stuck, and the exit status 1 makes the init system start the daemon again.
    """
    stopping = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopping.set())
    log.info("k0s-agent %s has started", __version__)
    supervisor.ready()
    while not stopping.wait(ROUND):
        if not tend(time.monotonic()):
            log.error(
                "the %s loop is stuck, so the daemon exits and lets the init system restart it",
                loops()[0].name,
            )
            return 1
        supervisor.alive()
    supervisor.stopping()
    for loop in loops():
        loop.stop(patience=2)
    return 0


def _serve_metrics(config: Config, readings: Readings) -> None:
    try:
        if config.metrics.address:
            serve(config.metrics, readings)
    except AgentError as error:
        # A port that is in use must not keep a host from rolling back.
        log.error("%s", error)


@contextlib.contextmanager
def _only_instance() -> Iterator[None]:
    """Lock the state directory, so that no second daemon can act on this host."""
    try:
        paths.STATE_DIR.mkdir(0o700, parents=True, exist_ok=True)
        folder = os.open(paths.STATE_DIR, os.O_RDONLY | os.O_DIRECTORY)
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        raise AgentError(
            "another k0s-agent is running on this host", "Run `agentctl status` to see what it is doing."
        ) from error
    except OSError as error:
        remedy = "Run the daemon as root."
        raise AgentError(f"cannot use {paths.STATE_DIR}: {error.strerror}", remedy) from error
    try:
        yield
    finally:
        os.close(folder)
