"""Takes the package to one host after another: who goes first, who is passed over, and when to stop."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import StrEnum

from agent.api.errors import AgentError
from agent.api.units import spoken
from agent.cli.install import remote
from agent.cli.install.packages import Package
from agent.cli.install.ssh import NoAnswer, SshTarget

_POLL = 3
_RETRY = 5
_START_TIMEOUT = 90
# How long the first new agent must keep running before another host gets the package.
_FIRST_WATCH = 10


class InstallResult(StrEnum):
    PENDING = "Pending"
    WAITING = "Waiting"
    INSTALLED = "Installed"
    UPDATED = "Updated"
    CURRENT = "Current"
    SKIPPED = "Skipped"
    FAILED = "Failed"


@dataclass
class Visit:
    """One host that is to get the package, and how far it has come."""

    target: SshTarget
    package: Package
    # As the host was before anything changed.
    before: remote.HostFindings
    result: InstallResult = InstallResult.PENDING
    message: str | None = None
    sent: bool = False


class Installation:
    def __init__(self, parallel: int, timeout: float, ignore_turns: bool, tell: Callable[[Visit, str], None]):
        self._parallel, self._timeout, self._ignore_turns, self._tell = parallel, timeout, ignore_turns, tell
        self._first_succeeded = False
        self._stop = threading.Event()

    def run(self, visits: list[Visit], interrupted: Callable[[], None]) -> None:
        """Return when every host has the agent, one has failed, or those that are left have waited too long.

        An installation that has begun is always finished, even after Ctrl-C.
        """
        with ThreadPoolExecutor(self._parallel) as pool:
            try:
                self._rounds(pool, sorted(visits, key=_order))
            except BaseException:
                self._stop.set()
                interrupted()
                raise

    def _rounds(self, pool: ThreadPoolExecutor, left: list[Visit]) -> None:
        """Visit the hosts, and then again those that were passed over, until none has finished for the timeout."""
        deadline = time.monotonic() + self._timeout
        while True:
            self._round(pool, left)
            waiting = [visit for visit in left if visit.result is InstallResult.WAITING]
            if len(waiting) < len(left):
                deadline = time.monotonic() + self._timeout
            if self._stop.is_set() or not waiting or time.monotonic() >= deadline:
                return
            left = waiting
            time.sleep(_RETRY)

    def _round(self, pool: ThreadPoolExecutor, visits: list[Visit]) -> None:
        """Visit each host once: alone until one new agent has stayed up, and after that the workers in parallel."""
        together = []
        for visit in visits:
            # Controllers go one at a time, so that one of their agents can always coordinate.
            if self._first_succeeded and not visit.before.status.is_controller:
                together.append(visit)
            else:
                pool.submit(self._visit, visit).result()
        list(pool.map(self._visit, together))

    def _visit(self, visit: Visit) -> None:
        """Install the agent on one host, or pass the host over while it is busy. A failure stops the whole rollout."""
        if self._stop.is_set():
            return
        try:
            if obstacle := self._prepare(visit):
                self._record(visit, InstallResult.WAITING, f"passed over for now: {obstacle}")
            elif not self._stop.is_set():
                self._install(visit)
        except AgentError as error:
            self._stop.set()
            self._record(visit, InstallResult.FAILED, str(error))

    def _prepare(self, visit: Visit) -> str | None:
        """Send the package, and return what keeps the host from installing it now, if anything does."""
        try:
            facts = remote.look(visit.target) if visit.sent else None
            if facts is None or visit.package.sha256 not in facts.inbox:
                facts = remote.send(visit.target, visit.package)
        except NoAnswer as error:
            # The host answered at the start, so it may be rebooting in its turn.
            return f"it cannot be reached: {error.cause}"
        visit.sent = True
        return f"it is in its turn ({facts.turn})" if facts.turn and not self._ignore_turns else None

    def _install(self, visit: Visit) -> None:
        """Install the package that was sent, and wait until the new agent runs. The first host is watched longer."""
        if visit.result is InstallResult.PENDING:
            self._tell(visit, f"installing {visit.package.path.name}")
        try:
            facts = remote.install(visit.target, visit.package)
        except NoAnswer as error:
            raise AgentError(
                f"the connection was lost during the installation: {error.cause}",
                "The installation may have ended well. Run this command again to find out.",
            ) from None
        if facts.locked:
            self._record(
                visit, InstallResult.WAITING, "passed over for now: another package manager is running"
            )
            return
        facts = _until_running(visit, facts)
        if not self._first_succeeded:
            _watch(visit, facts)
            self._first_succeeded = True
        new, old = visit.package.version, visit.before.version
        replaced = f", in place of {old}" if old not in (None, new) else ""
        result = InstallResult.UPDATED if visit.before.system.installed else InstallResult.INSTALLED
        self._record(visit, result, f"{new} is running{replaced}")

    def _record(self, visit: Visit, result: InstallResult, message: str) -> None:
        if (visit.result, visit.message) != (result, message):
            visit.result, visit.message = result, message
            self._tell(visit, message)


def _order(visit: Visit) -> tuple[bool, bool]:
    """A sort key for the order in which the hosts get the package."""
    # A host on which this version has failed before is tried first, so that a second try breaks no second host.
    # Controllers come next, since a coordinator understands older agents, and may not understand newer ones.
    return visit.before.version != visit.package.version, not visit.before.status.is_controller


def _until_running(visit: Visit, facts: remote.HostFindings) -> remote.HostFindings:
    deadline = time.monotonic() + _START_TIMEOUT
    while problem := _problem(visit, facts):
        if time.monotonic() >= deadline:
            raise AgentError(f"{spoken(_START_TIMEOUT)} after the installation, {problem}", _remedy(facts))
        time.sleep(_POLL)
        facts = remote.look(visit.target)
    return facts


def _watch(visit: Visit, first: remote.HostFindings) -> None:
    """Wait a moment, and raise an error if the new agent has exited or restarted since the reading `first`."""
    time.sleep(_FIRST_WATCH)
    facts = remote.look(visit.target)
    if facts.started != first.started or not facts.runs(visit.package.version):
        raise AgentError("the new agent started, and then exited", _remedy(facts))


def _problem(visit: Visit, facts: remote.HostFindings) -> str | None:
    """Return why the newly installed agent does not count as working yet, or None if it does."""
    status = facts.status
    if status.daemon != "up":
        return f"the new agent is not running: {status.daemon_problem or 'it gives no status'}"
    if not facts.runs(visit.package.version):
        return f"agent {status.agent_version} is running, and not {visit.package.version}"
    if visit.before.status.api == "up" and status.api != "up":
        return "the new agent cannot reach the API, which the old one could"
    return None


def _remedy(facts: remote.HostFindings) -> str:
    return facts.status.daemon_remedy or "See `agentctl status` and the agent's log on that host."
