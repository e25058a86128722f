"""`agentctl purge`: removes everything that coordinators have created in a cluster. Every step is safe to repeat."""

import argparse
import sys
import time
from dataclasses import dataclass
from datetime import UTC, datetime

from agent.api import kinds
from agent.api.core import ConfigMap, Lease, LeaseSpec, Node
from agent.api.errors import AgentError, BadInput
from agent.api.kinds import Kind
from agent.api.meta import API_VERSION, GROUP, MANAGED_BY, MANAGER, NAMESPACE, Json, Object
from agent.api.slots import CORDON_ANNOTATION, LEASE_NAME, read_ledger
from agent.api.units import some
from agent.api.upgradekinds import FREEZE, UPGRADE
from agent.cli.cluster.access import connect
from agent.cli.output import confirm, note, say, say_json
from agent.coordinator.election import DURATION, RENEW_EVERY
from agent.k0s import system
from agent.k0s.version import Minor
from agent.kube.client import Client, ignoring
from agent.rollout.assign import tainting
from agent.rollout.cluster.neighbours import balancing_restored, kured_writes, scale_down_restored
from agent.rollout.cluster.snapshot import Cluster
from agent.rollout.system import widening

_OURS = f"{MANAGED_BY}={MANAGER}"
# An object that k0s has taken over carries k0s's stack label, and no longer belongs to the agent.
_OURS_ALONE = f"{_OURS},!k0s.k0sproject.io/stack"
_CRDS = tuple(f"{kind.plural}.{GROUP}" for kind in (UPGRADE, kinds.HOST, FREEZE))
_POLL = 0.5
_PATIENCE = 120


@dataclass(frozen=True)
class Purged:
    uncordoned: tuple[str, ...]
    # The worker config ConfigMaps that were left in place, because kubelets could not start without them.
    kept: tuple[str, ...]


def purge_command(args: argparse.Namespace) -> int:
    if not args.yes and not sys.stdin.isatty():
        raise BadInput("purging cannot be undone, and there is no terminal to ask on", "Give --yes.")
    with connect(args) as cluster:
        _refuse_if_in_use(cluster.client, args.force)
        if not args.yes:
            _confirm(cluster.described)
        purged = purge(cluster.client)
    if args.json:
        say_json(purged)
        return 0
    if purged.uncordoned:
        say(f"Uncordoned {some(purged.uncordoned)}.")
    if purged.kept:
        say(
            f"Kept {some(purged.kept)} in kube-system, and the Role to read them: kubelets need them to start.",
            "Bring every host to one minor version, then purge again.",
        )
    say(f"k0s-agent's {'other ' if purged.kept else ''}objects are gone from the cluster.")
    return 0


def _refuse_if_in_use(client: Client, force: bool) -> None:
    """Raise an error while a host may be restarting, unless `force` is set, or while a coordinator is running."""
    if not force and (holders := slot_holders(client)):
        raise AgentError(
            f"k0s may be restarting on {some(holders)}, whose turn has not ended",
            "Let the run finish, or `agentctl abort` it. If the agents are gone already, give --force.",
        )
    note("Checking that no coordinator is still running...")
    if holder := live_coordinator(client):
        raise AgentError(
            f"the coordinator on {holder} is still running, and would create the objects again",
            "Remove the agents first, with `k0s-agent uninstall` on every host.",
        )


def _confirm(cluster: str) -> None:
    confirm(
        f"Cluster: {cluster}",
        "This deletes every Upgrade and Freeze, the history, the CRDs, the namespace k0s-agent and the agent's Roles,",
        "and takes its labels, annotations and cordons off the Nodes.",
        "A DaemonSet that selects Nodes by a prepared.k0s-agent.dev label will lose its pods.",
        question="Go on?",
        otherwise="nothing was removed",
    )


def slot_holders(client: Client) -> list[str]:
    """Return the hosts that hold a slot, and so may be down now.

    Hosts with an open order count too, since the Lease that lists the slots may have been deleted.
    """
    lease = client.get(kinds.LEASE, LEASE_NAME, NAMESPACE)
    holders = {slot.host for slot in read_ledger(lease).slots} if lease else set()
    with ignoring(404):
        holders |= {host.name for host in client.list(kinds.HOST, NAMESPACE) if not host.spec.order.closed}
    return sorted(holders)


def live_coordinator(client: Client) -> str | None:
    """Return the identity of the running coordinator, or None if there is none.

    This waits for the Lease to change and does not trust its timestamps, since this machine's clock may be
    wrong.
    """
    first = _lease_spec(client)
    # A standby agent takes a free Lease at once, and a dead holder's Lease when it has expired.
    deadline = time.monotonic() + RENEW_EVERY + (DURATION if first.holder_identity else 0)
    while time.monotonic() < deadline:
        time.sleep(_POLL)
        if (latest := _lease_spec(client)) != first and latest.holder_identity:
            return latest.holder_identity
    return None


def _lease_spec(client: Client) -> LeaseSpec:
    lease = client.get(kinds.LEASE, LEASE_NAME, NAMESPACE)
    return lease.spec if lease else LeaseSpec()


def purge(client: Client) -> Purged:
    """Undo the agent's changes to Nodes and DaemonSets, and delete its objects, the CRDs and the namespace last."""
    nodes = client.list(kinds.NODE)
    for node in nodes:
        with ignoring(404):
            _clean(client, node)
    daemon_sets = tuple(client.list(kinds.DAEMON_SET))
    for write in kured_writes(Cluster(datetime.now(UTC), Lease(), daemon_sets=daemon_sets), wanted=False):
        client.patch(write.kind, write.name, write.body, write.namespace)
    for daemon_set in widening.to_restore(daemon_sets):
        _restore_max_unavailable(client, daemon_set.name)
    kept = _remove_worker_configs(client, nodes)
    for kind in (kinds.ROLE_BINDING, kinds.ROLE, kinds.LEASE, kinds.CONFIG_MAP):
        _delete_all(client, kind, NAMESPACE, labelSelector=_OURS)
    _delete_all(client, kinds.EVENT, "default", fieldSelector=f"involvedObject.apiVersion={API_VERSION}")

    # Deleting the CRDs deletes the Upgrades, Freezes and Hosts. A namespace that someone else created is
    # kept, since it may hold other objects.
    last = [(kinds.CRD, name) for name in _CRDS]
    namespace = client.get(kinds.NAMESPACE_KIND, NAMESPACE)
    if namespace and namespace.metadata.labels.get(MANAGED_BY) == MANAGER:
        last.append((kinds.NAMESPACE_KIND, NAMESPACE))
    _delete_and_wait(client, last)
    return Purged(tuple(node.name for node in nodes if CORDON_ANNOTATION in node.metadata.annotations), kept)


def _clean(client: Client, node: Node | None) -> None:
    """Remove the agent's labels, annotations, taint and cordon from the Node, reading it again after a conflict."""
    while node and (change := node_cleaning(node)):
        with ignoring(409):
            client.patch(kinds.NODE, node.name, change)
            return
        node = client.get(kinds.NODE, node.name)


def _restore_max_unavailable(client: Client, name: str) -> None:
    """Put back the maxUnavailable of one of k0s's DaemonSets, reading the DaemonSet again after a conflict."""
    while daemon_set := client.get(kinds.STACK_DAEMON_SET, name, system.NAMESPACE):
        with ignoring(409):
            client.patch(kinds.STACK_DAEMON_SET, name, widening.restoring(daemon_set).body, system.NAMESPACE)
            return


def node_cleaning(node: Node) -> Json:
    """Return the patch that removes the agent's labels, annotations, taint and cordon, or {} if the Node has none."""

    def removals(entries: dict[str, str]) -> Json:
        return {key: None for key in entries if "/" in key and f".{key.split('/')[0]}".endswith(f".{GROUP}")}

    labels = removals(node.metadata.labels) | balancing_restored(node)
    annotations = removals(node.metadata.annotations)
    spec = tainting(node, wanted=False)
    if not (labels or annotations or spec):
        return {}
    metadata: Json = {"labels": labels, "annotations": annotations | scale_down_restored(node)}
    if spec:
        metadata["resourceVersion"] = node.metadata.resource_version
    if CORDON_ANNOTATION in annotations:
        spec["unschedulable"] = None
    return {"metadata": metadata, **({"spec": spec} if spec else {})}


def needed_configs(ours: list[ConfigMap], nodes: list[Node]) -> tuple[str, ...]:
    """Return the agent's worker config ConfigMaps that some kubelet would fetch at its next start."""
    minors = {Minor.of(node.status.node_info.kubelet_version) for node in nodes}
    patterns = [system.worker_config_name("*", minor).split("*") for minor in minors if minor]
    return tuple(
        config.name
        for config in ours
        if any(config.name.startswith(start) and config.name.endswith(end) for start, end in patterns)
    )


def _remove_worker_configs(client: Client, nodes: list[Node]) -> tuple[str, ...]:
    """Delete the worker ConfigMaps that the agent created, and return the names of those that kubelets still need.

    The Role that lets kubelets read them is deleted only when none is left.
    """
    ours = client.list(kinds.CONFIG_MAP, system.NAMESPACE, labels=_OURS_ALONE)
    needed = needed_configs(ours, nodes)
    for config in ours:
        if config.name not in needed:
            with ignoring(404):
                client.delete(kinds.CONFIG_MAP, config.name, system.NAMESPACE)
    if not needed:
        for kind in (kinds.ROLE_BINDING, kinds.ROLE):
            _delete_all(client, kind, system.NAMESPACE, labelSelector=_OURS_ALONE)
    return needed


def _delete_all(client: Client, kind: Kind[Object], namespace: str, **selector: str) -> None:
    client.request("DELETE", kind.path(namespace), params=selector)


def _delete_and_wait(client: Client, objects: list[tuple[Kind[Object], str]]) -> None:
    for kind, name in objects:
        seen = client.get(kind, name)
        if seen and not seen.metadata.deletion_timestamp:
            with ignoring(404):
                client.delete(kind, name)
    deadline = time.monotonic() + _PATIENCE
    while left := [f"{kind.name} {name}" for kind, name in objects if client.get(kind, name)]:
        if time.monotonic() > deadline:
            raise AgentError(
                f"Kubernetes has not removed {some(left)} in {_PATIENCE}s",
                "Look for finalizers in `kubectl get -o yaml`, and for an agent that still runs on a controller.",
            )
        time.sleep(_POLL)
