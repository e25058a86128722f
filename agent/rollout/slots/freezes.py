"""Makes a Freeze binding on every coordinator, and only then acknowledges it.

A grant is a compare-and-swap on the Lease, so the Lease holds a copy of each Freeze. A coordinator whose watch has
yet to bring the Freeze either reads that copy, or has its grant refused.
"""

from collections.abc import Iterable, Iterator

import msgspec
from msgspec.structs import replace

from agent.api.freeze import PAUSE_LABEL, Freeze, FreezePhase, FreezeStatus
from agent.api.meta import to_json
from agent.api.requests import REQUESTS_ANNOTATION
from agent.api.slots import KnownFreeze, Slot
from agent.api.upgradekinds import FREEZE, UPGRADE
from agent.rollout.cluster.snapshot import Cluster
from agent.rollout.cluster.writes import OURS, Write, create, patch
from agent.rollout.intent.failures import run_key
from agent.rollout.intent.goal import Goal
from agent.rollout.intent.schedule import binding_freezes
from agent.rollout.slots.protocol import write_ledger

# More Freezes might not fit in the Lease's annotations. The rest still hold runs, but are not acknowledged
# until there is room.
MOST_ON_LEASE = 24


def freeze_writes(snapshot: Cluster, goals: Iterable[Goal]) -> Iterator[Write]:
    """Yield the writes that copy Freezes to the Lease, and set a Freeze's status once it binds every coordinator."""
    if (copies := _copies(snapshot)) != snapshot.ledger.freezes:
        yield write_ledger(snapshot, replace(snapshot.ledger, freezes=copies), None)
    for freeze in snapshot.freezes.values():
        phase = _phase(freeze, snapshot)
        if phase and (status := FreezeStatus(freeze.metadata.generation, phase)) != freeze.status:
            yield patch(FREEZE, freeze, {"status": to_json(status)}, subresource="status")
    for goal in (each for each in goals if each.requests.pause):
        yield from _pause_as_freeze(goal, snapshot)


def _copies(snapshot: Cluster) -> tuple[KnownFreeze, ...]:
    """Return the copies of unended Freezes for the Lease, preferring those in force if not all fit.

    Each reason is left out, to save room.
    """
    now = snapshot.now
    coming = (each for each in binding_freezes(snapshot) if not each.spec.has_ended(now))
    soonest = sorted(
        coming, key=lambda each: (not each.spec.in_force(now), each.spec.start or now, each.name)
    )
    return tuple(
        KnownFreeze(each.name, each.metadata.uid, each.metadata.generation, replace(each.spec, reason=""))
        for each in sorted(soonest[:MOST_ON_LEASE], key=lambda each: each.metadata.uid)
    )


def _phase(freeze: Freeze, snapshot: Cluster) -> FreezePhase | None:
    """Return the Freeze's phase, or None while a turn could still begin in spite of the Freeze."""
    metadata, ledger = freeze.metadata, snapshot.ledger
    if freeze.spec.has_ended(snapshot.now):
        return FreezePhase.ENDED
    if not any((each.uid, each.generation) == (metadata.uid, metadata.generation) for each in ledger.freezes):
        return None
    if not freeze.spec.in_force(snapshot.now):
        return FreezePhase.SCHEDULED
    held = (
        slot for slot in ledger.slots if freeze.spec.covers(slot.upgrade) and not _is_exempt(slot, snapshot)
    )
    return None if any(_may_yet_begin(slot, snapshot) for slot in held) else FreezePhase.ACTIVE


def _is_exempt(slot: Slot, snapshot: Cluster) -> bool:
    """Whether the slot belongs to a run that Freezes do not hold, such as a rollback."""
    upgrade = snapshot.upgrades.get(slot.upgrade)
    run = upgrade.status.run if upgrade else None
    return bool(upgrade and run and not run.rules.scheduled and run_key(upgrade, run) == slot.run)


def _may_yet_begin(slot: Slot, snapshot: Cluster) -> bool:
    """Whether the host may still begin a restart under this slot: it has accepted no order, and the slot is open."""
    if (host := snapshot.hosts.get(slot.host)) is None:
        return True
    accepted = host.status.order is not None and host.status.order.id == slot.id
    return host.spec.order.mark < slot.closed and not accepted


def _pause_as_freeze(goal: Goal, snapshot: Cluster) -> Iterator[Write]:
    """Replace a pause that k0s-agent 0.2.0 stored among the Upgrade's requests with a Freeze.

    The request is removed only once the Freeze is binding.
    """
    name = f"pause-{goal.name}-run-{goal.requests.run}"
    if name not in snapshot.freezes:
        spec = {"upgrades": [goal.name], "reason": "paused with an earlier version of agentctl"}
        yield create(FREEZE, "", name, {"spec": spec}, OURS | {PAUSE_LABEL: "true"})
    elif snapshot.freezes[name].acknowledged:
        requests = msgspec.json.encode(replace(goal.requests, pause=False)).decode()
        yield patch(UPGRADE, goal.upgrade, {"metadata": {"annotations": {REQUESTS_ANNOTATION: requests}}})
