"""The watches and the background readers behind the coordinator's snapshot. Only the Lease's holder keeps them."""

from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from typing import Any

from agent.api.core import Lease
from agent.api.kinds import Kind
from agent.api.meta import Object
from agent.coordinator import sources
from agent.coordinator.apiusage import UsageReader, api_servers
from agent.coordinator.builder import SnapshotBuilder
from agent.coordinator.editors import Editors
from agent.coordinator.gatereader import GateReaders
from agent.coordinator.listreader import ListReaders, Read
from agent.kube.cache import Cache
from agent.kube.client import Client
from agent.rollout.cluster.snapshot import ApiUsage, Cluster
from agent.rollout.decide import needs_workloads
from agent.rollout.executor import removedapis
from agent.rollout.executor.usergates import gates_to_read
from agent.rollout.intent.configs import needs_cluster_config
from agent.rollout.intent.follow import lists_to_read


class View:
    def __init__(
        self, client: Client, wake: Callable[[], None], hosted: bool, read_releases: Read | None = None
    ) -> None:
        self._client, self._wake = client, wake
        self._watches = sources.Watches(client, wake)
        self._builder = SnapshotBuilder(client, self._watches, hosted)
        self._run_sources = sources.DURING_A_RUN + (() if hosted else sources.SYSTEM)
        self._gates = GateReaders(client, wake)
        self._lists = ListReaders(read_releases, wake)
        self._editors = Editors(client)
        self._usage: UsageReader | None = None
        self._watches.open(sources.ALWAYS + sources.IF_ALLOWED)

    def close(self) -> None:
        self._lists.close()
        self._gates.close()
        self._stop_reading_usage()
        self._watches.close()

    def cache(self, kind: Kind[Object]) -> Cache[Any] | None:
        return self._watches.cache(kind)

    def snapshot(self, lease: Lease, now: datetime) -> Cluster | None:
        """Build a snapshot, or return None while a watch has not finished its first list.

        Raise if a watch is broken.
        """
        if not self._watches.are_current(sources.ALWAYS):
            return None
        snapshot = self._builder.base(lease, now)
        snapshot = replace(
            snapshot,
            listings=self._lists.listings(lists_to_read(snapshot)),
            editors=self._editors.of(snapshot.upgrades),
            api_usage=self._api_usage(snapshot),
        )
        if not needs_workloads(snapshot):
            return self._at_rest(snapshot)
        self._watches.open(self._run_sources + sources.CONFIG)
        if not self._watches.are_current(self._run_sources + sources.CONFIG):
            return None
        gates = gates_to_read(snapshot)
        readings = self._gates.readings(gates, snapshot.turns_ended if gates else ())
        return replace(self._builder.for_a_run(snapshot), gate_readings=readings)

    def _at_rest(self, snapshot: Cluster) -> Cluster | None:
        """Complete the snapshot while no run is under way, and close the watches that only a run needs."""
        self._gates.close()
        self._watches.close(self._run_sources)
        self._builder.forget_run()
        if not needs_cluster_config(snapshot):
            self._watches.close(sources.CONFIG)
            return snapshot
        self._watches.open(sources.CONFIG)
        return self._builder.with_config(snapshot) if self._watches.are_current(sources.CONFIG) else None

    def _api_usage(self, snapshot: Cluster) -> tuple[ApiUsage, ...] | None:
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
