"""Rollouts of system pods that a dead Node holds back.

The dead Node's pod uses up the workload's maxUnavailable, so other Nodes may keep their old pods, and the run ends
without having seen the release's images work. Kubernetes goes on with the rollout when the Node returns or is deleted.
"""

from collections.abc import Collection, Iterable, Mapping

from agent.api.run import Run, SystemPart, UnprovenRollout
from agent.rollout.cluster.snapshot import Snapshot
from agent.rollout.system.parts import Part


def held_back(
    version: str,
    parts: Iterable[Part],
    before: Mapping[str, SystemPart],
    in_turn: Collection[str],
    snapshot: Snapshot,
) -> UnprovenRollout | None:
    """Return the rollout of the workloads that this version changed and that lack a pod because a Node is down."""
    down = {name for name, node in snapshot.nodes.items() if not node.ready and name not in in_turn}
    nodes: set[str] = set()
    baselines = {}
    for part in parts:
        was, holding = before.get(part.name, SystemPart()), down.intersection(part.lacking)
        if holding and was.revision != part.revision:
            nodes |= holding
            baselines[part.name] = SystemPart(was.revision, tuple(n for n in was.lacking if n not in holding))
    return UnprovenRollout(version, tuple(sorted(nodes)), baselines) if nodes else None


def standing(run: Run, snapshot: Snapshot) -> UnprovenRollout | None:
    """The run's unproven rollout, unless every controller has since been seen on another version."""
    rollout = run.system.unproven if run.system else None
    if rollout and any(each.status.version in ("", rollout.version) for each in snapshot.controllers):
        return rollout
    return None


def returned(rollout: UnprovenRollout | None, snapshot: Snapshot) -> list[str]:
    """Return the rollout's Nodes that are Ready again, or have been deleted."""
    names = rollout.nodes if rollout else ()
    return [name for name in names if name not in snapshot.nodes or snapshot.nodes[name].ready]
