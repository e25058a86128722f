"""Reads the Leases that k0s's controllers renew.

For a controller with no Node, these are the only sign of life.
"""

import time
from collections.abc import Set
from datetime import datetime, timedelta

from agent.api.core import Lease
from agent.api.kinds import LEASE
from agent.kube.client import Client
from agent.kube.liveness import Renewals

_NAMESPACE = "kube-node-lease"
_PREFIX = "k0s-ctrl-"
READ_EVERY = 10
# k0s renews every 5 s.
LAPSED_AFTER = 45


class ControllerLeases:
    def __init__(self, client: Client) -> None:
        self._client = client
        # The renewals of each controller's Lease, by the controller's name.
        self._known: dict[str, Renewals] = {}
        self._renewed: dict[str, bool] = {}
        self._read_at = float("-inf")

    def live(self, now: datetime) -> tuple[str, ...]:
        """Return the controllers whose Leases have not expired.

        This lists every kubelet's Lease too, so call it seldom.
        """
        listed = (each for each in self._client.list(LEASE, _NAMESPACE) if each.name.startswith(_PREFIX))
        leases = {each.name.removeprefix(_PREFIX): each for each in listed}
        self._known = {name: self._known.get(name) or Renewals(LAPSED_AFTER) for name in leases}
        return tuple(name for name, lease in leases.items() if _is_live(lease, now))

    def renewed(self, names: Set[str], now: datetime) -> dict[str, bool]:
        """For each of the named controllers that has a Lease, return whether that Lease is being renewed."""
        if time.monotonic() - self._read_at >= READ_EVERY:
            self._renewed = {
                name: renewals.live(self._client.get(LEASE, _PREFIX + name, _NAMESPACE), now.timestamp())
                for name, renewals in self._known.items()
                if name in names
            }
            self._read_at = time.monotonic()
        return self._renewed


def _is_live(lease: Lease, now: datetime) -> bool:
    spec = lease.spec
    lasts = timedelta(seconds=spec.lease_duration_seconds or 0)
    return bool(spec.holder_identity and spec.renew_time and spec.renew_time + lasts > now)
