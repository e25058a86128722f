"""Dates the start of k0s and the boot of the host by the API servers' clock, while a run compares them with a time.

`agentctl restart` and `agentctl reboot` take that time from an API server. A host whose own clock is ahead would
seem to have restarted since, and would be left out. One whose clock is behind would restart again at a retry.
"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial

from msgspec.structs import replace

from agent.api.errors import AgentError
from agent.api.host import Step
from agent.host.clock import uptime, uptime_at_boot
from agent.host.health.monitor import Probe
from agent.host.link import Link
from agent.host.state.observation import K0s
from agent.kube.client import Client

_TIMEOUT = 2
RETRY = 1


class ApiClock:
    """Reads the API servers' clocks once for each step that names a time."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        # The hash of the step that the fields below belong to.
        self._step: str | None = None
        self._probe: Probe[float | None] | None = None
        # The Unix time at which the uptime was 0. Setting this host's clock changes neither.
        self._origin: float | None = None

    def corrected(self, k0s: K0s, step: Step | None, link: Link) -> K0s:
        """`k0s`, with its start and the boot dated for `step`. Both are unknown until an API server has answered."""
        if step is None or k0s.upkeep is None or not _names_a_time(step):
            return k0s
        if self._probe is None or step.hash != self._step:
            self._step, self._probe, self._origin = step.hash, Probe(self._wake, lambda _: None), None
        if self._origin is None:
            self._origin = self._probe.ask(partial(_slowest_origin, link.client, link.servers()))
        started = self._date_of(k0s.process.started) if k0s.process else None
        return replace(
            k0s, upkeep=replace(k0s.upkeep, started=started, booted=self._date_of(uptime_at_boot()))
        )

    def _date_of(self, at_uptime: float) -> datetime | None:
        """The date of a moment that is given in seconds of uptime, or None until an API server has told the time."""
        return None if self._origin is None else datetime.fromtimestamp(int(self._origin + at_uptime), UTC)


def _names_a_time(step: Step) -> bool:
    """Whether the step asks for a restart or a reboot only on hosts that have had none since a given time."""
    return bool((step.restart and step.restart.started_before) or (step.reboot and step.reboot.booted_before))


def _slowest_origin(client: Client, servers: tuple[str, ...]) -> float | None:
    """The Unix time at which this host's uptime was 0, by the slowest API server's clock, or None if none answers.

    A controller's own API server shares its clock, so every server is asked. Any of them may have dated the
    request for a restart, and by the slowest clock no host is wrongly left out.
    """
    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(partial(_origin_by, client), {None, *servers})
        origins = [each for each in answers if each is not None]
    if not origins:
        # The end of this probe wakes the loop, which starts the next.
        time.sleep(RETRY)
    return min(origins, default=None)


def _origin_by(client: Client, server: str | None) -> float | None:
    """The Unix time at which this host's uptime was 0, by one API server's clock, or None if the request fails.

    With no `server`, the kubeconfig's server is asked first.
    """
    try:
        with client.twin(_TIMEOUT, only=server) as asking:
            # The first request opens the connection, so that the second is quick and its timing exact.
            asking.clock()
            sent, told, received = uptime(), asking.clock(), uptime()
    except AgentError:
        return None
    own = time.time() - uptime()
    # The server tells only whole seconds. If this host's clock agrees with that, it is the more precise.
    if told is None or told - received <= own <= told + 1 - sent:
        return own
    return told - received
