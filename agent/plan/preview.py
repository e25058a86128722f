"""What a run would do, worked out without writing anything."""

from dataclasses import dataclass
from datetime import UTC, datetime

from agent.api.core import Lease, Node
from agent.api.errors import BadInput
from agent.api.host import Host
from agent.api.upgrade import Run, Upgrade
from agent.plan.faults import first_fault
from agent.plan.notes import warnings
from agent.plan.rollout import Rollout
from agent.plan.snapshot import Snapshot
from agent.plan.upgrades import Goal

# Nothing in a preview depends on the time.
_NEVER = datetime.fromtimestamp(0, UTC)


@dataclass(frozen=True)
class Preview:
    # The hosts that would restart, in turn.
    order: tuple[str, ...]
    # Those that need no restart.
    done: tuple[str, ...]
    notes: tuple[str, ...]


def preview(upgrade: Upgrade, hosts: list[Host], nodes: list[Node]) -> Preview:
    snapshot = Snapshot(
        _NEVER, Lease(), hosts={host.name: host for host in hosts}, nodes={node.name: node for node in nodes}
    )
    goal = Goal.of(Upgrade(upgrade.metadata, upgrade.spec), snapshot)
    spec = goal.spec
    rollout = Rollout(goal, Run(0, goal.inputs, _NEVER, spec.version or "", goal.selection.hosts), snapshot)
    if fault := goal.invalid or goal.selection.fault or first_fault(rollout):
        raise BadInput(fault)
    order = [each.name for each in rollout.members if spec.version not in (None, each.host.status.version)]
    notes = list(warnings(rollout)) if order else []
    if spec.config:
        notes.append("Each controller whose k0s.yaml the config change alters restarts too.")
    notes += [
        f"{each.name} has no agent, so the run would wait." for each in rollout.members if not each.arch
    ]
    done = [member.name for member in rollout.members if member.name not in order]
    return Preview(tuple(order), tuple(done), tuple(notes))
