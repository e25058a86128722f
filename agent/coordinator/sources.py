"""The objects that a snapshot is built from, and the two ways to read them: by watch, and by list."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from agent.api import decisions, history, kinds
from agent.api.errors import AgentError
from agent.api.kinds import Kind
from agent.api.meta import NAMESPACE, Object
from agent.kube.cache import Cache
from agent.kube.client import Client, ignoring
from agent.releases import system, workerconfig
from agent.rollout.cluster.writes import OURS
from agent.rollout.executor import bridge, clusterconfig

T = TypeVar("T", bound=Object)
T_co = TypeVar("T_co", bound=Object, covariant=True)
Answer = TypeVar("Answer")


@dataclass(frozen=True, eq=False)
class Source(Generic[T_co]):
    """Some objects of one kind. An empty namespace, selector or name stands for all, as in the API."""

    kind: Kind[T_co]
    namespace: str = ""
    labels: str = ""
    name: str = ""
    # Whether a cluster may lack the kind.
    optional: bool = False
    # Whether its changes are too frequent to be worth a decision each.
    quiet: bool = False

    @property
    def fields(self) -> str:
        return f"metadata.name={self.name}" if self.name else ""


def _selector(labels: dict[str, str]) -> str:
    return ",".join(f"{key}={value}" for key, value in labels.items())


UPGRADES = Source(kinds.UPGRADE)
FREEZES = Source(kinds.FREEZE)
DECISIONS = Source(kinds.DECISIONS, NAMESPACE, name=decisions.NAME)
HOSTS = Source(kinds.HOST, NAMESPACE)
NODES = Source(kinds.NODE)
DAEMON_SETS = Source(kinds.DAEMON_SET)
WORKER_CONFIGS = Source(kinds.CONFIG_MAP, workerconfig.NAMESPACE, _selector(bridge.COMPONENT_LABEL))
ROLES = Source(kinds.ROLE, labels=_selector(OURS))
ROLE_BINDINGS = Source(kinds.ROLE_BINDING, labels=_selector(OURS))
HISTORY = Source(kinds.HISTORY, NAMESPACE, name=history.NAME)
PODS = Source(kinds.POD)
BUDGETS = Source(kinds.BUDGET)
VOLUME_CLAIMS = Source(kinds.VOLUME_CLAIM)
VOLUMES = Source(kinds.VOLUME)
ATTACHMENTS = Source(kinds.ATTACHMENT)
REPLICA_SETS = Source(kinds.REPLICA_SET)
STATEFUL_SETS = Source(kinds.STATEFUL_SET)
CLUSTER_CONFIG = Source(kinds.CLUSTER_CONFIG, clusterconfig.NAMESPACE, name=clusterconfig.NAME, optional=True)
CHARTS = Source(kinds.CHART, clusterconfig.NAMESPACE, optional=True)
AUTOPILOT_PLAN = Source(kinds.AUTOPILOT_PLAN, name="autopilot", optional=True)
RANCHER_PLANS = Source(kinds.RANCHER_PLAN, optional=True)
STACK_DAEMON_SETS = Source(kinds.STACK_DAEMON_SET, system.NAMESPACE, system.STACK_SELECTOR)
STACK_DEPLOYMENTS = Source(kinds.STACK_DEPLOYMENT, system.NAMESPACE, system.STACK_SELECTOR)
LEADER_LEASES = (
    *(Source(kinds.LEASE, system.NAMESPACE, name=name, quiet=True) for name in system.ELECTED),
    Source(kinds.LEASE, "kube-node-lease", name=system.LEADER_LEASE, quiet=True),
)

Group = tuple[Source[Any], ...]

# The coordinator decides nothing until it has read these.
ALWAYS: Group = (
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
# It watches these always too, but goes on without them.
IF_ALLOWED: Group = (HISTORY,)
# It watches the other groups only while a run is unfinished or a slot is held.
WORKLOADS: Group = (PODS, BUDGETS, VOLUME_CLAIMS, VOLUMES, ATTACHMENTS, REPLICA_SETS, STATEFUL_SETS)
DURING_A_RUN: Group = (*WORKLOADS, CHARTS, AUTOPILOT_PLAN, RANCHER_PLANS)
# It watches the ClusterConfig during a run, and for as long as an Upgrade has a say in it.
CONFIG: Group = (CLUSTER_CONFIG,)
# What k0s runs for the cluster. These are not read where the control plane is hosted.
SYSTEM: Group = (STACK_DAEMON_SETS, STACK_DEPLOYMENTS, *LEADER_LEASES)


class Reader(Protocol):
    def items(self, source: Source[T]) -> dict[str, T] | None:
        """By `Object.key`. None if the source has not been read."""

    def changes(self, source: Source[T]) -> tuple[list[tuple[T | None, T | None]], bool]:
        """As `Cache.changes`."""

    def ask(self, part: str, request: Callable[[], Answer]) -> Answer | None:
        """Makes a request that is no source's. A reader that can do without that part gives None if it fails."""


class Watches:
    """Reads sources by watch, for the coordinator. It raises sooner than leave a part of the cluster out."""

    def __init__(self, client: Client, wake: Callable[[], None]) -> None:
        self._client, self._wake = client, wake
        self._caches: dict[Source[Any], Cache[Any]] = {}
        self._synced: set[Source[Any]] = set()

    def open(self, group: Group) -> None:
        for source in (each for each in group if each not in self._caches):
            wake = partial(self._changed, source)
            scope = (source.namespace, source.labels, source.fields)
            self._caches[source] = Cache(self._client, source.kind, wake, *scope, optional=source.optional)
            self._caches[source].start()

    def close(self, group: Group | None = None) -> None:
        """Ends the watches of that group, or else all."""
        for source in tuple(self._caches) if group is None else group:
            if cache := self._caches.pop(source, None):
                cache.stop()
            self._synced.discard(source)

    def are_current(self, group: Group) -> bool:
        """False while a first list is on its way. Raises if a watch is broken, since health would be guesswork."""
        for source in group:
            if problem := self._caches[source].problem:
                raise AgentError(f"cannot watch {source.kind.plural}: {problem}")
        synced = [source for source in group if self._caches[source].synced]
        self._synced.update(synced)
        return len(synced) == len(group)

    def cache(self, kind: Kind[Object]) -> Cache[Any] | None:
        """The cache that takes in the reply to a write of that kind."""
        return next((cache for source, cache in self._caches.items() if source.kind is kind), None)

    def items(self, source: Source[T]) -> dict[str, T] | None:
        cache = self._caches[source]
        # The snapshot may be built from a watch that broke just after `are_current`, but never without it.
        usable = source in self._synced or (cache.synced and not cache.problem)
        return cache.items() if usable else None

    def changes(self, source: Source[T]) -> tuple[list[tuple[T | None, T | None]], bool]:
        return self._caches[source].changes()

    def ask(self, part: str, request: Callable[[], Answer]) -> Answer:
        return request()

    def _changed(self, source: Source[Any]) -> None:
        if not (source.quiet and source in self._synced):
            self._wake()


class Lists:
    """Reads each source once, for agentctl. What cannot be read is left out, and named in `unread`."""

    def __init__(self, client: Client, known: Mapping[Source[Any], Iterable[Object]]) -> None:
        """The objects in `known` stand in for their sources, which are then not listed."""
        # By the plural of a kind, or the name of another part: why it could not be read.
        self.unread: dict[str, str] = {}
        self._client = client
        self._found: dict[Source[Any], dict[str, Any] | None] = {
            source: {each.key: each for each in objects} for source, objects in known.items()
        }

    def items(self, source: Source[T]) -> dict[str, T] | None:
        if source not in self._found:
            self._found[source] = self.ask(source.kind.plural, lambda: self._list(source))
        return self._found[source]

    def changes(self, source: Source[T]) -> tuple[list[tuple[T | None, T | None]], bool]:
        return [(None, each) for each in (self.items(source) or {}).values()], True

    def ask(self, part: str, request: Callable[[], Answer]) -> Answer | None:
        try:
            return request()
        except AgentError as error:
            self.unread[part] = error.cause
            return None

    def _list(self, source: Source[T]) -> dict[str, T]:
        # Any kind may be missing here: a cluster whose agents are older has no Freezes.
        with ignoring(404):
            found = self._client.list(source.kind, source.namespace, source.labels, source.fields)
            return {each.key: each for each in found}
        return {}
