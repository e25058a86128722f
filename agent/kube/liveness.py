"""Tells whether an API server is up and ready, and whether the holder of a Lease is alive."""

from contextlib import suppress
from datetime import datetime

import msgspec

from agent.api.core import Lease
from agent.api.errors import AgentError
from agent.api.meta import Data
from agent.k0s.version import Minor
from agent.kube.client import UNREADABLE, ApiError, Client

_DEFAULT_LEASE_SECONDS = 15


class _VersionInfo(Data):
    git_version: str


def served_minor(client: Client) -> Minor:
    """Return the Kubernetes minor version that the API server reports at /version."""
    with suppress(*UNREADABLE):
        info = msgspec.json.decode(client.request("GET", "/version"), type=_VersionInfo)
        if minor := Minor.of(info.git_version):
            return minor
    raise AgentError("the answer to /version is not that of a Kubernetes API server")


def silence(client: Client) -> str | None:
    """Return why no API server is up, or None if one is. A server that rejects the credentials counts as up."""
    try:
        client.request("GET", "/version")
    except AgentError as error:
        return None if isinstance(error, ApiError) and error.status < 500 else error.cause
    return None


def unready(client: Client) -> str | None:
    """Return why the API server fails /readyz, or None if it is ready."""
    try:
        client.request("GET", "/readyz")
    except AgentError as error:
        return error.cause
    return None


class Renewals:
    """Tracks the renewals of one Lease. `now` is this host's time, in seconds since the epoch.

    renewTime comes from another host's clock. So it is trusted only on the first reading, and after that a
    renewal is dated by when this host sees it.
    """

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
        patience = self._patience or (lease.spec.lease_duration_seconds or _DEFAULT_LEASE_SECONDS) * 2 / 3
        return bool(lease.spec.holder_identity) and self._renewed > max(since, now - patience)
