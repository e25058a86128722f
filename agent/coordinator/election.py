"""Leader election through the coordinator's Lease.

Granting slots (permissions for a host to be down) is safe even if two coordinators both believe that they
lead. The election only keeps them from getting in each other's way.
"""

from dataclasses import dataclass
from datetime import datetime

from agent.api.core import Lease
from agent.api.kinds import LEASE
from agent.api.meta import NAMESPACE
from agent.api.slots import LEASE_NAME
from agent.rollout.cluster.writes import Write, create, patch

DURATION = 15
RENEW_EVERY = 5


@dataclass
class Election:
    # This must be unique to the process, since cloned machines share their hostname and machine id.
    identity: str
    _seen: object = None
    _seen_at: float = 0.0

    def observe(self, lease: Lease | None, clock: float) -> None:
        """Note when the Lease's spec last changed.

        Expiry is measured from then on this host's clock, never by another host's timestamps.
        """
        seen = lease and lease.spec
        if seen != self._seen:
            self._seen, self._seen_at = seen, clock

    def leads(self, lease: Lease | None, clock: float) -> bool:
        return (
            lease is not None
            and lease.spec.holder_identity == self.identity
            and clock < self._seen_at + _duration(lease)
        )

    def due(self, lease: Lease | None, clock: float, now: datetime, write_takes: float = 0) -> Write | None:
        """Return the write that acquires or renews the Lease, or None if none is due.

        When writes to the Lease are slow, its duration is extended, since a renewal may queue behind a write
        to the slots annotation.
        """
        duration = DURATION + 2 * int(write_takes)
        stamp = now.strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        renewal = {"holderIdentity": self.identity, "leaseDurationSeconds": duration, "renewTime": stamp}
        if lease is None:
            return create(LEASE, NAMESPACE, LEASE_NAME, {"spec": {**renewal, "acquireTime": stamp}})
        unchanged_for = clock - self._seen_at
        if lease.spec.holder_identity == self.identity:
            too_short = _duration(lease) <= RENEW_EVERY + 2 * write_takes
            return (
                patch(LEASE, lease, {"spec": renewal}) if too_short or unchanged_for >= RENEW_EVERY else None
            )
        if lease.spec.holder_identity and unchanged_for < _duration(lease):
            return None
        return patch(LEASE, lease, {"spec": {**renewal, "acquireTime": stamp}})

    def resignation(self, lease: Lease | None) -> Write | None:
        """Return the write that releases the Lease, so that another agent can take over at once.

        The Lease's annotation, which lists the hosts that may be down, stays for the next coordinator.
        """
        ours = lease is not None and lease.spec.holder_identity == self.identity
        return patch(LEASE, lease, {"spec": {"holderIdentity": None}}) if lease and ours else None


def _duration(lease: Lease) -> int:
    return lease.spec.lease_duration_seconds or DURATION
