"""Waits for running work, such as Jobs, to end before a turn that would stop its containers.

The Node is cordoned so that no new work arrives, but no hook runs and no pod is evicted. After
`drain.waitTimeout` the host gives back its slot, its permission to be down, so that other hosts can go first.
The `DrainRecord` on the Node lets another coordinator take over the wait.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta

import msgspec
from msgspec.structs import replace

from agent.api.core import Node
from agent.api.kinds import NODE
from agent.api.meta import Json
from agent.api.slots import (
    DRAIN_ANNOTATION,
    WORKLOADS_ANNOTATION,
    DrainRecord,
    Slot,
    node_drain_record,
    node_workloads,
)
from agent.api.units import seconds, some
from agent.api.waits import Code, Wait
from agent.rollout.cluster.snapshot import Member
from agent.rollout.cluster.writes import Write, patch
from agent.rollout.drain.fates import Cause, NodeDrain, kind_of_work, lineage
from agent.rollout.drain.pods import covering_budgets, workloads_on

# After its slot is given back, a Node stays schedulable for at least this long, however short
# `drain.waitTimeout` is.
_SHORTEST_REST = timedelta(minutes=1)
_REMEDY = "Let these pods finish, or delete them. To evict such pods, set drain.force."


@dataclass(frozen=True)
class GiveBack:
    """Tells the caller to close the slot without reporting a failure."""

    why: str


@dataclass(frozen=True)
class Postponement:
    """The delay of a host that gave its slot back and still has running work."""

    wait: Wait
    # When the host's Node may be cordoned again.
    until: datetime


def cordon_annotations(slot: Slot, node: Node, drain: NodeDrain) -> Json:
    """Return the annotations to write on the Node together with the cordon."""
    workloads = drain.snapshot.workloads
    pods = workloads.by_node.get(node.name, ())
    once = (pod for pod in pods if kind_of_work(pod, drain.policy) is Cause.RUNS_ONCE)
    record = DrainRecord(
        slot.step,
        budgeted=tuple(sorted({lineage(pod) for pod in once if covering_budgets(pod, workloads)})),
        waiting=bool(drain.running_work),
        given_back=node_drain_record(node, slot.step).given_back,
    )
    # Record the Ready counts only once the wait is over. A workload may lose pods during a long wait, and the
    # turn must not be blamed for that.
    ready = () if record.waiting else workloads_on(node.name, workloads)
    return {
        DRAIN_ANNOTATION: None if record == DrainRecord(slot.step) else _encoded(record),
        WORKLOADS_ANNOTATION: _encoded(ready),
    }


def await_work(slot: Slot, node: Node, drain: NodeDrain) -> Write | Wait | GiveBack | None:
    """Return the next action in the wait for running work on a cordoned Node, or None once the drain may go on."""
    record, now = node_drain_record(node, slot.step), drain.snapshot.now
    if record.given_back == slot.id:
        return GiveBack("its running work has not ended, so it gives its slot back")
    if not drain.running_work:
        return _end_wait(slot, node, record, drain) if record.waiting else None
    deadline = slot.since + _timeout(drain)
    # If someone has uncordoned the Node, they want it back in service, so the wait ends too.
    if now >= deadline or not node.spec.unschedulable:
        return _write(node, replace(record, given_back=slot.id))
    if not record.waiting:
        return _write(node, replace(record, waiting=True))
    # If the host has given a slot back before, the wait is overdue from the start, so that the run stays Stalled.
    overdue_at = deadline if record.given_back is None else slot.since
    return Wait(
        Code.RUNNING_WORK, f"waiting for {_named(drain)} to end", _REMEDY, slot.host, None, overdue_at
    )


def drain_began(slot: Slot, node: Node | None, drain: NodeDrain) -> datetime:
    """Return the time from which `drain.timeout` counts. The wait for running work is not part of it."""
    waited = node_drain_record(node, slot.step).waited if node else 0
    # A kubelet can write its Node's annotations, so clamp the number to the possible range.
    return slot.since + timedelta(seconds=min(max(waited, 0), _timeout(drain).total_seconds()))


def has_given_back(member: Member, step: str) -> bool:
    return member.node is not None and node_drain_record(member.node, step).given_back is not None


def postponement(member: Member, step: str, drain: NodeDrain) -> Postponement | None:
    """Return the postponement of a host that holds no slot because it gave one back, or None.

    The postponement ends early, as soon as the Node has no running work.
    """
    closed_at = member.host.spec.order.at
    if not (closed_at and has_given_back(member, step) and drain.running_work):
        return None
    until = closed_at + max(_timeout(drain), _SHORTEST_REST)
    reason = (
        f"its turn is put off, since {_named(drain)} did not end within drain.waitTimeout. "
        f"The next try is when they have ended, or from {until:%Y-%m-%d %H:%M:%S} UTC"
    )
    return Postponement(Wait(Code.RUNNING_WORK, reason, _REMEDY, member.name, None, closed_at), until)


def _end_wait(slot: Slot, node: Node, record: DrainRecord, drain: NodeDrain) -> Write:
    waited = (drain.snapshot.stamp - slot.since).total_seconds()
    # Keep the Ready counts if there are any. If the work arrived in the middle of the drain, the pods that
    # were already evicted must still come back.
    ready = node_workloads(node) or workloads_on(node.name, drain.snapshot.workloads)
    return _write(
        node, replace(record, waiting=False, waited=waited), {WORKLOADS_ANNOTATION: _encoded(ready)}
    )


def _write(node: Node, record: DrainRecord, more: Json | None = None) -> Write:
    annotations = {DRAIN_ANNOTATION: _encoded(record), **(more or {})}
    return patch(NODE, node, {"metadata": {"annotations": annotations}})


def _encoded(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _timeout(drain: NodeDrain) -> timedelta:
    return timedelta(seconds=seconds(drain.policy.wait_timeout))


def _named(drain: NodeDrain) -> str:
    return some(pod.key for pod in drain.running_work)
