"""A simulated API server and Kubernetes. Writes take effect at once, and an evicted pod is Ready elsewhere at
once.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec.structs import replace

from agent.api import kinds
from agent.api.core import ConfigMap
from agent.api.meta import Json, Metadata, to_json
from agent.api.profiles import lacking
from agent.api.upgrade import Drain, Upgrade
from agent.api.waits import Code, Wait
from agent.k0s.workerconfig import config_map_name
from agent.rollout.cluster.snapshot import GateReading, Snapshot, Workloads
from agent.rollout.cluster.writes import Write
from agent.rollout.drain.fates import NodeDrain
from agent.rollout.drain.pods import blocking_budgets
from agent.rollout.executor.usergates import gates_to_read
from agent.rollout.intent.configs import KUBELET, served_profiles

# The field of the snapshot that holds each kind.
_BY_NAME = {
    kinds.UPGRADE.name: "upgrades",
    kinds.HOST.name: "hosts",
    kinds.NODE.name: "nodes",
    kinds.FREEZE.name: "freezes",
}
_BY_KEY = {kinds.ROLE.name: "roles", kinds.ROLE_BINDING.name: "role_bindings"}
_SINGLE = {kinds.LEASE.name: "lease", kinds.CLUSTER_CONFIG.name: "cluster_config"}


def with_upgrade(snapshot: Snapshot, wanted: Upgrade) -> Snapshot:
    """Return the snapshot as it would be after `agentctl apply`. An existing Upgrade keeps its status and
    requests.
    """
    stored = snapshot.upgrades.get(wanted.name)
    stored = stored or Upgrade(
        Metadata(wanted.name, uid=f"new {wanted.name}", creation_timestamp=snapshot.stamp)
    )
    # Give the edit a higher resource version than any other Upgrade has, so that it counts as the newest.
    versions = (each.metadata.resource_version for each in snapshot.upgrades.values())
    newest = max((int(each) for each in versions if each.isdecimal()), default=0)
    metadata = replace(
        stored.metadata,
        resource_version=str(newest + 1),
        generation=stored.metadata.generation + (stored.spec != wanted.spec),
        annotations=stored.metadata.annotations | wanted.metadata.annotations,
    )
    upgrade = replace(stored, metadata=metadata, spec=wanted.spec)
    return dataclasses.replace(snapshot, upgrades=snapshot.upgrades | {wanted.name: upgrade})


def with_gates_read(snapshot: Snapshot, found: Iterable[GateReading]) -> Snapshot:
    """Return the snapshot with a fresh reading of each gate.

    A gate in `found` keeps the result of that real reading, and any other gate is assumed to be open.
    """
    closed = {each.gate: each.closed for each in found}
    gates = gates_to_read(snapshot)
    if not gates:
        return snapshot
    readings = tuple(GateReading(gate, snapshot.turns_ended, closed.get(gate, "")) for gate in gates)
    return dataclasses.replace(snapshot, gate_readings=readings)


def with_profiles(snapshot: Snapshot, profiles: Json) -> Snapshot | None:
    """Return the snapshot as it would be once k0s has written these worker profiles to the kubelets' ConfigMaps.

    Return None if the ConfigMaps already have the values.
    """
    minors = {snapshot.hosted, *(each.version.minor for each in snapshot.controllers if each.version)}
    wanted = {config_map_name(name, minor): profiles[name] for name in profiles for minor in minors if minor}
    changed = {
        name: ConfigMap(Metadata(name), {KUBELET: msgspec.json.encode(values).decode()})
        for name, values in wanted.items()
        if lacking(served_profiles(snapshot.worker_configs.get(name)), values)
    }
    return (
        dataclasses.replace(snapshot, worker_configs=snapshot.worker_configs | changed) if changed else None
    )


def with_work_finished(snapshot: Snapshot, waits: Iterable[Wait], policy: Drain) -> Snapshot | None:
    """Return the snapshot as it would be once the pods that the run waits for have ended, or None if there
    are none.
    """
    hosts = {wait.host for wait in waits if wait.code == Code.RUNNING_WORK}
    drains = (NodeDrain(host, snapshot, policy, True, False, snapshot.now) for host in hosts)
    ending = {id(pod) for drain in drains for pod in drain.running_work}
    return dataclasses.replace(snapshot, workloads=_moved(snapshot.workloads, ending)) if ending else None


def written(snapshot: Snapshot, writes: list[Write]) -> Snapshot:
    """Return the snapshot with the writes applied. If they change nothing, the same object is returned."""
    changed: dict[str, Any] = {}
    for write in writes:
        kind = write.kind.name
        if field := "decisions" if write.kind is kinds.DECISIONS else _SINGLE.get(kind):
            if (new := _patched(getattr(snapshot, field), write)) != getattr(snapshot, field):
                changed[field] = new
        elif field := _BY_NAME.get(kind) or _BY_KEY.get(kind):
            key = write.name if kind in _BY_NAME else f"{write.namespace}/{write.name}"
            old = getattr(snapshot, field).get(key)
            new = None if write.verb == "delete" else _patched(old, write)
            if new == old:
                continue
            if field not in changed:
                changed[field] = dict(getattr(snapshot, field))
            if new is None:
                del changed[field][key]
            else:
                changed[field][key] = new
    if locks := {write.key: write for write in writes if write.kind is kinds.DAEMON_SET}:
        # kured keeps its lock on its DaemonSet, and no turn begins until the coordinator holds it.
        due = ((each, locks.get(f"{kinds.DAEMON_SET.name} {each.key}")) for each in snapshot.daemon_sets)
        changed["daemon_sets"] = tuple(_patched(each, write) if write else each for each, write in due)
    if workloads := _drained(snapshot, [write for write in writes if write.kind is kinds.POD]):
        changed["workloads"] = workloads
    return dataclasses.replace(snapshot, **changed) if changed else snapshot


def _patched(old: object, write: Write) -> object:
    start = to_json(old) if old else {"metadata": {"namespace": write.namespace}}
    return msgspec.convert(_merged(start, write.body), write.kind.type)


def _merged(old: object, patch: Json) -> Json:
    new = dict(old) if isinstance(old, dict) else {}
    for key, value in patch.items():
        if value is None:
            new.pop(key, None)
        else:
            new[key] = _merged(new.get(key), value) if isinstance(value, dict) else value
    return new


def _drained(snapshot: Snapshot, removals: list[Write]) -> Workloads | None:
    """Return the workloads after these evictions and deletions, or None if no pod leaves its Node.

    A pod that leaves is given no Node, and still counts towards its owner's pods.
    """
    workloads, verbs = snapshot.workloads, {(each.namespace, each.name): each.verb for each in removals}
    cordoned = (workloads.by_node.get(slot.host, ()) for slot in snapshot.ledger.slots)
    leaving = {
        id(pod)
        for pods in cordoned
        for pod in pods
        if pod.metadata.deletion_timestamp
        or (verb := verbs.get((pod.metadata.namespace, pod.name))) == "delete"
        # The API server evicts a Pending pod regardless of its disruption budgets.
        or (verb and (pod.status.phase == "Pending" or not blocking_budgets(pod, workloads)))
    }
    return _moved(workloads, leaving) if leaving else None


def _moved(workloads: Workloads, leaving: set[int]) -> Workloads:
    moved = (
        replace(pod, spec=replace(pod.spec, node_name="")) if id(pod) in leaving else pod
        for pod in workloads.pods
    )
    return dataclasses.replace(workloads, pods=tuple(moved))
