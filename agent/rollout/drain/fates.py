"""What a host's turn does to each pod on its Node. The drain and the forecast both act on `fate_of`."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from functools import cached_property

from agent.api.core import Node, Pod
from agent.api.slots import Slot, node_mark
from agent.api.units import some
from agent.api.upgrade import Drain
from agent.rollout.cluster.snapshot import Snapshot
from agent.rollout.drain import placement
from agent.rollout.drain.pods import (
    STUCK_AFTER,
    blocking_budgets,
    covering_budgets,
    holds_only_copy,
    volumes_of,
)


class Action(StrEnum):
    STAY = "Stay"
    # The turn waits, with the Node cordoned, until the pod has ended by itself.
    WAIT = "Wait"
    EVICT = "Evict"
    # The pod is down until its Node is back, so it runs for as long as the drain allows.
    EVICT_LAST = "EvictLast"
    # The turn cannot go on until something changes.
    HOLD = "Hold"


class Cause(StrEnum):
    NODE_BOUND = "NodeBound"
    JOB = "Job"
    WAIT_FOR = "WaitFor"
    RUNS_ONCE = "RunsOnce"
    NOT_STARTED = "NotStarted"
    NO_DRAIN = "NoDrain"
    ONLY_NODE = "OnlyNode"
    NO_OWNER = "NoOwner"
    NOT_SELECTED = "NotSelected"
    IGNORES_CORDON = "IgnoresCordon"
    BROKEN = "Broken"
    TERMINATING = "Terminating"
    ONLY_COPY = "OnlyCopy"
    NO_OTHER_NODE = "NoOtherNode"
    NO_NODE = "NoNode"
    RELABELLED = "Relabelled"
    EMPTY_DIR = "EmptyDir"
    BUDGET = "Budget"
    MOVABLE = "Movable"


EVICTIONS = (Action.EVICT, Action.EVICT_LAST)
# The causes for which a pod stays in order to keep it alive.
_SPARED = (Cause.JOB, Cause.WAIT_FOR, Cause.RUNS_ONCE, Cause.ONLY_COPY, Cause.NO_NODE)


@dataclass(frozen=True)
class Fate:
    pod: Pod
    action: Action
    cause: Cause
    # With NO_OTHER_NODE: what keeps the Nodes that suit the pod out of service, if there are any.
    obstacle: str | None = None


@dataclass(frozen=True)
class NodeDrain:
    """One host's turn, as its pods experience it."""

    host: str
    snapshot: Snapshot
    policy: Drain
    # Containers outlive a restart of k0s. They stop at a reboot, and when containerd goes back a major version.
    containers_stop: bool
    # A rollback waits for no pod.
    urgent: bool
    # When the host got its slot. If it has none yet, now.
    since: datetime
    # The hosts that get a slot in the same write as this host.
    granted: frozenset[str] = frozenset()
    # `DrainRecord.budgeted`, once the Node is cordoned.
    budgeted: tuple[str, ...] = ()

    @cached_property
    def fates(self) -> list[Fate]:
        """Sorted by pod. Pods that have ended and are not being deleted have none."""
        pods = sorted(self.snapshot.workloads.by_node.get(self.host, ()), key=lambda pod: pod.key)
        # An evicted pod ends first, and is deleted once the kubelet has let go of its volumes.
        return [fate_of(pod, self) for pod in pods if not pod.ended or pod.metadata.deletion_timestamp]

    def is_in_turn(self, node: Node) -> bool:
        """Whether a run is taking that Node down. A Node that is uncordoned again takes pods, slot or no slot."""
        slot = self._slots.get(node.name)
        return node.name in self.granted or (slot is not None and node_mark(node) < slot.closed)

    @cached_property
    def _slots(self) -> dict[str, Slot]:
        return {slot.host: slot for slot in self.snapshot.ledger.slots}

    def pods(self, *actions: Action) -> list[Pod]:
        return [fate.pod for fate in self.fates if fate.action in actions]

    @cached_property
    def running_work(self) -> list[Pod]:
        """The pods that the turn must let finish."""
        return self.pods(Action.WAIT) if self.containers_stop else []

    @property
    def stopped_work(self) -> list[Pod]:
        """The pods that stay and are stopped with their containers, apart from those that belong to the Node."""
        return [fate.pod for fate in self.fates if self.stops(fate) and fate.cause is not Cause.NODE_BOUND]

    def stops(self, fate: Fate) -> bool:
        """Whether the pod stays on the Node, and the turn stops its containers there."""
        return fate.action is Action.STAY and (self.containers_stop or fate.cause is Cause.RELABELLED)


def is_drained(policy: Drain, snapshot: Snapshot) -> bool:
    """Whether Nodes are drained at all. The pods of a cluster's only Node have nowhere to go."""
    return policy.enabled and (len(snapshot.nodes) > 1 or policy.only_node)


def fate_of(pod: Pod, drain: NodeDrain) -> Fate:
    """The first rule that applies decides. A pod that no rule spares is evicted."""
    ruled = (fate for rule in _RULES if (fate := rule(pod, drain)))
    fate = next(ruled, None) or Fate(pod, Action.EVICT, Cause.MOVABLE)
    if fate.action in EVICTIONS and fate.cause is not Cause.TERMINATING:
        return _forbidden_eviction(pod, drain) or fate
    return _rejected_by_kubelet(fate, drain) if fate.action is Action.STAY else fate


def _rejected_by_kubelet(fate: Fate, drain: NodeDrain) -> Fate:
    """A kubelet that starts admits its pods anew, and kills those whose selector its Node no longer matches."""
    node = drain.snapshot.nodes.get(drain.host)
    if node is None or fate.cause is Cause.NODE_BOUND or placement.selects(fate.pod, node):
        return fate
    holds = fate.cause in _SPARED and fate.pod.ready and drain.policy.enabled and not drain.urgent
    return Fate(fate.pod, Action.HOLD if holds else Action.STAY, Cause.RELABELLED)


def kind_of_work(pod: Pod, policy: Drain) -> Cause | None:
    """Why the pod is expected to end by itself. None for a pod that serves until it is told to stop."""
    if policy.wait_for and policy.wait_for.matches(pod.metadata.labels):
        return Cause.WAIT_FOR
    if pod.owner and pod.owner.kind == "Job":
        return Cause.JOB
    return None if pod.spec.restart_policy == "Always" else Cause.RUNS_ONCE


def lineage(pod: Pod) -> str:
    """The uid that a pod shares with its replacement, or its own if it has no owner."""
    return pod.owner.uid if pod.owner else pod.metadata.uid


def _belongs_to_node(pod: Pod, drain: NodeDrain) -> Fate | None:
    # A static pod's owner is the Node itself.
    bound = pod.owner and pod.owner.kind in ("DaemonSet", "Node")
    return Fate(pod, Action.STAY, Cause.NODE_BOUND) if bound else None


def _stuck_terminating(pod: Pod, drain: NodeDrain) -> Fate | None:
    gone_by = pod.metadata.deletion_timestamp
    return Fate(pod, Action.STAY, Cause.BROKEN) if gone_by and gone_by + STUCK_AFTER <= drain.since else None


def _runs_to_completion(pod: Pod, drain: NodeDrain) -> Fate | None:
    work = kind_of_work(pod, drain.policy)
    if work is None or pod.ended or drain.policy.force:
        return None
    if not drain.containers_stop:
        return Fate(pod, Action.STAY, work)
    # A budget shows that the pod's operator expects evictions, and decides when one is safe.
    if work is Cause.RUNS_ONCE and _has_budget(pod, drain):
        return None
    # A pod that cannot pull its image would never end, and an eviction would count against its Job.
    if pod.status.phase == "Pending" and pod.failure:
        return Fate(pod, Action.STAY, Cause.NOT_STARTED)
    return Fate(pod, Action.WAIT if _waits_for(work, drain) else Action.STAY, work)


def _waits_for(work: Cause, drain: NodeDrain) -> bool:
    """With the drain turned off, only the pods that the spec names are waited for."""
    return not drain.urgent and (drain.policy.enabled or work is Cause.WAIT_FOR)


def _has_budget(pod: Pod, drain: NodeDrain) -> bool:
    return lineage(pod) in drain.budgeted or bool(covering_budgets(pod, drain.snapshot.workloads))


def _outside_the_drain(pod: Pod, drain: NodeDrain) -> Fate | None:
    policy = drain.policy
    if not is_drained(policy, drain.snapshot):
        return Fate(pod, Action.STAY, Cause.ONLY_NODE if policy.enabled else Cause.NO_DRAIN)
    if not (pod.owner or policy.force or kind_of_work(pod, policy)):
        return Fate(pod, Action.STAY, Cause.NO_OWNER)
    if policy.pod_selector and not policy.pod_selector.matches(pod.metadata.labels):
        return Fate(pod, Action.STAY, Cause.NOT_SELECTED)
    return None


def _came_despite_cordon(pod: Pod, drain: NodeDrain) -> Fate | None:
    """Such a pod would come again after each eviction."""
    created = pod.metadata.creation_timestamp
    came = pod.ignores_cordon and created and created > drain.since
    return Fate(pod, Action.STAY, Cause.IGNORES_CORDON) if came else None


def _terminating(pod: Pod, drain: NodeDrain) -> Fate | None:
    return Fate(pod, Action.EVICT, Cause.TERMINATING) if pod.metadata.deletion_timestamp else None


def _broken(pod: Pod, drain: NodeDrain) -> Fate | None:
    """A pod that is broken already loses nothing by staying, so its budget never holds a run up."""
    broken = not pod.ready and pod.status.phase == "Running"
    return Fate(pod, Action.STAY, Cause.BROKEN) if broken and _budget_refuses(pod, drain) else None


def _budget_refuses(pod: Pod, drain: NodeDrain) -> bool:
    return not drain.policy.disable_eviction and bool(blocking_budgets(pod, drain.snapshot.workloads))


def _unspared_work(pod: Pod, drain: NodeDrain) -> Fate | None:
    """Work gets this far only under `drain.force`, or with a disruption budget."""
    work = kind_of_work(pod, drain.policy)
    return Fate(pod, Action.EVICT, work) if work else None


def _only_copy(pod: Pod, drain: NodeDrain) -> Fate | None:
    spared = drain.policy.delete_empty_dir_data is None and holds_only_copy(pod, drain.snapshot)
    return Fate(pod, Action.STAY, Cause.ONLY_COPY) if spared else None


def _nowhere_to_go(pod: Pod, drain: NodeDrain) -> Fate | None:
    if pod.owner is None:
        return None
    volumes, obstacles = volumes_of(pod, drain.snapshot.workloads), []
    for node in drain.snapshot.nodes.values():
        if node.name != drain.host and placement.suits(node, pod, volumes):
            if not (obstacle := placement.out_of_service(node, pod, drain.is_in_turn(node))):
                return None
            obstacles.append(obstacle)
    if obstacles and drain.containers_stop and pod.ready and not drain.urgent:
        return Fate(pod, Action.HOLD, Cause.NO_OTHER_NODE, some(sorted(obstacles)))
    return _without_other_node(pod, drain)


def _without_other_node(pod: Pod, drain: NodeDrain) -> Fate:
    nodes = drain.snapshot.nodes
    own = nodes.get(drain.host)
    # After an eviction this pod would never run again, while the kubelet restarts a pod that stays.
    if own and (not placement.suits(own, pod) or placement.cordoned_by_others(own, pod)):
        return Fate(pod, Action.STAY, Cause.NO_NODE)
    # A cluster's only Node is drained only because `drain.onlyNode` asks for it.
    leaves = drain.containers_stop or len(nodes) == 1
    return Fate(pod, Action.EVICT_LAST if leaves else Action.STAY, Cause.NO_OTHER_NODE)


def _forbidden_eviction(pod: Pod, drain: NodeDrain) -> Fate | None:
    if drain.policy.delete_empty_dir_data is False and pod.has_empty_dir:
        return Fate(pod, Action.STAY if drain.urgent else Action.HOLD, Cause.EMPTY_DIR)
    return Fate(pod, Action.STAY, Cause.BUDGET) if drain.urgent and _budget_refuses(pod, drain) else None


_RULES: tuple[Callable[[Pod, NodeDrain], Fate | None], ...] = (
    _belongs_to_node,
    _stuck_terminating,
    _runs_to_completion,
    _outside_the_drain,
    _came_despite_cordon,
    _terminating,
    _broken,
    _unspared_work,
    _only_copy,
    _nowhere_to_go,
)
