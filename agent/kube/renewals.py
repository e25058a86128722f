"""Whether the holder of a Lease is alive. Its clock is another host's, so a renewal that is seen counts most."""

from datetime import datetime

from agent.api.core import Lease

_DEFAULT_SECONDS = 15


class Renewals:
    """Follows one Lease. `now` is this host's time, in seconds since the epoch."""

    def __init__(self, patience: float | None = None) -> None:
        """`patience`: for how many seconds a renewal counts, if not for most of the Lease's duration."""
        self._patience = patience
        self._stamp: datetime | None = None
        self._renewed = float("-inf")

    def live(self, lease: Lease | None, now: float, since: float = float("-inf")) -> bool:
        """Whether it was renewed lately, and after `since`."""
        if lease is None or lease.spec.renew_time is None:
            return False
        stamp = lease.spec.renew_time
        if stamp != self._stamp:
            self._renewed = now if self._stamp else min(stamp.timestamp(), now)
            self._stamp = stamp
        # Kubernetes's leaders give up when they have not renewed for two thirds of the duration.
        patience = self._patience or (lease.spec.lease_duration_seconds or _DEFAULT_SECONDS) * 2 / 3
        return bool(lease.spec.holder_identity) and self._renewed > max(since, now - patience)
