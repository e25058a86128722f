"""Starts the two halves, and answers for them to the init system."""

import contextlib
import fcntl
import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from agent import __version__, paths
from agent.api.errors import AgentError
from agent.api.host import HostStatus, Report, State
from agent.config import Config
from agent.host.local.server import Noticeboard
from agent.host.loop import HostLoop
from agent.kube.client import Client
from agent.kube.kubeconfig import load_kubeconfig
from agent.kube.serviceaccount import load_service_account
from agent.loop import Loop
from agent.metrics.readings import Readings
from agent.metrics.server import serve
from agent.supervision import Supervisor

if TYPE_CHECKING:
    from agent.coordinator.loop import Coordinator

log = logging.getLogger(__name__)

ROUND = 5
# A loop that has not come round for this long is hung. OpenRC has no watchdog, so the daemon exits by itself.
HUNG_AFTER = 100


def run(config: Config) -> int:
    supervisor = Supervisor()
    with _only_instance():
        daemon = _Daemon(config, supervisor)
        _serve_metrics(config, daemon.readings)
        daemon.host.start()
        return _supervise(supervisor, daemon.loops)


def run_coordinator(kubeconfig: Path | None, config: Config) -> int:
    """With no kubeconfig, it is its pod's service account."""
    supervisor = Supervisor()
    # Read once here, so that a wrong path is an error and not a retry.
    if kubeconfig:
        load_kubeconfig(kubeconfig)
    else:
        load_service_account()
    coordinator = _new_coordinator(Client(kubeconfig or load_service_account), hosted=True)
    _serve_metrics(config, Readings(lambda: coordinator.snapshot))
    coordinator.start()
    return _supervise(supervisor, lambda: [coordinator])


def _new_coordinator(client: Client, hosted: bool = False) -> "Coordinator":
    # Imported late, to keep it out of a worker's memory.
    from agent.coordinator.loop import Coordinator

    return Coordinator(client, hosted)


class _Daemon:
    def __init__(self, config: Config, supervisor: Supervisor) -> None:
        self.host = HostLoop(config, self._heard)
        self.readings = Readings(lambda: self._coordinator.snapshot if self._coordinator else None)
        self._supervisor = supervisor
        self._noticeboard = Noticeboard(self.host.local_rollback.ask)
        self._coordinator: Coordinator | None = None
        self._coordinating_on: object = None
        # On a controller, those of both halves.
        self._clients: list[Client] = []
        self._away_at = ""
        self._said = ("", "")

    def loops(self) -> list[Loop]:
        return [self.host, *filter(None, [self._coordinator])]

    def _heard(self, report: Report) -> None:
        """Runs in the host's thread, after each of its passes."""
        self._match_role()
        self._spare_own_server(report.status)
        report = replace(report, coordinator=self.readings.snapshot() is not None)
        self._noticeboard.post(report)
        self.readings.take(report, self.host.journal.rollbacks, self.host.monitor.expiries)
        line = f"{report.status.phase}: {report.status.message}"
        self._supervisor.status(line)
        if line != self._said[0]:
            log.info("%s", line)
        if bool(report.api_problem) != bool(self._said[1]):
            log.info("%s", report.api_problem or "the cluster can be reached")
        self._said = (line, report.api_problem)

    def _match_role(self) -> None:
        """Every controller's agent stands for coordinator. k0s may be installed after the agent."""
        link = self.host.link
        if link is self._coordinating_on:
            return
        if self._coordinator:
            self._coordinator.stop()
        self._coordinating_on, self._coordinator, self._clients, self._away_at = link, None, [], ""
        if link and link.install.role.controls:
            client = Client(link.install.kubeconfig, link.servers)
            self._coordinator, self._clients = _new_coordinator(client), [link.client, client]
            self._coordinator.start()

    def _spare_own_server(self, status: HostStatus) -> None:
        """An API server that is told to stop waits for its open watches, until k0s forces it after 5 s."""
        link, machine = self.host.link, status.machine
        restarting = status.phase in (State.SWITCHING, State.VERIFYING, State.ROLLING_BACK)
        others = [url for url in link.endpoints if url != machine.endpoint] if link and machine else []
        if (away_at := others[0] if restarting and others else "") != self._away_at:
            self._away_at = away_at
            for client in self._clients:
                client.prefer(away_at)


def _supervise(supervisor: Supervisor, loops: Callable[[], list[Loop]]) -> int:
    stopping = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopping.set())
    log.info("k0s-agent %s has started", __version__)
    supervisor.ready()
    while not stopping.wait(ROUND):
        if hung := [loop.name for loop in loops() if time.monotonic() - loop.beat > HUNG_AFTER]:
            log.error("the %s loop is hung, so the daemon exits, to be started again", hung[0])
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
        # A taken port must not keep a host from rolling back.
        log.error("%s", error)


@contextlib.contextmanager
def _only_instance() -> Iterator[None]:
    try:
        paths.STATE_DIR.mkdir(0o700, parents=True, exist_ok=True)
        folder = os.open(paths.STATE_DIR, os.O_RDONLY | os.O_DIRECTORY)
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        raise AgentError("another k0s-agent is running on this host", "`agentctl status` asks it.") from error
    except OSError as error:
        raise AgentError(
            f"cannot use {paths.STATE_DIR}: {error.strerror}", "Run the daemon as root."
        ) from error
    try:
        yield
    finally:
        os.close(folder)
