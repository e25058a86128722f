"""The coordinator's one decision: given a snapshot, the writes that are due."""

from agent.api.slots import Slot
from agent.api.upgrade import UpgradeStatus
from agent.api.waits import Code, Wait
from agent.plan import clusterconfig, slots, status
from agent.plan.assign import assignment_writes
from agent.plan.bridge import bridge_writes
from agent.plan.inventory import host_writes, rights_writes
from agent.plan.rollout import Rollout
from agent.plan.slots import Move
from agent.plan.snapshot import Snapshot
from agent.plan.turns import Turns
from agent.plan.upgrades import Goal, goals_in_line
from agent.plan.writes import Write


def needs_workloads(snapshot: Snapshot) -> bool:
    """Whether `decide` needs the part of the snapshot that is costly to keep."""
    runs = (upgrade.status.run for upgrade in snapshot.upgrades.values())
    return bool(snapshot.ledger.slots) or any(run and not run.ended for run in runs)


def decide(snapshot: Snapshot) -> list[Write]:
    """The most urgent first, and at most one for each object. Any of them may be lost, or land late."""
    goals = goals_in_line(snapshot)
    first = goals[0] if goals else None
    turns = Turns(Rollout(first, first.run, snapshot)) if first and first.run and first.unfinished else None
    moves = {slot: slots.advance(slot, snapshot, turns) for slot in snapshot.ledger.slots}
    writes = [write for move in moves.values() for write in move.writes]
    new_hosts = list(host_writes(snapshot))

    statuses = {}
    if turns:
        statuses[turns.rollout.goal.name] = _run(turns, moves, writes)
    # A run selects its hosts once, so it starts only when every machine has its Host.
    may_start = turns is None and not snapshot.ledger.slots and not new_hosts
    ahead = turns.rollout.goal if turns else None
    for goal in goals:
        if goal.name in statuses:
            continue
        if goal.invalid:
            statuses[goal.name] = status.invalid(goal)
        elif goal.run and goal.run.ended:
            held = [move.wait for slot, move in moves.items() if move.wait and slot.upgrade == goal.name]
            statuses[goal.name] = status.at_rest(goal, goal.run, held, snapshot.now)
        elif may_start:
            statuses[goal.name], may_start, ahead = status.started(goal, snapshot.now), False, goal
        elif waits := _in_line(ahead, moves):
            statuses[goal.name] = status.pending(goal, waits, snapshot.now)

    writes += bridge_writes(snapshot, turns.rollout.target if turns and not turns.fault else None)
    updates = (
        status.status_write(goal, statuses[goal.name], snapshot) for goal in goals if goal.name in statuses
    )
    writes += filter(None, updates)
    writes += [*new_hosts, *rights_writes(snapshot), *assignment_writes(snapshot, goals, turns)]
    first_of_each: dict[str, Write] = {}
    for write in writes:
        first_of_each.setdefault(write.key, write)
    return list(first_of_each.values())


def _run(turns: Turns, moves: dict[Slot, Move], writes: list[Write]) -> UpgradeStatus:
    """Add the run's next write to `writes`, and give its status."""
    rollout, snapshot = turns.rollout, turns.rollout.snapshot
    waits = [move.wait for move in moves.values() if move.wait]
    upcoming: Slot | Write | Wait | None = turns.next
    if not (turns.fault or turns.unready or rollout.behind or rollout.slots):
        upcoming = clusterconfig.settle(rollout)
    if isinstance(upcoming, Wait):
        waits.append(upcoming)
    elif upcoming and not rollout.goal.paused:
        writes.append(slots.grant(upcoming, snapshot) if isinstance(upcoming, Slot) else upcoming)
    waits += turns.unready.values()
    remedy = "Look for an admission webhook or a policy that refuses it. It is tried again every second."
    waits += [Wait(Code.WRITE_REFUSED, f"{key}: {said}", remedy) for key, said in snapshot.refusals.items()][
        :1
    ]
    ours = (moves[slot].wait for slot in rollout.slots.values())
    moving = any(
        wait is None or not (wait.code == Code.STRANDED or wait.overdue(snapshot.now)) for wait in ours
    )
    return status.running(turns, waits, moving, busy=upcoming is not None)


def _in_line(ahead: Goal | None, moves: dict[Slot, Move]) -> list[Wait]:
    if ahead:
        remedy = f"Let it finish, or end it with `agentctl abort --upgrade {ahead.name}`."
        return [Wait(Code.OTHER_RUN, f"waiting for the run of Upgrade {ahead.name}", remedy)]
    return [
        Wait(
            Code.SLOT_HELD,
            "it still holds a slot of an earlier run" + (f": {move.wait.reason}" if move.wait else ""),
            move.wait.remedy if move.wait else "None needed: the slot is closing.",
            slot.host,
        )
        for slot, move in moves.items()
    ]
