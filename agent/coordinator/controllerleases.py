"""The Leases that k0s's controllers renew: the only sign of life of one that has no Node."""

import time
from collections.abc import Set
from datetime import datetime, timedelta

from agent.api.core import Lease
from agent.api.kinds import LEASE
from agent.kube.client import Client
from agent.kube.renewals import Renewals

_NAMESPACE = "kube-node-lease"
_PREFIX = "k0s-ctrl-"
READ_EVERY = 10
# k0s renews every 5 s.
LAPSED_AFTER = 45


class ControllerLeases:
    def __init__(self, client: Client) -> None:
        self._client = client
        # By the controller's name.
        self._known: dict[str, Renewals] = {}
        self._renewed: dict[str, bool] = {}
        self._read_at = float("-inf")

    def live(self, now: datetime) -> tuple[str, ...]:
        """The names in those that have not expired. It lists every kubelet's Lease too, so ask seldom."""
        listed = (each for each in self._client.list(LEASE, _NAMESPACE) if each.name.startswith(_PREFIX))
        leases = {each.name.removeprefix(_PREFIX): each for each in listed}
        self._known = {name: self._known.get(name) or Renewals(LAPSED_AFTER) for name in leases}
        return tuple(name for name, lease in leases.items() if _is_live(lease, now))

    def renewed(self, names: Set[str], now: datetime) -> dict[str, bool]:
        """For those of the names that have a Lease, whether it is being renewed."""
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
