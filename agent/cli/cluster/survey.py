"""Reads the snapshot for a preview, once and with GETs alone. What may not be read is left out, and named."""

from collections.abc import Callable
from typing import TypeVar

from agent.api import decisions, kinds
from agent.api.core import Lease
from agent.api.errors import AgentError
from agent.api.meta import NAMESPACE, Object
from agent.cli.cluster.access import Cluster
from agent.cli.output import now
from agent.kube.apiserver import served_minor
from agent.kube.client import ignoring
from agent.rollout.cluster.snapshot import Snapshot, Workloads
from agent.rollout.executor import clusterconfig

T = TypeVar("T")
Item = TypeVar("Item", bound=Object)


def survey(cluster: Cluster, workloads: bool = True) -> tuple[Snapshot, dict[str, str]]:
    """The snapshot, and why each part of it that is missing could not be read."""
    client = cluster.client
    unread: dict[str, str] = {}

    def optional(part: str, read: Callable[[], T]) -> T | None:
        try:
            return read()
        except AgentError as error:
            unread[part] = error.cause
            return None

    def listed(kind: kinds.Kind[Item]) -> tuple[Item, ...]:
        def read() -> list[Item]:
            # A cluster whose agents are older has no Freeze CRD.
            with ignoring(404):
                return client.list(kind)
            return []

        return tuple(optional(kind.plural, read) or ())

    def single(kind: kinds.Kind[Item], name: str, namespace: str = "") -> Item | None:
        return optional(kind.plural, lambda: client.get(kind, name, namespace))

    hosts = cluster.hosts()
    hosted = not any(host.spec.controller for host in hosts)
    snapshot = Snapshot(
        now(),
        Lease(),
        hosts={each.name: each for each in hosts},
        upgrades={each.name: each for each in cluster.upgrades()},
        nodes={each.name: each for each in listed(kinds.NODE)},
        hosted=optional("version", lambda: served_minor(client)) if hosted else None,
        workloads=Workloads(pods=listed(kinds.POD), budgets=listed(kinds.BUDGET))
        if workloads
        else Workloads(),
        cluster_config=single(kinds.CLUSTER_CONFIG, clusterconfig.NAME, clusterconfig.NAMESPACE),
        autopilot_plan=single(kinds.AUTOPILOT_PLAN, "autopilot"),
        freezes={each.name: each for each in listed(kinds.FREEZE)},
        decisions=single(kinds.DECISIONS, decisions.NAME, NAMESPACE),
    )
    return snapshot, unread
