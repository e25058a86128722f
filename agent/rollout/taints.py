"""A soft taint on the Nodes that are still to be drained, so that an evicted pod moves only once."""

from collections.abc import Iterable, Iterator

from agent.api.core import Node
from agent.api.kinds import NODE
from agent.api.meta import GROUP, Json
from agent.rollout.cluster.snapshot import Snapshot
from agent.rollout.cluster.writes import Write, patch
from agent.rollout.drain.fates import is_drained
from agent.rollout.slots.turns import Turns

TAINT: Json = {"key": f"{GROUP}/pending", "effect": "PreferNoSchedule"}


def taint_writes(
    snapshot: Snapshot, turns: Turns | None, only: Iterable[Node] | None = None
) -> Iterator[Write]:
    wanted = _to_taint(turns) if turns else set()
    for node in snapshot.nodes.values() if only is None else only:
        if change := tainting(node, node.name in wanted):
            yield patch(NODE, node, {"spec": change})


def tainting(node: Node, wanted: bool) -> Json:
    """Return the patch to a Node's spec that adds or removes the taint, or {} if none is needed.

    The patch replaces the whole list of taints, so it needs a compare-and-swap.
    """
    others = [taint for taint in node.spec.taints if taint.get("key") != TAINT["key"]]
    if wanted == (len(others) < len(node.spec.taints)):
        return {}
    return {"taints": [*others, TAINT] if wanted else others or None}


def _to_taint(turns: Turns) -> set[str]:
    rollout, snapshot = turns.rollout, turns.rollout.snapshot
    rolling_forward = not (turns.stopped or turns.preparing or rollout.rules.repair)
    if not (rolling_forward and is_drained(rollout.spec.drain, snapshot)):
        return set()
    # Between windows the scheduler would crowd new pods onto the few Nodes that are done, perhaps for days.
    if not rollout.slots and rollout.closed_window:
        return set()
    return {
        member.name
        for member in rollout.pending
        if len(rollout.routes[member.name]) > 1 or not rollout.switched(member)
    }
