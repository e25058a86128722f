"""The coordinator's one decision: given a snapshot, the writes that are due."""

from collections.abc import Iterable

from agent.api import history
from agent.api.kinds import HISTORY, HOST, POD
from agent.api.meta import NAMESPACE
from agent.api.slots import Slot
from agent.api.upgrade import UpgradeStatus
from agent.api.waits import Code, Wait
from agent.releases.version import Version
from agent.rollout.assign import assignment_writes
from agent.rollout.cluster.inventory import missing_hosts, rights_writes, stale_hosts
from agent.rollout.cluster.neighbours import kured_writes
from agent.rollout.cluster.silence import silence_writes
from agent.rollout.cluster.snapshot import Snapshot
from agent.rollout.cluster.writes import Write, write_key
from agent.rollout.executor import clusterconfig, profiles
from agent.rollout.executor.bridge import bridge_writes
from agent.rollout.executor.readiness import still_starting
from agent.rollout.executor.rollout import Rollout
from agent.rollout.intent.goal import Goal, goals_in_line
from agent.rollout.report import status
from agent.rollout.report.history import history_writes
from agent.rollout.slots import protocol
from agent.rollout.slots.fence import ledger_before
from agent.rollout.slots.protocol import Move
from agent.rollout.slots.turns import Turns
from agent.rollout.taints import taint_writes


def needs_workloads(snapshot: Snapshot) -> bool:
    """Whether `decide` needs the part of the snapshot that is costly to keep."""
    runs = (upgrade.status.run for upgrade in snapshot.upgrades.values())
    return bool(snapshot.ledger.slots) or any(run and not run.ended for run in runs)


def decide(snapshot: Snapshot) -> list[Write]:
    """The most urgent first, and at most one for each object. Any of them may be lost, or land late."""
    return decide_turns(snapshot)[0]


def decide_turns(snapshot: Snapshot) -> tuple[list[Write], Turns | None]:
    """The same, with what it has found of the run that may go."""
    goals = goals_in_line(snapshot)
    first = goals[0] if goals else None
    turns = Turns(Rollout(first, first.run, snapshot)) if first and first.run and first.unfinished else None
    if recovery := protocol.recover(snapshot, turns):
        return [recovery], None
    new_hosts = list(missing_hosts(snapshot))
    writes, moves = slot_writes(snapshot, turns, may_grant=not (turns and _lost(turns, new_hosts)))
    statuses = _idle_statuses(snapshot, goals, turns, moves, new_hosts)
    if turns:
        upcoming, statuses[turns.rollout.goal.name] = _run(turns, moves, new_hosts)
        writes += upcoming
    writes += taint_writes(snapshot, turns)
    writes += bridge_writes(snapshot, _next_version(turns.rollout) if turns and not turns.fault else None)
    for goal in goals:
        if goal.name not in statuses:
            continue
        if fenced := ledger_before(goal.upgrade, statuses[goal.name], snapshot.ledger):
            writes.append(protocol.write_ledger(snapshot, fenced, None))
        elif write := status.status_write(goal, statuses[goal.name], snapshot):
            writes.append(write)
    writes += [*silence_writes(snapshot), *new_hosts, *stale_hosts(snapshot), *rights_writes(snapshot)]
    writes += [*assignment_writes(snapshot, goals, turns), *history_writes(snapshot)]
    return in_order(writes), None if new_hosts else turns


def slot_writes(
    snapshot: Snapshot, turns: Turns | None, may_grant: bool = True
) -> tuple[list[Write], dict[Slot, Move]]:
    """Those of the slot protocol, and the move of each slot that is held."""
    moves = {slot: protocol.advance(slot, snapshot, turns) for slot in snapshot.ledger.slots}
    freed = [slot for slot, move in moves.items() if move.free]
    granted = turns.next if turns and may_grant and isinstance(turns.next, tuple) else ()
    locking = kured_writes(snapshot, wanted=bool(granted or moves))
    ledger = protocol.grant_and_free(() if locking else granted, freed, snapshot)
    moving = (write for move in moves.values() for write in move.writes)
    return [*([ledger] if ledger else []), *locking, *moving], moves


def in_order(writes: list[Write]) -> list[Write]:
    first_of_each: dict[str, Write] = {}
    for write in writes:
        first_of_each.setdefault(write.key, write)
    # Evictions go last: many that a budget refuses must not starve the status that says so.
    return sorted(first_of_each.values(), key=lambda write: write.kind is POD)


def _next_version(rollout: Rollout) -> Version | None:
    return rollout.destination(rollout.wave[0]) if rollout.wave else rollout.target


def _lost(turns: Turns, new_hosts: list[Write]) -> str:
    """A host of the run whose Host has been deleted."""
    return next((write.name for write in new_hosts if write.name in turns.rollout.run.hosts), "")


def _run(turns: Turns, moves: dict[Slot, Move], new_hosts: list[Write]) -> tuple[list[Write], UpgradeStatus]:
    """What the run that may go writes outside the slot protocol, and its status."""
    rollout, snapshot = turns.rollout, turns.rollout.snapshot
    waits = [move.wait for move in moves.values() if move.wait]
    upcoming: tuple[Slot, ...] | Write | Wait | None = turns.next
    if lost := _lost(turns, new_hosts):
        upcoming = Wait(Code.NO_AGENT, "its Host is gone, and is being made again", "None needed.", lost)
    elif not (turns.fault or turns.unready or rollout.behind or rollout.slots):
        upcoming = clusterconfig.settle(rollout)
    # Kubelets can be given a changed worker profile only once the ClusterConfig has it.
    configured = rollout.run.configured and not turns.fault
    if configured and (due := clusterconfig.write_due(rollout)):
        upcoming, configured = due, False
    writes = list(profiles.writes(rollout, configured))
    if isinstance(upcoming, Wait):
        waits.append(upcoming)
    elif isinstance(upcoming, Write) and not rollout.goal.paused:
        writes.append(upcoming)
        remedy = "If this lasts, look for a webhook or a controller that undoes the change."
        waits.append(Wait(Code.CONFIG, "writing the ClusterConfig", remedy))
    # During a turn, pods move and restart as a matter of course.
    if (system := rollout.system.wait) and (not rollout.slots or rollout.system.record.progressed):
        waits.insert(0, system)
    # A worker can fill its Host until no patch fits, which must not hold up a run that goes on without it.
    outside = snapshot.hosts.keys() - {member.name for member in rollout.members} - rollout.slots.keys()
    waits += [*turns.unready.values(), *_refusal(snapshot, outside), *still_starting(rollout)]
    # Of an earlier run too, which a coordinator with a stale Lease may have ended too soon.
    ours = (move.wait for slot, move in moves.items() if slot.upgrade == rollout.goal.name)
    moving = any(not wait or not (wait.code == Code.STRANDED or wait.overdue(snapshot.now)) for wait in ours)
    moving = moving or (rollout.system.undecided and not rollout.goal.requests.abort)
    return writes, status.running(turns, waits, moving, busy=upcoming is not None)


def _idle_statuses(
    snapshot: Snapshot,
    goals: list[Goal],
    turns: Turns | None,
    moves: dict[Slot, Move],
    new_hosts: list[Write],
) -> dict[str, UpgradeStatus]:
    """Of every Upgrade but the one whose run may go."""
    statuses = {}
    ahead = turns.rollout.goal if turns else None
    for goal in goals:
        if goal.invalid:
            statuses[goal.name] = status.invalid(goal)
        elif goal.run and goal.run.ended:
            held = [move.wait for slot, move in moves.items() if move.wait and slot.upgrade == goal.name]
            overturned = status.overturned(goal, goal.run, snapshot)
            statuses[goal.name] = overturned or status.at_rest(goal, goal.run, held, snapshot.now)
        elif goal is ahead:
            continue
        elif not goal.run and (wait := goal.unable):
            statuses[goal.name] = status.pending(goal, [wait], snapshot.now)
        elif not goal.run and goal.handed_on.abort and all(slot.upgrade != goal.name for slot in moves):
            # It halts as it starts, so it need not wait in line.
            statuses[goal.name] = status.started(goal, snapshot)
        elif ahead or moves or new_hosts:
            # A run selects its hosts once, so it starts only when every machine has its Host.
            if waits := _in_line(ahead, moves) or _refusal(snapshot):
                statuses[goal.name] = status.pending(goal, waits, snapshot.now)
        else:
            statuses[goal.name], ahead = status.started(goal, snapshot), goal
    return statuses


def _refusal(snapshot: Snapshot, ignored_hosts: Iterable[str] = ()) -> list[Wait]:
    remedy = "Look for an admission webhook or a policy that refuses it. It is tried again every second."
    ignored = {write_key(HOST, NAMESPACE, name) for name in ignored_hosts} if snapshot.refusals else set()
    ignored.add(write_key(HISTORY, NAMESPACE, history.NAME))
    # A pod's refusal is named by its drain.
    others = (key for key in snapshot.refusals if key not in ignored and not key.startswith(f"{POD.name} "))
    refused = (f"{key}: {snapshot.refusals[key]}" for key in others)
    return [Wait(Code.WRITE_REFUSED, reason, remedy) for reason in refused][:1]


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
