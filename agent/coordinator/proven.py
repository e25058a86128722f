"""Reads a cluster for the document of `agentctl proven`, which every controller also serves at /proven."""

import logging
import math
import threading
import time
from datetime import UTC, datetime
from typing import TypeVar

from agent.api.core import Lease
from agent.api.errors import AgentError
from agent.api.meta import Object
from agent.api.proven import Proven
from agent.coordinator import sources
from agent.kube.client import Client
from agent.kube.liveness import Renewals
from agent.rollout.cluster.inventory import bounded
from agent.rollout.cluster.snapshot import Cluster
from agent.rollout.intent.completions import proven_by

log = logging.getLogger(__name__)

T = TypeVar("T", bound=Object)

# Anyone who reaches the port may ask, so the API server is read at most once in this many seconds.
REUSED_FOR = 5.0
_LONGEST_WAIT = 10.0
_COORDINATOR_SEEN_WITHIN = 60.0


def read_proven_here(client: Client, now: datetime) -> Proven:
    """Return the list of releases that this cluster has completed, for clusters that name it in `provenBy`.

    It is made from direct reads, since a watch may lag behind without showing it.
    """

    def listed(source: sources.ObjectSet[T]) -> dict[str, T]:
        return {each.name: each for each in client.list(source.kind, source.namespace, fields=source.fields)}

    lease = next(iter(listed(sources.COORDINATOR_LEASE).values()), Lease())
    if not Renewals(_COORDINATOR_SEEN_WITHIN).live(lease, now.timestamp()):
        raise AgentError(
            "this cluster has no coordinator, so a failure of a release could go unnoticed",
            "Start k0s-agent on a controller.",
        )
    upgrades = listed(sources.UPGRADES)
    hosts = {name: bounded(host, now) for name, host in listed(sources.HOSTS).items()}
    # The record is read last, so that it holds whatever the other objects have ceased to report.
    decisions = next(iter(listed(sources.DECISIONS).values()), None)
    return proven_by(Cluster(now, lease, upgrades, hosts, decisions=decisions))


class ProvenCache:
    """Shares each reading among the requests of a few seconds. A failed reading replaces the last good one."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._lock = threading.Lock()
        self._last: Proven | None = None
        self._read_at = -math.inf

    def current(self) -> Proven | None:
        """Return the list of releases that this cluster has completed, or None if the cluster cannot be read now."""
        if not self._lock.acquire(timeout=_LONGEST_WAIT):
            return None
        try:
            if time.monotonic() - self._read_at >= REUSED_FOR:
                self._last, self._read_at = self._read(), time.monotonic()
            return self._last
        finally:
            self._lock.release()

    def _read(self) -> Proven | None:
        """Read the cluster's completed releases. On failure return None, and log only the first failure in a row."""
        try:
            return read_proven_here(self._client, datetime.now(UTC))
        except AgentError as error:
            if self._last or self._read_at == -math.inf:
                log.warning("cannot serve /proven: %s", error)
            return None
