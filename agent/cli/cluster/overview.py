"""`agentctl status --cluster` and `agentctl history`."""

import argparse
from datetime import UTC

import msgspec

from agent.api.host import State
from agent.api.slots import read_ledger
from agent.api.units import some, spoken
from agent.api.upgrade import Phase, Run, Upgrade
from agent.cli.cluster.access import START_AN_AGENT, connect, coordinator_problem, message_of, phase_of
from agent.cli.cluster.hostrows import HostRow, host_rows, remark, route_of
from agent.cli.output import FAILED, labelled, now, say, say_json, table

_TROUBLE = (State.NO_AGENT, State.BLOCKED, State.ROLLED_BACK, State.STRANDED)


def overview(args: argparse.Namespace) -> int:
    with connect(args) as cluster:
        hosts, upgrades, lease = cluster.hosts(), cluster.upgrades(), cluster.lease()
    slots = read_ledger(lease).slots
    rows = host_rows(hosts, upgrades, slots)
    problem = coordinator_problem(lease)
    coordinator = None if problem else lease.spec.holder_identity
    halted = any(phase_of(each) is Phase.HALTED for each in upgrades)
    ok = not (problem or halted or any(map(_in_trouble, rows)))
    if args.json:
        summary = {"ok": ok, "coordinator": coordinator, "coordinatorProblem": problem}
        say_json({**summary, "upgrades": list(map(_upgrade_json, upgrades)), "hosts": rows, "slots": slots})
    else:
        say(*labelled([("Coordinator", coordinator or problem), ("  remedy", problem and START_AN_AGENT)]))
        say(*(line for upgrade in upgrades for line in _upgrade_lines(upgrade)))
        header = ("HOST", "ROLE", "VERSION", "TARGET", "STATE", "HEALTHY", "KEPT", "MESSAGE")
        say("", *table([header, *map(_host_cells, rows)]))
        say(*(f"warning: {row.name}: {each}" for row in rows for each in row.warnings), colour="yellow")
    return 0 if ok else FAILED


def _in_trouble(row: HostRow) -> bool:
    # A host in its slot is meant to be down.
    return row.phase in _TROUBLE or (not row.healthy and row.slot is None)


def _upgrade_json(upgrade: Upgrade) -> dict[str, object]:
    return {
        "name": upgrade.name,
        "target": upgrade.spec.version or "",
        **msgspec.to_builtins(upgrade.status),
        "phase": phase_of(upgrade),
        "message": message_of(upgrade),
    }


def _upgrade_lines(upgrade: Upgrade) -> list[str]:
    status = upgrade.status
    target = f" to {upgrade.spec.version}" if upgrade.spec.version else ""
    progress = f", {status.progress} hosts done" if status.progress else ""
    run = status.run if phase_of(upgrade) is not Phase.PENDING else None
    return labelled(
        [
            ("Upgrade", f"{upgrade.name}{target}: {phase_of(upgrade)}{progress}"),
            ("", message_of(upgrade)),
            ("  stops", ", ".join(run.path) if run else ""),
            ("  rollback", f"{some(run.hosts)} {route_of(run)}" if run and run.rollback else ""),
            ("  behind", some(status.behind)),
            ("  skipped", some(status.skipped)),
            ("  drift", some(status.drift)),
            *(("  warning", warning) for warning in status.warnings),
        ]
    )


def _host_cells(row: HostRow) -> tuple[str, ...]:
    health = "-" if row.phase is State.NO_AGENT else "yes" if row.healthy else "no"
    cells = (row.name, row.role, row.version, row.target, row.phase, health, row.kept)
    return (*(cell or "-" for cell in cells), remark(row))


def history(args: argparse.Namespace) -> int:
    with connect(args) as cluster:
        upgrades = cluster.upgrades(args.upgrade)
    runs = [(upgrade, run) for upgrade in upgrades for run in _runs(upgrade)]
    runs.sort(key=lambda pair: (pair[1].started, pair[1].id), reverse=True)
    if args.json:
        say_json({"runs": [{"upgrade": upgrade.name, **msgspec.to_builtins(run)} for upgrade, run in runs]})
    elif runs:
        header = ("UPGRADE", "RUN", "VERSION", "STARTED (UTC)", "TOOK", "RESULT", "MESSAGE")
        say(*table([header, *(_run_cells(upgrade, run) for upgrade, run in runs)]))
    else:
        say("There has been no run.")
    return 0


def _runs(upgrade: Upgrade) -> tuple[Run, ...]:
    return (upgrade.status.run, *upgrade.status.history) if upgrade.status.run else upgrade.status.history


def _run_cells(upgrade: Upgrade, run: Run) -> tuple[str, ...]:
    return (
        upgrade.name,
        str(run.id),
        route_of(run) or "-",
        run.started.astimezone(UTC).strftime("%Y-%m-%d %H:%M:%S"),
        spoken(max(0, ((run.ended or now()) - run.started).total_seconds())),
        run.result or phase_of(upgrade),
        run.message if run.result else message_of(upgrade),
    )
