"""Watches what k0s runs for the cluster: the workloads of its stacks, and the Leases of its leaders."""

from collections.abc import Callable
from datetime import datetime
from typing import Any, NamedTuple

from agent.api.core import StackWorkload
from agent.api.errors import AgentError
from agent.api.kinds import LEASE, STACK_DAEMON_SET, STACK_DEPLOYMENT
from agent.kube.cache import Cache
from agent.kube.client import Client
from agent.kube.renewals import Renewals
from agent.releases import system

_LEASES = {**dict.fromkeys(system.ELECTED, system.NAMESPACE), system.LEADER_LEASE: "kube-node-lease"}


class Seen(NamedTuple):
    daemon_sets: tuple[StackWorkload, ...]
    deployments: tuple[StackWorkload, ...]
    unled: frozenset[str]


class SystemWatch:
    def __init__(self, client: Client, wake: Callable[[], None]) -> None:
        self._client, self._wake = client, wake
        # By the name of a kind, or of a Lease.
        self._caches: dict[str, Cache[Any]] = {}
        self._renewals: dict[str, Renewals] = {}
        self._synced = False

    def read(self, now: datetime) -> Seen | None:
        """Opens the watches if they are closed. None while a first list is on its way."""
        if not self._caches:
            self._open()
        for cache in self._caches.values():
            if cache.problem:
                raise AgentError(f"cannot watch {cache.kind.plural}: {cache.problem}")
        self._synced = all(cache.synced for cache in self._caches.values())
        if not self._synced:
            return None
        found = {name: tuple(cache.items().values()) for name, cache in self._caches.items()}
        # A k0s that can have no other controller leads without a Lease.
        expected = (name for name in _LEASES if found[name] or name in system.ELECTED)
        unled = frozenset(
            name
            for name in expected
            if not self._renewals[name].live(next(iter(found[name]), None), now.timestamp())
        )
        return Seen(found[STACK_DAEMON_SET.name], found[STACK_DEPLOYMENT.name], unled)

    def close(self) -> None:
        for cache in self._caches.values():
            cache.stop()
        self._caches, self._synced = {}, False

    def _open(self) -> None:
        for kind in (STACK_DAEMON_SET, STACK_DEPLOYMENT):
            self._caches[kind.name] = Cache(
                self._client, kind, self._wake, system.NAMESPACE, system.STACK_SELECTOR
            )
        for name, namespace in _LEASES.items():
            fields = f"metadata.name={name}"
            self._caches[name] = Cache(self._client, LEASE, self._lease_changed, namespace, fields=fields)
            self._renewals[name] = Renewals(system.RENEWED_WITHIN)
        for cache in self._caches.values():
            cache.start()

    def _lease_changed(self) -> None:
        """A renewal is not worth a pass of its own."""
        if not self._synced:
            self._wake()
