"""A Host as one row of a table, for `status --cluster` and for a run's progress."""

from collections.abc import Sequence

from agent.api.host import Host, Outcome, Result, State
from agent.api.meta import Data
from agent.api.slots import Slot
from agent.api.upgrade import Run, Upgrade


class HostRow(Data):
    name: str
    role: str
    phase: State
    version: str
    target: str
    healthy: bool
    # The id of its slot.
    slot: int | None
    drift: bool
    skipped: bool
    message: str
    warnings: tuple[str, ...]
    # The version that a rollback would return to. Empty if there is none, or it would do harm.
    kept: str = ""


def host_rows(hosts: Sequence[Host], upgrades: Sequence[Upgrade], slots: Sequence[Slot]) -> list[HostRow]:
    """Controllers first, as a run takes them."""
    held = {slot.host: slot.id for slot in slots}
    drift = {name for upgrade in upgrades for name in upgrade.status.drift}
    skipped = {name for upgrade in upgrades for name in upgrade.status.skipped}
    # The coordinator knows what a host cannot: that it is being drained, or has fallen silent.
    waits = {wait.host: wait.reason for upgrade in upgrades for wait in upgrade.status.waits}
    rows = []
    for host in sorted(hosts, key=lambda host: (not host.spec.controller, host.name)):
        seen = host.status
        checks = seen.step.checks if seen.step else ()
        # An idle host's message only repeats its version.
        message = seen.message if seen.wait or seen.phase is not State.IDLE else ""
        role = seen.machine.role if seen.machine else None
        row = HostRow(
            name=host.name,
            role=role or ("controller" if host.spec.controller else "worker"),
            phase=seen.phase,
            version=seen.version,
            target=host.spec.step.version if host.spec.step else "",
            healthy=seen.healthy,
            slot=held.get(host.name),
            drift=host.name in drift,
            skipped=host.name in skipped,
            message=waits.get(host.name) or message or seen.problem,
            warnings=tuple(f"{each.name}: {each.finding}" for each in checks if each.result is Result.WARN),
            kept=seen.kept.version if seen.kept and not seen.kept.danger else "",
        )
        rows.append(row)
    return rows


def remark(row: HostRow) -> str:
    marks = [(row.slot is not None, "slot"), (row.drift, "drift"), (row.skipped, "skipped")]
    return " ".join([*(f"[{mark}]" for present, mark in marks if present), row.message]).strip()


def route_of(run: Run) -> str:
    """Where a run leads, and by which stops."""
    if run.rollback:
        return f"back to {run.version}"
    return f"{run.version} via {', '.join(run.path)}" if run.path else run.version


def failure_lines(upgrade: Upgrade, hosts: Sequence[Host]) -> list[str]:
    """What the hosts that failed in the current run said, with the last lines that their k0s logged."""
    run, lines = upgrade.status.run, []
    for host in hosts if run else ():
        order, outcome = host.spec.order, host.status.order
        in_this_run = run and host.name in run.hosts and order.at and order.at >= run.started
        if not (in_this_run and outcome and outcome.id == order.id):
            continue
        if outcome.outcome in (Outcome.FAILED, Outcome.ROLLED_BACK, Outcome.STRANDED):
            said = outcome.message in upgrade.status.message
            running = f"running {host.status.version}" if host.status.version else "k0s is not seen running"
            lines.append(f"{host.name}: {outcome.outcome}, {running}{'' if said else f': {outcome.message}'}")
            lines += [f"  | {line}" for line in outcome.log]
    return lines
