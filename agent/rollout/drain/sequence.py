"""The steps between cordoning a Node and ordering its host to restart.

First the host's hooks run, then its pods leave, and then their volumes detach.
"""

from dataclasses import dataclass

from agent.api.core import Pod
from agent.api.host import Host
from agent.api.kinds import HOST, POD
from agent.api.slots import Slot
from agent.api.units import some
from agent.api.upgrade import Drain
from agent.api.waits import Code
from agent.rollout.cluster.snapshot import Member, Snapshot
from agent.rollout.cluster.writes import Write, patch, write_key
from agent.rollout.drain.fates import Action, Cause, NodeDrain, is_drained, kind_of_work
from agent.rollout.drain.pods import awaited, covering_budgets, describe, removals, still_attached

_KEEPS_EMPTY_DIR = (Action.HOLD, Cause.EMPTY_DIR)


@dataclass(frozen=True)
class Delay:
    """What a drain is still waiting for, with the writes that move it forward."""

    code: Code
    reason: str
    # What is left to do, for the message that reports a drain timeout.
    left: str
    # Has no full stop, because the timeout message continues the sentence.
    remedy: str
    writes: tuple[Write, ...] = ()


def drain_delay(slot: Slot, member: Member, drain: NodeDrain) -> Delay | None:
    """Return what must still happen before the host may be ordered to restart, or None if the drain is done."""
    if hooks := _hooks(slot, member.host):
        return hooks
    if member.node is None or not is_drained(drain.policy, drain.snapshot):
        return None
    return _pods(drain) or (_volumes(slot, drain.snapshot) if drain.policy.wait_for_volumes else None)


def _hooks(slot: Slot, host: Host) -> Delay | None:
    """Ask the host to run its `before-drain` hooks, and wait until it reports that they have ended for this slot.

    The request is not fenced by the slot's marks. That is safe, because a late request only runs hooks and
    cannot restart anything.
    """
    hooks = host.status.drain_hooks
    if hooks is None or hooks.id == host.spec.draining == slot.id:
        return None
    return Delay(
        Code.HOOK,
        "waiting for its before-drain hooks",
        "its before-drain hooks have not ended",
        "Run `agentctl status` there and look at the hooks, or raise drain.timeout",
        () if host.spec.draining == slot.id else (patch(HOST, host, {"spec": {"draining": slot.id}}),),
    )


def _next_to_leave(drain: NodeDrain) -> list[Pod]:
    """Return the pods to evict or wait for now.

    Pods with nowhere to go leave only after all others, so that a drain that fails has not taken them down.
    """
    first = awaited(drain.pods(Action.EVICT), drain.policy, drain.snapshot.now)
    last = drain.pods(Action.EVICT_LAST)
    # Among the pods with nowhere to go, evict first those whose disruption budget may still refuse.
    last = [pod for pod in last if covering_budgets(pod, drain.snapshot.workloads)] or last
    # A storage system such as Longhorn lets its own pod be evicted only after the pods that use its volumes
    # have left, so those pods must not wait for it.
    only_storage_left = all(kind_of_work(pod, drain.policy) is Cause.RUNS_ONCE for pod in first)
    return first + [pod for pod in last if not first or (only_storage_left and pod.claims)]


def _pods(drain: NodeDrain) -> Delay | None:
    snapshot, policy = drain.snapshot, drain.policy
    # Like `kubectl drain`, evict no pod at all if the drain cannot finish.
    if keeping := [fate.pod for fate in drain.fates if (fate.action, fate.cause) == _KEEPS_EMPTY_DIR]:
        left = f"{some(pod.key for pod in keeping)} would lose the data in an emptyDir"
        remedy = "Delete such pods yourself, leave them out with drain.podSelector, or set drain.deleteEmptyDirData"
        return Delay(Code.DRAINING, left, left, remedy)
    pods = _next_to_leave(drain)
    return _evicting(pods, snapshot, policy) if pods else None


def _evicting(pods: list[Pod], snapshot: Snapshot, policy: Drain) -> Delay:
    left = describe(pods, snapshot.workloads)
    remedy = "Make room for them on other Nodes, or relax their disruption budgets"
    if all(pod.metadata.deletion_timestamp for pod in pods):
        remedy = "If they do not end, look at their finalizers and the kubelet, or set drain.skipWaitForDeleteTimeout"
    refusals = (
        (pod, snapshot.refusals.get(write_key(POD, pod.metadata.namespace, pod.name))) for pod in pods
    )
    if refused := next((f"for {pod.key}, the API server says: {said}" for pod, said in refusals if said), ""):
        remedy = "Fix what the refusal names, move that pod yourself, or leave it out with drain.podSelector"
        reason = f"waiting for {left} to leave; {refused}"
        return Delay(Code.DRAINING, reason, f"{left}; {refused}", remedy, removals(pods, policy))
    return Delay(Code.DRAINING, f"waiting for {left} to leave", left, remedy, removals(pods, policy))


def _volumes(slot: Slot, snapshot: Snapshot) -> Delay | None:
    volumes = some(still_attached(slot, snapshot.workloads))
    if not volumes:
        return None
    remedy = (
        "Look at `kubectl get volumeattachments` and the CSI driver, or set drain.waitForVolumes to false"
    )
    reason = f"waiting for volume {volumes} to detach"
    return Delay(Code.VOLUMES, reason, f"volume {volumes} is attached", remedy)
