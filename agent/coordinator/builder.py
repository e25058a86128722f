"""Builds the snapshot from its sources, in the same way for the coordinator and for agentctl."""

import time
from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from typing import TypeVar

from agent.api import kinds
from agent.api.core import Lease, PodOwner
from agent.api.freeze import Freeze
from agent.api.host import Host
from agent.api.kinds import LEASE
from agent.api.meta import Object
from agent.api.slots import KnownFreeze
from agent.api.upgradekinds import FREEZE
from agent.coordinator import sources
from agent.coordinator.sources import ObjectReader, ObjectSet
from agent.k0s import system
from agent.k0s.version import Minor
from agent.kube.client import ApiError, Client
from agent.kube.liveness import Renewals, served_minor
from agent.rollout.cluster.inventory import bounded, last_heard
from agent.rollout.cluster.selection import names_of
from agent.rollout.cluster.snapshot import Cluster, Member, PodIndex, System, Workloads
from agent.rollout.decide import needs_workloads

T = TypeVar("T", bound=Object)

_UPGRADERS_EVERY = 60
_OWNERS = (sources.REPLICA_SETS, sources.STATEFUL_SETS, sources.DAEMON_SETS)

_LEASE_NAMESPACE = "kube-node-lease"
CONTROLLER_LEASE_PREFIX = "k0s-ctrl-"
CONTROLLER_LEASES_EVERY = 10
# k0s renews every 5 s.
LAPSED_AFTER = 45
_UPGRADER_KINDS = {
    kinds.UPDATE_CONFIG: "Autopilot's UpdateConfig",
    kinds.RANCHER_PLAN: "system-upgrade-controller's Plan",
}


class SnapshotBuilder:
    """Builds snapshots incrementally, so that the cost of each depends on how much has changed since the last."""

    def __init__(self, client: Client, reader: ObjectReader, hosted: bool, clock_slack: float = 0) -> None:
        """`clock_slack` is how many extra seconds the renewal of a leader's Lease stays valid."""
        self._client, self._reader, self._hosted = client, reader, hosted
        # By host name: each Host as it was last seen, the same Host with limits applied to what a worker
        # reports, and when its status last changed.
        self._last_seen_hosts: dict[str, Host] = {}
        self._bounded: dict[str, Host] = {}
        self._heard: dict[str, datetime] = {}
        self._controller_leases = ControllerLeases(client)
        self._deleted_freezes = DeletedFreezes(client)
        self._live_controllers: tuple[str, ...] = ()
        self._hosted_minor: Minor | None = None
        self._polled_at = float("-inf")
        self._upgraders: tuple[str, ...] | None = None
        self._upgraders_read_at = float("-inf")
        self._leader_patience = system.RENEWED_WITHIN + clock_slack
        self._pods = PodIndex()
        self._owners: dict[str, PodOwner] = {}
        self._leaders: dict[str, Renewals] = {}

    def base(self, lease: Lease, now: datetime) -> Cluster:
        """Build the part of the snapshot that every decision needs."""
        self._follow_hosts(now)
        history = self._reader.items(sources.HISTORY)
        snapshot = Cluster(
            now,
            lease,
            upgrades=self._by_name(sources.UPGRADES),
            freezes=self._by_name(sources.FREEZES),
            decisions=self._single(sources.DECISIONS),
            hosts=dict(self._bounded),
            heard=dict(self._heard),
            nodes=self._by_key(sources.NODES),
            roles=self._by_key(sources.ROLES),
            role_bindings=self._by_key(sources.ROLE_BINDINGS),
            worker_configs=self._by_name(sources.WORKER_CONFIGS),
            daemon_sets=self._all(sources.DAEMON_SETS),
            history=None if history is None else tuple(history.values()),
        )
        self._poll_control_plane(snapshot)
        listed, seen = snapshot.ledger.freezes, snapshot.freezes.values()
        deleted = self._reader.ask("freezes", lambda: self._deleted_freezes.among(listed, seen))
        return replace(
            snapshot,
            live_controllers=self._live_controllers,
            hosted=self._hosted_minor,
            controller_leases=self._renewed_leases(snapshot),
            deleted_freezes=deleted or frozenset(),
            upgraders=self._armed_upgraders(snapshot),
        )

    def with_config(self, base: Cluster) -> Cluster:
        return replace(base, cluster_config=self._single(sources.CLUSTER_CONFIG))

    def for_a_run(self, base: Cluster) -> Cluster:
        """Add to the base snapshot the parts that only a run needs, such as the pods and the system components."""
        self._follow_workloads()
        return replace(
            self.with_config(base),
            workloads=Workloads(
                pods=self._pods,
                owners=self._owners,
                budgets=self._all(sources.BUDGETS),
                claims=self._by_key(sources.VOLUME_CLAIMS),
                attachments=self._all(sources.ATTACHMENTS),
                volumes=self._by_key(sources.VOLUMES),
            ),
            system=System() if self._hosted else self._system(base.now),
            charts=self._by_name(sources.CHARTS),
            autopilot_plan=self._single(sources.AUTOPILOT_PLAN),
            rancher_plans=self._all(sources.RANCHER_PLANS),
        )

    def forget_run(self) -> None:
        self._pods, self._owners, self._leaders = PodIndex(), {}, {}

    def _follow_hosts(self, now: datetime) -> None:
        """Apply the changes to Hosts since the last snapshot: limit what each worker reports, and note when it did."""
        changes, anew = self._reader.changes(sources.HOSTS)
        present = {host.name: host for _, host in changes if host}
        known = self._last_seen_hosts.keys() if anew else {old.name for old, _ in changes if old}
        for name in known - present.keys():
            del self._last_seen_hosts[name], self._bounded[name], self._heard[name]
        for name, host in present.items():
            self._heard[name] = last_heard(host, self._last_seen_hosts.get(name), self._heard.get(name), now)
            self._last_seen_hosts[name], self._bounded[name] = host, bounded(host, now)

    def _follow_workloads(self) -> None:
        """Apply the changes since the last snapshot to the index of pods, and to their owners."""
        changes, anew = self._reader.changes(sources.PODS)
        if anew:
            self._pods = PodIndex(pod for _, pod in changes if pod)
        elif changes:
            self._pods = self._pods.changed(changes)
        news = [self._reader.changes(source) for source in _OWNERS]
        if not self._owners or any(changes or anew for changes, anew in news):
            self._owners = {owner.metadata.uid: owner for source in _OWNERS for owner in self._all(source)}

    def _system(self, now: datetime) -> System:
        """Return k0s's own DaemonSets and Deployments, and the leader-election Leases that nobody renews."""
        unled = frozenset(source.name for source in sources.LEADER_LEASES if self._has_no_leader(source, now))
        deployments = tuple(each for source in sources.STACK_DEPLOYMENTS for each in self._all(source))
        return System(self._all(sources.STACK_DAEMON_SETS), deployments, unled)

    def _has_no_leader(self, source: ObjectSet[Lease], now: datetime) -> bool:
        """Whether the component that is elected through this Lease has no live leader."""
        if self._reader.items(source) is None:
            return False
        lease = self._single(source)
        # A k0s that cannot have a second controller does no leader election, and so has no Lease.
        if lease is None and source.name not in system.ELECTED:
            return False
        renewals = self._leaders.setdefault(source.name, Renewals(self._leader_patience))
        return not renewals.live(lease, now.timestamp())

    def _poll_control_plane(self, snapshot: Cluster) -> None:
        """Refresh the list of live controllers or, for a hosted control plane, the API server's version.

        The controllers' Leases are polled because they have no label, so a watch would also deliver every
        kubelet's heartbeat.
        """
        edited = not all(upgrade.observed for upgrade in snapshot.upgrades.values())
        max_age = 1 if edited else 10 if needs_workloads(snapshot) else 60
        if time.monotonic() - self._polled_at < max_age:
            return
        if self._hosted:
            self._hosted_minor = self._reader.ask("version", lambda: served_minor(self._client))
        else:
            live = self._reader.ask("leases", lambda: self._controller_leases.live(snapshot.now))
            self._live_controllers = live or ()
        self._polled_at = time.monotonic()

    def _renewed_leases(self, snapshot: Cluster) -> dict[str, bool]:
        """Return whether each known k0s controller is renewing its Lease, which shows that its k0s is alive."""
        controllers = (host for host in snapshot.hosts.values() if host.spec.controller)
        names = {
            name for each in controllers for name in names_of(Member(each, snapshot.nodes.get(each.name)))
        }
        return self._reader.ask("leases", lambda: self._controller_leases.renewed(names, snapshot.now)) or {}

    def _armed_upgraders(self, snapshot: Cluster) -> tuple[str, ...] | None:
        """Return the other upgrade tools that could start by themselves.

        They are polled, because a watch would keep retrying for kinds that the cluster does not have.
        """
        outdated = time.monotonic() - self._upgraders_read_at >= _UPGRADERS_EVERY
        if self._upgraders is None or (outdated and snapshot.upgrades):
            self._upgraders = self._reader.ask("upgraders", lambda: tuple(armed_upgraders(self._client)))
            self._upgraders_read_at = time.monotonic()
        return self._upgraders

    def _by_key(self, source: ObjectSet[T]) -> dict[str, T]:
        return self._reader.items(source) or {}

    def _all(self, source: ObjectSet[T]) -> tuple[T, ...]:
        return tuple(self._by_key(source).values())

    def _by_name(self, source: ObjectSet[T]) -> dict[str, T]:
        return {item.name: item for item in self._all(source)}

    def _single(self, source: ObjectSet[T]) -> T | None:
        return self._by_name(source).get(source.name)


class ControllerLeases:
    """Reads the Leases that k0s's controllers renew. For a controller with no Node, they are the only sign of life."""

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
        listed = (
            each
            for each in self._client.list(LEASE, _LEASE_NAMESPACE)
            if each.name.startswith(CONTROLLER_LEASE_PREFIX)
        )
        leases = {each.name.removeprefix(CONTROLLER_LEASE_PREFIX): each for each in listed}
        self._known = {name: self._known.get(name) or Renewals(LAPSED_AFTER) for name in leases}
        return tuple(name for name, lease in leases.items() if _is_live(lease, now))

    def renewed(self, names: Set[str], now: datetime) -> dict[str, bool]:
        """For each of the named controllers that has a Lease, return whether that Lease is being renewed."""
        if time.monotonic() - self._read_at >= CONTROLLER_LEASES_EVERY:
            self._renewed = {
                name: renewals.live(
                    self._client.get(LEASE, CONTROLLER_LEASE_PREFIX + name, _LEASE_NAMESPACE), now.timestamp()
                )
                for name, renewals in self._known.items()
                if name in names
            }
            self._read_at = time.monotonic()
        return self._renewed


def _is_live(lease: Lease, now: datetime) -> bool:
    spec = lease.spec
    lasts = timedelta(seconds=spec.lease_duration_seconds or 0)
    return bool(spec.holder_identity and spec.renew_time and spec.renew_time + lasts > now)


class DeletedFreezes:
    """Confirms each deletion with a direct read, since a watch that lacks a Freeze may only be lagging."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._deleted: frozenset[str] = frozenset()

    def among(self, listed: Iterable[KnownFreeze], seen: Iterable[Freeze]) -> frozenset[str]:
        """Return the UIDs of the Freezes that the Lease still lists, but that have been deleted.

        `seen` are those in the watch. A UID is never reused, so a deletion is remembered.
        """
        present = {freeze.metadata.uid for freeze in seen}
        self._deleted = frozenset(
            known.uid
            for known in listed
            if known.uid in self._deleted or (known.uid not in present and self._is_gone(known))
        )
        return self._deleted

    def _is_gone(self, known: KnownFreeze) -> bool:
        stored = self._client.get(FREEZE, known.name)
        return stored is None or stored.metadata.uid != known.uid


def armed_upgraders(client: Client) -> Iterator[str]:
    """Name the other upgrade tools in the cluster that could start an upgrade by themselves at any time."""
    for kind, title in _UPGRADER_KINDS.items():
        # Most clusters do not have these kinds, and the caller may lack permission to list them.
        with suppress(ApiError):
            yield from sorted(f"{title} {each.key}" for each in client.list(kind))
