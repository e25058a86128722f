"""The objects that a snapshot is built from, and the two ways to read them: by watch, and by list."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from agent.api import kinds, records
from agent.api.errors import AgentError
from agent.api.kinds import Kind
from agent.api.meta import NAMESPACE, Object
from agent.api.slots import LEASE_NAME
from agent.api.upgradekinds import FREEZE, UPGRADE
from agent.k0s import system
from agent.kube.cache import Cache
from agent.kube.client import Client, ignoring
from agent.rollout.cluster.writes import OURS
from agent.rollout.executor import bridge, clusterconfig

T = TypeVar("T", bound=Object)
T_co = TypeVar("T_co", bound=Object, covariant=True)
Answer = TypeVar("Answer")


@dataclass(frozen=True, eq=False)
class ObjectSet(Generic[T_co]):
    """A set of objects of one kind. As in the API, an empty namespace, selector or name matches all."""

    kind: Kind[T_co]
    namespace: str = ""
    labels: str = ""
    name: str = ""
    # Whether a cluster may lack the kind.
    optional: bool = False
    # Whether the objects change too often for each change to wake the coordinator.
    quiet: bool = False

    @property
    def fields(self) -> str:
        return f"metadata.name={self.name}" if self.name else ""


def _selector(labels: dict[str, str]) -> str:
    return ",".join(f"{key}={value}" for key, value in labels.items())


COORDINATOR_LEASE = ObjectSet(kinds.LEASE, NAMESPACE, name=LEASE_NAME)
UPGRADES = ObjectSet(UPGRADE)
FREEZES = ObjectSet(FREEZE)
DECISIONS = ObjectSet(kinds.DECISIONS, NAMESPACE, name=records.DECISIONS_NAME)
HOSTS = ObjectSet(kinds.HOST, NAMESPACE)
NODES = ObjectSet(kinds.NODE)
DAEMON_SETS = ObjectSet(kinds.DAEMON_SET)
WORKER_CONFIGS = ObjectSet(kinds.CONFIG_MAP, system.NAMESPACE, _selector(bridge.COMPONENT_LABEL))
ROLES = ObjectSet(kinds.ROLE, labels=_selector(OURS))
ROLE_BINDINGS = ObjectSet(kinds.ROLE_BINDING, labels=_selector(OURS))
HISTORY = ObjectSet(kinds.HISTORY, NAMESPACE, name=records.HISTORY_NAME)
PODS = ObjectSet(kinds.POD)
BUDGETS = ObjectSet(kinds.BUDGET)
VOLUME_CLAIMS = ObjectSet(kinds.VOLUME_CLAIM)
VOLUMES = ObjectSet(kinds.VOLUME)
ATTACHMENTS = ObjectSet(kinds.ATTACHMENT)
REPLICA_SETS = ObjectSet(kinds.REPLICA_SET)
STATEFUL_SETS = ObjectSet(kinds.STATEFUL_SET)
CLUSTER_CONFIG = ObjectSet(
    kinds.CLUSTER_CONFIG, clusterconfig.NAMESPACE, name=clusterconfig.NAME, optional=True
)
CHARTS = ObjectSet(kinds.CHART, clusterconfig.NAMESPACE, optional=True)
AUTOPILOT_PLAN = ObjectSet(kinds.AUTOPILOT_PLAN, name="autopilot", optional=True)
RANCHER_PLANS = ObjectSet(kinds.RANCHER_PLAN, optional=True)
STACK_DAEMON_SETS = ObjectSet(kinds.STACK_DAEMON_SET, system.NAMESPACE, system.STACK_SELECTOR)
STACK_DEPLOYMENTS = tuple(
    ObjectSet(kinds.STACK_DEPLOYMENT, namespace, system.STACK_SELECTOR)
    for namespace in system.WORKLOAD_NAMESPACES
)
LEADER_LEASES = (
    *(ObjectSet(kinds.LEASE, system.NAMESPACE, name=name, quiet=True) for name in system.ELECTED),
    ObjectSet(kinds.LEASE, "kube-node-lease", name=system.LEADER_LEASE, quiet=True),
)

Sources = tuple[ObjectSet[Any], ...]

# The coordinator decides nothing until it has read these.
ALWAYS: Sources = (
    UPGRADES,
    FREEZES,
    DECISIONS,
    HOSTS,
    NODES,
    DAEMON_SETS,
    WORKER_CONFIGS,
    ROLES,
    ROLE_BINDINGS,
)
# The coordinator always watches these too, but works without them if it cannot read them.
IF_ALLOWED: Sources = (HISTORY,)
# The coordinator watches these two groups only while a run is unfinished or a host holds a slot.
WORKLOADS: Sources = (PODS, BUDGETS, VOLUME_CLAIMS, VOLUMES, ATTACHMENTS, REPLICA_SETS, STATEFUL_SETS)
DURING_A_RUN: Sources = (*WORKLOADS, CHARTS, AUTOPILOT_PLAN, RANCHER_PLANS)
# The coordinator watches the ClusterConfig during a run, and as long as an Upgrade has a `spec.config` under
# dynamic config.
CONFIG: Sources = (CLUSTER_CONFIG,)
# k0s's own system components. These are not read when the control plane is hosted.
SYSTEM: Sources = (STACK_DAEMON_SETS, *STACK_DEPLOYMENTS, *LEADER_LEASES)


class ObjectReader(Protocol):
    def items(self, source: ObjectSet[T]) -> dict[str, T] | None:
        """Return the source's objects by `Object.key`, or None if the source has not been read."""

    def changes(self, source: ObjectSet[T]) -> tuple[list[tuple[T | None, T | None]], bool]:
        """Return what has changed since the last call, as `Cache.changes` does."""

    def ask(self, part: str, request: Callable[[], Answer]) -> Answer | None:
        """Make a request that no source covers.

        If it fails, a reader that can do without this `part` returns None.
        """


class Watches:
    """Reads sources by watch, for the coordinator.

    It raises an error rather than leave out a part of the cluster.
    """

    def __init__(self, client: Client, wake: Callable[[], None]) -> None:
        self._client, self._wake = client, wake
        self._caches: dict[ObjectSet[Any], Cache[Any]] = {}
        self._synced: set[ObjectSet[Any]] = set()

    def open(self, group: Sources) -> None:
        for source in (each for each in group if each not in self._caches):
            wake = partial(self._changed, source)
            scope = (source.namespace, source.labels, source.fields)
            self._caches[source] = Cache(self._client, source.kind, wake, *scope, optional=source.optional)
            self._caches[source].start()

    def close(self, group: Sources | None = None) -> None:
        """End the watches of that group, or all watches if no group is given."""
        for source in tuple(self._caches) if group is None else group:
            if cache := self._caches.pop(source, None):
                cache.stop()
            self._synced.discard(source)

    def are_current(self, group: Sources) -> bool:
        """Whether every watch of the group has finished its first list.

        Raise if a watch is broken, since the cluster's health cannot be judged from stale objects.
        """
        for source in group:
            if problem := self._caches[source].problem:
                raise AgentError(f"cannot watch {source.kind.plural}: {problem}")
        synced = [source for source in group if self._caches[source].synced]
        self._synced.update(synced)
        return len(synced) == len(group)

    def cache(self, kind: Kind[Object]) -> Cache[Any] | None:
        """Return the cache that should store the reply to a write of that kind."""
        return next((cache for source, cache in self._caches.items() if source.kind is kind), None)

    def items(self, source: ObjectSet[T]) -> dict[str, T] | None:
        cache = self._caches[source]
        # A watch may break just after `are_current` has passed it. Use its last contents then, so that the
        # snapshot does not lack those objects.
        usable = source in self._synced or (cache.synced and not cache.problem)
        return cache.items() if usable else None

    def changes(self, source: ObjectSet[T]) -> tuple[list[tuple[T | None, T | None]], bool]:
        return self._caches[source].changes()

    def ask(self, part: str, request: Callable[[], Answer]) -> Answer:
        return request()

    def _changed(self, source: ObjectSet[Any]) -> None:
        if not (source.quiet and source in self._synced):
            self._wake()


class Lists:
    """Lists each source once, for agentctl. What cannot be read is left out, and named in `unread`."""

    def __init__(self, client: Client, known: Mapping[ObjectSet[Any], Iterable[Object]]) -> None:
        """The sources in `known` are not listed. The objects given for them are used instead."""
        # Why each part could not be read, by the plural of its kind or the name that was passed to `ask`.
        self.unread: dict[str, str] = {}
        self._client = client
        self._found: dict[ObjectSet[Any], dict[str, Any] | None] = {
            source: {each.key: each for each in objects} for source, objects in known.items()
        }

    def items(self, source: ObjectSet[T]) -> dict[str, T] | None:
        if source not in self._found:
            self._found[source] = self.ask(source.kind.plural, lambda: self._list(source))
        return self._found[source]

    def changes(self, source: ObjectSet[T]) -> tuple[list[tuple[T | None, T | None]], bool]:
        return [(None, each) for each in (self.items(source) or {}).values()], True

    def ask(self, part: str, request: Callable[[], Answer]) -> Answer | None:
        try:
            return request()
        except AgentError as error:
            self.unread[part] = error.cause
            return None

    def _list(self, source: ObjectSet[T]) -> dict[str, T]:
        # Any kind may be missing here: a cluster whose agents are older has no Freezes.
        with ignoring(404):
            found = self._client.list(source.kind, source.namespace, source.labels, source.fields)
            return {each.key: each for each in found}
        return {}
