"""Stand-ins for the API server, Kubernetes and the agents.

A write takes effect at once, and an evicted pod is Ready elsewhere at once. An agent does what its Host asks at once,
and succeeds unless its status shows that it would fail.
"""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from datetime import UTC, datetime
from itertools import product
from typing import Any

import msgspec
from msgspec.structs import replace

from agent.api import kinds
from agent.api.configpatch import changed_fields
from agent.api.core import ConfigMap, Node, StackStatus, StackWorkload
from agent.api.host import (
    DirectoryStatus,
    DrainHooks,
    Host,
    HostSpec,
    HostStatus,
    ImageList,
    ImageStatus,
    KeptStatus,
    OrderStatus,
    Outcome,
    Result,
    State,
    Step,
    StepStatus,
    Upkeep,
)
from agent.api.meta import Json, Metadata, to_json
from agent.api.profiles import profiles_in
from agent.api.upgrade import Drain, Upgrade
from agent.api.upgradekinds import FREEZE, UPGRADE
from agent.api.waits import Code, Wait
from agent.k0s.readers import BALANCER, EVERY_ENTRY, altered_entries, for_file, worker_entries
from agent.k0s.system import worker_config_name
from agent.k0s.workerconfig import as_changed, data_patch, derived, entry, missing
from agent.rollout.cluster.snapshot import Cluster, GateReading, Workloads
from agent.rollout.cluster.writes import Write
from agent.rollout.drain.fates import NodeDrain
from agent.rollout.executor.profiles import profile_of
from agent.rollout.executor.usergates import gates_to_read
from agent.rollout.forecast.budgets import lasting_budgets
from agent.rollout.intent.configs import dynamic_part, maintained, served_entries, served_profiles
from agent.rollout.system.parts import part_name, parts

# The field of the snapshot that holds each kind.
_BY_NAME = {
    UPGRADE.name: "upgrades",
    kinds.HOST.name: "hosts",
    kinds.NODE.name: "nodes",
    FREEZE.name: "freezes",
}
_BY_KEY = {kinds.ROLE.name: "roles", kinds.ROLE_BINDING.name: "role_bindings"}
_SINGLE = {kinds.LEASE.name: "lease", kinds.CLUSTER_CONFIG.name: "cluster_config"}
_LATER = datetime(9000, 1, 1, tzinfo=UTC)
_AT_REST = (State.IDLE, State.STAGING, State.BLOCKED, State.PREPARED, State.ROLLED_BACK)
_IN_A_TURN = (State.SWITCHING, State.VERIFYING, State.PROBATION)
# For each controller, the fields of k0s.yaml that its running k0s is known to have read.
Configs = Mapping[str, Json]


def with_upgrade(snapshot: Cluster, wanted: Upgrade) -> Cluster:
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


def with_gates_read(snapshot: Cluster, found: Iterable[GateReading]) -> Cluster:
    """Return the snapshot with a fresh reading of each gate.

    A gate in `found` keeps the result of that real reading, and any other gate is assumed to be open.
    """
    closed = {each.gate: each.closed for each in found}
    gates = gates_to_read(snapshot)
    if not gates:
        return snapshot
    readings = tuple(GateReading(gate, snapshot.turns_ended, closed.get(gate, "")) for gate in gates)
    return dataclasses.replace(snapshot, gate_readings=readings)


def with_profiles(snapshot: Cluster, change: Json) -> Cluster | None:
    """Return the snapshot as it would be once k0s has written a config change to the workers' ConfigMaps.

    Return None if the ConfigMaps already have the values.
    """
    minors = {snapshot.hosted, *(each.version.minor for each in snapshot.controllers if each.version)}
    own, entries, changed = profiles_in(change), worker_entries(change), {}
    names = {*own, *filter(None, map(profile_of, snapshot.members.values())), "default"} if entries else own
    for profile, minor in product(names, filter(None, minors)):
        config = snapshot.worker_configs.get(name := worker_config_name(profile, minor))
        served = served_profiles(config)
        wanted = own.get(profile, {}) | derived(as_changed(served, change), entries)
        if config is None or missing(served, wanted):
            data = config.data if config else {}
            changed[name] = ConfigMap(Metadata(name), _merged(data, data_patch(data, wanted)))
    return (
        dataclasses.replace(snapshot, worker_configs=snapshot.worker_configs | changed) if changed else None
    )


def changing_profiles(change: Json, snapshot: Cluster, configs: Configs) -> set[str]:
    """Return the worker profiles whose workers the config change would restart."""
    found = {
        name
        for name, values in profiles_in(change).items()
        if any(missing(served_profiles(each), values) for each in maintained(name, snapshot))
    }
    altered = _altered_entries(change, snapshot, configs)
    for name, served in served_entries([EVERY_ENTRY] if altered else [], snapshot).items():
        balanced = entry(served, BALANCER) or entry(as_changed(served, change), BALANCER)
        if balanced or altered != {BALANCER}:
            found.add(name)
    return found


def _altered_entries(change: Json, snapshot: Cluster, configs: Configs) -> set[str]:
    """Return the settings in the workers' ConfigMaps that would really change, given the config that k0s has now."""
    live, config = dynamic_part(change, snapshot), snapshot.cluster_config
    altered = altered_entries(live, config.spec if config else None)
    for member in snapshot.controllers:
        in_file = altered_entries(file_change(member.host, change), configs.get(member.name))
        altered |= in_file - worker_entries(live)
    return altered


def with_work_finished(snapshot: Cluster, waits: Iterable[Wait], policy: Drain) -> Cluster | None:
    """Return the snapshot as it would be once the pods that the run waits for have ended, or None if there
    are none.
    """
    hosts = {wait.host for wait in waits if wait.code == Code.RUNNING_WORK}
    drains = (NodeDrain(host, snapshot, policy, True, False, snapshot.now) for host in hosts)
    ending = {id(pod) for drain in drains for pod in drain.running_work}
    return (
        dataclasses.replace(snapshot, workloads=_with_pods_off_their_nodes(snapshot.workloads, ending))
        if ending
        else None
    )


def with_rollouts_finished(snapshot: Cluster) -> Cluster:
    """Return the snapshot as it would be once the rollouts of system pods in which no pod is stuck have ended."""
    moving = {
        part.name
        for part in parts(snapshot, {})
        if (part.progress.unfinished or part.progress.replacing) and not part.progress.stuck
    }

    def finished(kind: str, workload: StackWorkload) -> StackWorkload:
        if part_name(kind, workload) not in moving:
            return workload
        nodes, replicas = workload.status.desired_number_scheduled, workload.spec.replicas
        status = StackStatus(
            observed_generation=workload.metadata.generation,
            desired_number_scheduled=nodes,
            updated_number_scheduled=nodes,
            number_available=nodes,
            replicas=replicas,
            updated_replicas=replicas,
            available_replicas=replicas,
        )
        return replace(workload, status=status)

    system = dataclasses.replace(
        snapshot.system,
        daemon_sets=tuple(finished("DaemonSet", each) for each in snapshot.system.daemon_sets),
        deployments=tuple(finished("Deployment", each) for each in snapshot.system.deployments),
    )
    return dataclasses.replace(snapshot, system=system)


def written(snapshot: Cluster, writes: list[Write]) -> Cluster:
    """Return the snapshot with the writes applied. If they change nothing, the same object is returned."""
    changed = _single_objects(snapshot, writes) | _collections(snapshot, writes)
    if locks := {write.key: write for write in writes if write.kind is kinds.DAEMON_SET}:
        # kured keeps its lock on its DaemonSet, and no turn begins until the coordinator holds it.
        due = ((each, locks.get(f"{kinds.DAEMON_SET.name} {each.key}")) for each in snapshot.daemon_sets)
        changed["daemon_sets"] = tuple(_patched(each, write) if write else each for each, write in due)
    if workloads := _drained(snapshot, [write for write in writes if write.kind is kinds.POD]):
        changed["workloads"] = workloads
    return dataclasses.replace(snapshot, **changed) if changed else snapshot


def _single_objects(snapshot: Cluster, writes: list[Write]) -> dict[str, Any]:
    """Return the new value of each field of the snapshot that holds one object, if the writes change it."""
    changed = {}
    for write in writes:
        field = "decisions" if write.kind is kinds.DECISIONS else _SINGLE.get(write.kind.name)
        if field and (new := _patched(getattr(snapshot, field), write)) != getattr(snapshot, field):
            changed[field] = new
    return changed


def _collections(snapshot: Cluster, writes: list[Write]) -> dict[str, Any]:
    """Return the new value of each field of the snapshot that holds a dict of objects, if the writes change it."""
    changed: dict[str, Any] = {}
    for write in writes:
        kind = write.kind.name
        if not (field := _BY_NAME.get(kind) or _BY_KEY.get(kind)):
            continue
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
    return changed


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


def _drained(snapshot: Cluster, removals: list[Write]) -> Workloads | None:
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
        or (verb and (pod.status.phase == "Pending" or not lasting_budgets(pod, workloads)))
    }
    return _with_pods_off_their_nodes(workloads, leaving) if leaving else None


def _with_pods_off_their_nodes(workloads: Workloads, leaving: set[int]) -> Workloads:
    """Return the workloads with some pods on no Node, as if replaced elsewhere. `leaving` has their Python `id()`."""
    moved = (
        replace(pod, spec=replace(pod.spec, node_name="")) if id(pod) in leaving else pod
        for pod in workloads.pods
    )
    return dataclasses.replace(workloads, pods=tuple(moved))


def file_change(host: Host, config: Json | None, current: Json | None = None) -> Json:
    """Return the part of a config change that goes into this host's k0s.yaml, whose spec is `current` if known."""
    machine = host.status.machine
    return for_file(config or {}, current) if machine and machine.dynamic_config else config or {}


def needs_reboot(host: Host, step: Step) -> bool:
    """Whether this step reboots the host. A host with later steps (`spares`) reboots only in the last."""
    return bool(step.reboot and not step.spares and step.reboot.due(host.status.upkeep or Upkeep()))


def needs_restart(host: Host, step: Step, configs: Configs, changing: Collection[str] = ()) -> bool:
    """Return whether the step would restart k0s on the host. `changing` names the worker profiles that the
    run alters.
    """
    upkeep = host.status.upkeep or Upkeep()
    if needs_reboot(host, step) or (step.restart and step.restart.due(upkeep)):
        return True
    if step.profiles and upkeep.profile in changing:
        return True
    change = file_change(host, step.config, configs.get(host.name))
    # If nothing is known of the host's k0s.yaml, assume that any change alters it, even one that only removes
    # fields.
    differs = changed_fields(configs.get(host.name, {}), change) or (change and host.name not in configs)
    return step.version not in ("", host.status.version) or bool(differs)


def reported_status(host: Host, configs: Configs, changing: Collection[str] = ()) -> HostStatus:
    """Return the status that the host's agent would report for its current spec, before any restart."""
    step, status = host.spec.step, host.status
    if status.agent is None or status.phase not in _AT_REST:
        return status
    status = _with_side_work_done(host.spec, _with_directories_ready(host.spec, status))
    if step is None or _has_answered(status, step):
        return status
    report = StepStatus(step.hash, step.version)
    restarts = needs_restart(host, step, configs, changing)
    if wait := _unsupported(status, step) or _obstacle(status, step, restarts):
        return replace(status, phase=State.BLOCKED, wait=wait, step=report)
    phase = State.PREPARED if restarts else State.IDLE
    return replace(status, phase=phase, wait=None, step=replace(report, done=not restarts))


def _with_directories_ready(spec: HostSpec, status: HostStatus) -> HostStatus:
    known = {(each.upgrade, each.hash): each for each in status.directories}
    wanted = ((each.upgrade, each.hash) for each in spec.directories)
    directories = tuple(known.get(each) or DirectoryStatus(*each, ready=True) for each in wanted)
    return status if directories == status.directories else replace(status, directories=directories)


def _with_side_work_done(spec: HostSpec, status: HostStatus) -> HostStatus:
    """Return the status once the host has listed and pulled the system images, and run its drain hooks."""
    if spec.images and (status.images is None or status.images.hash != spec.images.hash):
        status = replace(status, images=ImageStatus(spec.images.hash))
    if status.drain_hooks and status.drain_hooks.id != spec.draining:
        status = replace(status, drain_hooks=DrainHooks(spec.draining))
    step, listed = spec.step, status.image_list
    if step and spec.controller and (listed is None or listed.step != step.hash):
        status = replace(status, image_list=ImageList(step.hash))
    return status


def _has_answered(status: HostStatus, step: Step) -> bool:
    """Whether the host has given its final answer to this step: it is either ready for it, or Blocked."""
    if status.step is None or status.step.hash != step.hash:
        return False
    deferred = any(check.result is Result.DEFERRED for check in status.step.checks)
    return status.phase is State.BLOCKED or not (status.phase is State.STAGING or deferred)


def _unsupported(status: HostStatus, step: Step) -> Wait | None:
    able = status.agent.capabilities if status.agent else ()
    if able and (missing := [need for need in step.needs if need not in able]):
        reason = f"this agent cannot do {', '.join(missing)}"
        return Wait(Code.UNSUPPORTED, reason, "Upgrade k0s-agent on this host.")
    return None


def _obstacle(status: HostStatus, step: Step, restarts: bool) -> Wait | None:
    """Return the wait that would block this step, judging by what the host has already reported, or None."""
    wait, last = status.wait, status.step
    if not status.version:
        return wait or Wait(Code.K0S_DOWN, status.problem or "k0s is not running", "Start k0s there.")
    if status.phase is not State.BLOCKED or wait is None:
        return None
    if last is None or wait.code == Code.JOURNAL_FAULT:
        return wait
    # A step that changes the config may be the fix for these two checks, so their failures do not count.
    curable = ("config", "arguments") if step.config else ()
    failed = any(each.result is Result.FAIL and each.name not in curable for each in last.checks)
    return wait if failed and restarts and last.version == step.version else None


def has_turn(host: Host) -> bool:
    """Return whether the host is carrying out an order to restart, or has an order that it is ready to begin."""
    order, status = host.spec.order, host.status
    if order.closed or host.spec.step is None:
        return False
    return status.phase in _IN_A_TURN or (status.phase is State.PREPARED and order.id > status.journal)


def switched(host: Host) -> Host:
    """Return the Host as it would be after its turn has succeeded."""
    order, step, was = host.spec.order, host.spec.step, host.status
    assert step is not None
    version = step.version or was.version
    upkeep = was.upkeep and replace(was.upkeep, started=_LATER, certificates_expire=_LATER)
    if upkeep and needs_reboot(host, step):
        upkeep = replace(upkeep, booted=_LATER, reboot_needed="")
    status = replace(
        was,
        phase=State.IDLE,
        wait=None,
        version=version,
        healthy=True,
        problem="",
        step=StepStatus(step.hash, step.version, done=True),
        order=OrderStatus(order.id, Outcome.SUCCEEDED, order.step),
        journal=order.id,
        upkeep=upkeep,
        kept=KeptStatus(was.version) if was.version not in ("", version) else was.kept,
    )
    return replace(host, status=status)


def with_kubelet(node: Node, version: str) -> Node:
    """Return the Node as it would be when it is Ready and runs the kubelet of this k0s version."""
    info = replace(node.status.node_info, kubelet_version=version)
    conditions = tuple(
        replace(each, status="True") if each.type == "Ready" else each for each in node.status.conditions
    )
    return replace(node, status=replace(node.status, node_info=info, conditions=conditions))
