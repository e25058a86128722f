"""The watches behind a snapshot. Only the Lease's holder keeps them."""

import time
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from typing import Any, TypeVar

from agent.api import decisions, history, kinds
from agent.api.core import Lease, PodOwner
from agent.api.errors import AgentError
from agent.api.host import Host
from agent.api.kinds import Kind
from agent.api.meta import NAMESPACE, Object
from agent.coordinator.apiusage import UsageReader, api_servers
from agent.coordinator.controllerleases import ControllerLeases
from agent.coordinator.editors import Editors
from agent.coordinator.freezes import DeletedFreezes
from agent.coordinator.gatereader import GateReaders
from agent.coordinator.listreader import ListReaders, Read
from agent.kube.apiserver import served_minor
from agent.kube.cache import Cache
from agent.kube.client import Client
from agent.kube.systemwatch import SystemWatch
from agent.kube.upgraders import armed_upgraders
from agent.releases import workerconfig
from agent.releases.version import Minor
from agent.rollout.cluster.claims import bounded
from agent.rollout.cluster.podindex import PodIndex
from agent.rollout.cluster.selection import names_of
from agent.rollout.cluster.silence import last_heard
from agent.rollout.cluster.snapshot import ApiUsage, Member, Snapshot, System, Workloads
from agent.rollout.cluster.writes import OURS
from agent.rollout.decide import needs_workloads
from agent.rollout.executor import bridge, clusterconfig, removedapis
from agent.rollout.executor.usergates import gates_to_read
from agent.rollout.intent.follow import lists_to_read

T = TypeVar("T", bound=Object)

_UPGRADERS_EVERY = 60
_OWNERS = (kinds.REPLICA_SET, kinds.STATEFUL_SET, kinds.DAEMON_SET)


def _selector(labels: dict[str, str]) -> str:
    return ",".join(f"{key}={value}" for key, value in labels.items())


_ALWAYS: dict[Kind[Object], dict[str, Any]] = {
    kinds.UPGRADE: {},
    kinds.FREEZE: {},
    kinds.DECISIONS: {"namespace": NAMESPACE, "fields": f"metadata.name={decisions.NAME}"},
    kinds.HOST: {"namespace": NAMESPACE},
    kinds.NODE: {},
    kinds.DAEMON_SET: {},
    kinds.ROLE: {"labels": _selector(OURS)},
    kinds.ROLE_BINDING: {"labels": _selector(OURS)},
    kinds.CONFIG_MAP: {"namespace": workerconfig.NAMESPACE, "labels": _selector(bridge.COMPONENT_LABEL)},
}
# No run waits for these.
_IF_ALLOWED: dict[Kind[Object], dict[str, Any]] = {
    kinds.HISTORY: {"namespace": NAMESPACE, "fields": f"metadata.name={history.NAME}"},
}
_DURING_A_RUN: dict[Kind[Object], dict[str, Any]] = {
    kinds.POD: {},
    kinds.BUDGET: {},
    kinds.VOLUME_CLAIM: {},
    kinds.ATTACHMENT: {},
    kinds.REPLICA_SET: {},
    kinds.STATEFUL_SET: {},
    kinds.CLUSTER_CONFIG: {"namespace": clusterconfig.NAMESPACE, "optional": True},
    kinds.CHART: {"namespace": clusterconfig.NAMESPACE, "optional": True},
    kinds.AUTOPILOT_PLAN: {"optional": True},
}


class View:
    def __init__(
        self, client: Client, wake: Callable[[], None], hosted: bool, read_releases: Read | None = None
    ) -> None:
        self._client = client
        self._wake = wake
        self._hosted = hosted
        self._caches: dict[Kind[Object], Cache[Any]] = {}
        self._control_plane: tuple[tuple[str, ...], Minor | None] = ((), None)
        self._polled_at = float("-inf")
        self._gates = GateReaders(client, wake)
        self._system = SystemWatch(client, wake)
        # By name: each Host as it was last seen, what was taken of it, and when its status last changed.
        self._seen: dict[str, Host] = {}
        self._bounded: dict[str, Host] = {}
        self._heard: dict[str, datetime] = {}
        self._pods = PodIndex()
        self._owners: dict[str, PodOwner] = {}
        self._leases = ControllerLeases(client)
        self._deleted_freezes = DeletedFreezes(client)
        self._lists, self._editors = ListReaders(read_releases, wake), Editors(client)
        self._upgraders: tuple[tuple[str, ...], float] = ((), float("-inf"))
        self._usage: UsageReader | None = None
        self._open(_ALWAYS | _IF_ALLOWED)

    def close(self) -> None:
        self._lists.close()
        self._stop_reading_usage()
        self._gates.close()
        self._system.close()
        for cache in self._caches.values():
            cache.stop()

    def cache(self, kind: Kind[Object]) -> Cache[Any] | None:
        return self._caches.get(kind)

    def snapshot(self, lease: Lease, now: datetime) -> Snapshot | None:
        """None while a first list is on its way. Raises if a watch is broken, since health would be guesswork."""
        if not self._current(_ALWAYS):
            return None
        self._follow_hosts(now)
        snapshot = Snapshot(
            now,
            lease,
            upgrades=self._named(kinds.UPGRADE),
            hosts=dict(self._bounded),
            heard=dict(self._heard),
            nodes=self._caches[kinds.NODE].items(),
            roles=self._caches[kinds.ROLE].items(),
            role_bindings=self._caches[kinds.ROLE_BINDING].items(),
            worker_configs=self._named(kinds.CONFIG_MAP),
            daemon_sets=self._all(kinds.DAEMON_SET),
            freezes=self._named(kinds.FREEZE),
            decisions=self._named(kinds.DECISIONS).get(decisions.NAME),
        )
        fresh = any(
            each.status.observed_generation != each.metadata.generation for each in snapshot.upgrades.values()
        )
        active = needs_workloads(snapshot)
        live, hosted = self._poll(now, 1 if fresh else 10 if active else 60)
        controllers = (host for host in snapshot.hosts.values() if host.spec.controller)
        registered = {
            name for each in controllers for name in names_of(Member(each, snapshot.nodes.get(each.name)))
        }
        renewed = self._leases.renewed(registered, now)
        snapshot = replace(snapshot, live_controllers=live, hosted=hosted, controller_leases=renewed)
        stored = self._caches[kinds.HISTORY]
        snapshot = replace(
            snapshot,
            listings=self._lists.listings(lists_to_read(snapshot)),
            api_usage=self._api_usage(snapshot),
            editors=self._editors.of(snapshot.upgrades),
            deleted_freezes=self._deleted_freezes.among(snapshot.ledger.freezes, snapshot.freezes.values()),
            upgraders=self._armed() if snapshot.upgrades else None,
            history=self._all(kinds.HISTORY) if stored.synced and not stored.problem else None,
        )
        if not active:
            self._gates.close()
            self._system.close()
            for kind in _DURING_A_RUN.keys() & self._caches.keys():
                self._caches.pop(kind).stop()
            self._pods, self._owners = PodIndex(), {}
            return snapshot
        self._open(_DURING_A_RUN)
        system = ((), (), frozenset[str]()) if self._hosted else self._system.read(now)
        if not self._current(_DURING_A_RUN) or system is None:
            return None
        self._follow_workloads()
        gates = gates_to_read(snapshot)
        workloads = Workloads(
            pods=self._pods,
            owners=self._owners,
            budgets=self._all(kinds.BUDGET),
            claims=self._caches[kinds.VOLUME_CLAIM].items(),
            attachments=self._all(kinds.ATTACHMENT),
        )
        return replace(
            snapshot,
            workloads=workloads,
            system=System(*system),
            cluster_config=self._named(kinds.CLUSTER_CONFIG).get(clusterconfig.NAME),
            charts=self._named(kinds.CHART),
            autopilot_plan=self._named(kinds.AUTOPILOT_PLAN).get("autopilot"),
            gate_readings=self._gates.readings(gates, snapshot.turns_ended if gates else ()),
        )

    def _api_usage(self, snapshot: Snapshot) -> tuple[ApiUsage, ...] | None:
        if not removedapis.needs_metrics(snapshot):
            self._stop_reading_usage()
            return None
        if self._usage is None:
            self._usage = UsageReader(self._client, api_servers(snapshot), self._wake)
            self._usage.start()
        self._usage.servers = api_servers(snapshot)
        return self._usage.usage

    def _stop_reading_usage(self) -> None:
        if self._usage:
            self._usage.stop(patience=0)
        self._usage = None

    def _follow_hosts(self, now: datetime) -> None:
        changes, anew = self._caches[kinds.HOST].changes()
        present = {host.name: host for _, host in changes if host}
        known = self._seen.keys() if anew else {old.name for old, _ in changes if old}
        for name in known - present.keys():
            del self._seen[name], self._bounded[name], self._heard[name]
        for name, host in present.items():
            self._heard[name] = last_heard(host, self._seen.get(name), self._heard.get(name), now)
            self._seen[name], self._bounded[name] = host, bounded(host, now)

    def _follow_workloads(self) -> None:
        changes, anew = self._caches[kinds.POD].changes()
        if anew:
            self._pods = PodIndex(pod for _, pod in changes if pod)
        elif changes:
            self._pods = self._pods.changed(changes)
        news = [self._caches[kind].changes() for kind in _OWNERS]
        if not self._owners or any(changes or anew for changes, anew in news):
            self._owners = {owner.metadata.uid: owner for kind in _OWNERS for owner in self._all(kind)}

    def _open(self, wanted: dict[Kind[Object], dict[str, Any]]) -> None:
        for kind in wanted.keys() - self._caches.keys():
            self._caches[kind] = Cache(self._client, kind, self._wake, **wanted[kind])
            self._caches[kind].start()

    def _current(self, wanted: dict[Kind[Object], dict[str, Any]]) -> bool:
        for kind in wanted:
            if problem := self._caches[kind].problem:
                raise AgentError(f"cannot watch {kind.plural}: {problem}")
        return all(self._caches[kind].synced for kind in wanted)

    def _all(self, kind: Kind[T]) -> tuple[T, ...]:
        return tuple(self._caches[kind].items().values())

    def _named(self, kind: Kind[T]) -> dict[str, T]:
        return {item.name: item for item in self._all(kind)}

    def _armed(self) -> tuple[str, ...]:
        """Not a watch, which would ask again and again for kinds that the cluster lacks."""
        if time.monotonic() - self._upgraders[1] >= _UPGRADERS_EVERY:
            self._upgraders = (tuple(armed_upgraders(self._client)), time.monotonic())
        return self._upgraders[0]

    def _poll(self, now: datetime, max_age: float) -> tuple[tuple[str, ...], Minor | None]:
        """Not a watch: the controllers' Leases have no label, and would come with every kubelet's heartbeat."""
        if time.monotonic() - self._polled_at < max_age:
            return self._control_plane
        if self._hosted:
            self._control_plane = ((), served_minor(self._client))
        else:
            self._control_plane = (self._leases.live(now), None)
        self._polled_at = time.monotonic()
        return self._control_plane
