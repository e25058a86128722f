"""Judges whether the holder of a Lease is alive.

renewTime comes from another host's clock. So it is trusted only on the first reading, and after that a
renewal is dated by when this host sees it.
"""

from datetime import datetime

from agent.api.core import Lease

_DEFAULT_SECONDS = 15


class Renewals:
    """Tracks the renewals of one Lease. `now` is this host's time, in seconds since the epoch."""

    def __init__(self, patience: float | None = None) -> None:
        """`patience` is how many seconds a renewal stays valid.

        The default is two thirds of the Lease's duration.
        """
        self._patience = patience
        self._stamp: datetime | None = None
        self._renewed = float("-inf")

    def live(self, lease: Lease | None, now: float, since: float = float("-inf")) -> bool:
        """Whether the Lease has a holder and was renewed recently, and also later than `since`."""
        if lease is None or lease.spec.renew_time is None:
            return False
        stamp = lease.spec.renew_time
        if stamp != self._stamp:
            self._renewed = now if self._stamp else min(stamp.timestamp(), now)
            self._stamp = stamp
        # Kubernetes's leaders give up when they have not renewed for two thirds of the duration.
        patience = self._patience or (lease.spec.lease_duration_seconds or _DEFAULT_SECONDS) * 2 / 3
        return bool(lease.spec.holder_identity) and self._renewed > max(since, now - patience)
