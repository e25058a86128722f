"""Which pods must leave a Node, and whether their owners have recovered afterwards."""

import math
from datetime import datetime, timedelta

from agent.api.core import Node, Pod
from agent.api.slots import Slot, Workload
from agent.api.units import seconds, some
from agent.api.upgrade import Drain
from agent.rollout.cluster.snapshot import Snapshot, Workloads
from agent.rollout.cluster.writes import Write, delete_pod, evict
from agent.rollout.drain.placement import why_homeless

# Their pods belong to the Node. A static pod's owner is the Node itself.
_STAYING = ("DaemonSet", "Node")
# Owners whose wanted count is known. Others, such as Jobs, owe no pod.
_COUNTED = ("ReplicaSet", "StatefulSet", "DaemonSet")
# How long past its own deadline a pod must have been terminating, when the slot opened, to count as broken.
_STUCK = timedelta(seconds=30)


def is_drained(drain: Drain, snapshot: Snapshot) -> bool:
    """Whether Nodes are drained at all. The pods of a cluster's only Node have nowhere to go."""
    return drain.enabled and (len(snapshot.nodes) > 1 or drain.only_node)


def slot_if_now(host: str, snapshot: Snapshot) -> Slot:
    """To ask what a drain would do, were it to begin now."""
    return Slot(host, 0, "", "", "", snapshot.now, True, 0, 0, 0)


def pods_to_move(slot: Slot, drain: Drain, workloads: Workloads) -> list[Pod]:
    def moves(pod: Pod) -> bool:
        # An evicted pod ends first, and is deleted once the kubelet has let go of its volumes.
        if pod.status.phase in ("Succeeded", "Failed") and not pod.metadata.deletion_timestamp:
            return False
        if pod.owner.kind in _STAYING if pod.owner else not drain.force:
            return False
        if drain.pod_selector and not drain.pod_selector.matches(pod.metadata.labels):
            return False
        if pod.ignores_cordon and (created := pod.metadata.creation_timestamp) and created > slot.since:
            # It came in spite of the cordon, and would come again after each eviction.
            return False
        # A pod that was broken already loses nothing by staying, so it never holds a run up.
        if gone_by := pod.metadata.deletion_timestamp:
            return gone_by + _STUCK > slot.since
        if drain.disable_eviction:
            return True
        return pod.ready or pod.status.phase != "Running" or not blocking_budgets(pod, workloads)

    return sorted(filter(moves, workloads.by_node.get(slot.host, ())), key=lambda pod: pod.key)


def awaited(pods: list[Pod], drain: Drain, now: datetime) -> list[Pod]:
    """Less those that have been terminating for longer than the spec cares to wait."""
    if drain.skip_wait_for_delete_timeout is None:
        return pods
    given_up = now - timedelta(seconds=seconds(drain.skip_wait_for_delete_timeout))
    return [pod for pod in pods if (pod.metadata.deletion_timestamp or now) > given_up]


def keeping_data(pods: list[Pod], drain: Drain) -> list[Pod]:
    """Those that may not leave, since their emptyDir would go with them."""
    if drain.delete_empty_dir_data is not False:
        return []
    living = (pod for pod in pods if not pod.metadata.deletion_timestamp)
    return [pod for pod in living if any(volume.empty_dir is not None for volume in pod.spec.volumes)]


def homeless(pods: list[Pod], nodes: dict[str, Node]) -> list[str]:
    """Those that work now and whose replacement no Node would take, this one included, each with the reason."""
    working = (pod for pod in pods if pod.ready and pod.owner)
    return [f"{pod.key} ({why})" for pod in working if (why := why_homeless(pod, nodes.values()))]


def removals(pods: list[Pod], drain: Drain) -> tuple[Write, ...]:
    grace = math.ceil(seconds(drain.grace_period)) if drain.grace_period else None
    remove = delete_pod if drain.disable_eviction else evict
    return tuple(remove(pod, grace) for pod in pods if not pod.metadata.deletion_timestamp)


def still_attached(slot: Slot, workloads: Workloads) -> list[str]:
    """The volumes on a drained Node that no pod there uses. Until they detach, their pods cannot start."""
    claims = (workloads.claims.get(key) for pod in workloads.by_node.get(slot.host, ()) for key in pod.claims)
    staying = {claim.spec.volume_name for claim in claims if claim}
    attached = set()
    for each in workloads.attachments:
        stuck = (deleted := each.metadata.deletion_timestamp) is not None and deleted + _STUCK <= slot.since
        if each.spec.node_name == slot.host and not stuck:
            attached.add(each.spec.source.persistent_volume_name)
    # An attachment for a pod's inline volume names none, and cannot be told from that of a pod that stays.
    return sorted(attached - staying - {""})


def blocking_budgets(pod: Pod, workloads: Workloads) -> list[str]:
    covering = [
        budget
        for budget in workloads.budgets
        if budget.metadata.namespace == pod.metadata.namespace
        and budget.spec.selector is not None
        and budget.spec.selector.matches(pod.metadata.labels)
    ]
    # The API server evicts no pod that two budgets cover.
    return [each.name for each in covering if len(covering) > 1 or each.status.disruptions_allowed < 1]


def describe(pods: list[Pod], workloads: Workloads) -> str:
    def one(pod: Pod) -> str:
        if pod.metadata.deletion_timestamp:
            return f"{pod.key} (terminating)"
        budgets = blocking_budgets(pod, workloads)
        return f"{pod.key} (held by disruption budget {' and '.join(budgets)})" if budgets else pod.key

    return some(map(one, pods))


def workloads_on(node: str, workloads: Workloads) -> tuple[Workload, ...]:
    found = {}
    for pod in workloads.by_node.get(node, ()):
        if pod.ready and (owner := pod.owner) and owner.kind in _COUNTED:
            ready = _ready(owner.kind, owner.uid, node, workloads)
            found[owner.uid] = Workload(
                owner.kind, f"{pod.metadata.namespace}/{owner.name}", owner.uid, ready
            )
    return tuple(found[uid] for uid in sorted(found))


def missing(before: tuple[Workload, ...], node: str, workloads: Workloads) -> list[str]:
    """The owners that are less ready than they were, unless they were scaled down or deleted meanwhile."""
    short = []
    for workload in before:
        owner = workloads.owners.get(workload.uid)
        wanted = min(workload.ready, owner.spec.replicas) if owner else 0
        if workload.kind == "DaemonSet" and not _pods_of(workload.uid, node, workloads):
            # Nothing evicts a DaemonSet's pod, so its owner has stopped wanting one here.
            continue
        if (ready := _ready(workload.kind, workload.uid, node, workloads)) < wanted:
            why = _why_not_ready(workload.uid, node if workload.kind == "DaemonSet" else None, workloads)
            short.append(f"{workload.kind} {workload.name} ({ready} of {wanted} Ready{why})")
    return short


def _why_not_ready(uid: str, node: str | None, workloads: Workloads) -> str:
    pods = workloads.unready if node is None else workloads.by_node.get(node, ())
    theirs = (pod for pod in pods if not pod.ready and (owner := pod.owner) and owner.uid == uid)
    return next(
        (f"; {pod.name}: {why[:300]}" for pod in theirs if (why := pod.unscheduled or pod.failure)), ""
    )


def _pods_of(uid: str, node: str, workloads: Workloads) -> list[Pod]:
    return [pod for pod in workloads.by_node.get(node, ()) if (owner := pod.owner) and owner.uid == uid]


def _ready(kind: str, uid: str, node: str, workloads: Workloads) -> int:
    if kind == "DaemonSet":
        return sum(pod.ready for pod in _pods_of(uid, node, workloads))
    return workloads.ready_by_owner[uid]
