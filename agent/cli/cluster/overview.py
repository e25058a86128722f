"""`agentctl status --cluster`: shows the coordinator, and every Freeze, Upgrade and host."""

import argparse
from collections import Counter

import msgspec
from msgspec.structs import replace

from agent.api.host import State
from agent.api.masking import mask
from agent.api.units import some
from agent.api.upgrade import Phase, Upgrade
from agent.api.waits import Code
from agent.cli.cluster.access import START_AN_AGENT, connect
from agent.cli.cluster.freezes import freeze_rows, freezes_json
from agent.cli.cluster.hostrows import HostRow, remark, route_of
from agent.cli.cluster.judgement import UpgradeState
from agent.cli.cluster.reading import judged
from agent.cli.output import FAILED, json_about, labelled, moment, now, say, say_json, table
from agent.cli.suggestions import for_upgrade
from agent.rollout.intent.follow import url_of

_MOST_IN_A_HEADLINE = 6


def overview(args: argparse.Namespace) -> int:
    with connect(args) as cluster:
        found = judged(cluster)
    wrong, rows = found.troubles, found.rows
    if args.json:
        say_json(
            {
                "ok": not wrong,
                "troubles": wrong,
                "coordinator": found.coordinator,
                "coordinatorProblem": found.unled,
                "upgrades": [json_about(each.upgrade.name, _upgrade_json(each)) for each in found.upgrades],
                "freezes": freezes_json(found.freezes),
                "hosts": rows,
                "slots": found.slots,
            }
        )
    else:
        headline = some(wrong, _MOST_IN_A_HEADLINE) or "nothing is wrong"
        say(*labelled([("Cluster", headline)]), colour="red" if wrong else "green")
        say(*labelled(freeze_rows(found.freezes)), colour="yellow")
        remedy = found.unled and START_AN_AGENT
        say(*labelled([("Coordinator", found.coordinator or found.unled), ("  remedy", remedy)]))
        say(*labelled([("Agents", _agents(rows))]))
        for standing in found.upgrades:
            say(*(for_upgrade(standing.upgrade.name, line) for line in _upgrade_lines(standing)))
        header = ("HOST", "ROLE", "VERSION", "TARGET", "STATE", "HEALTHY", "KEPT", "MESSAGE")
        say("", *table([header, *map(_host_cells, rows)]))
        say(*(f"warning: {row.name}: {each}" for row in rows for each in row.warnings), colour="yellow")
    return FAILED if wrong else 0


def _agents(rows: list[HostRow]) -> str:
    """Describe the agents' versions: the most common one, then each other version with the hosts that run it."""
    common = Counter(row.agent for row in rows if row.agent).most_common()
    others = (f"{each} on {some(row.name for row in rows if row.agent == each)}" for each, _ in common[1:])
    return "; ".join([common[0][0], *others]) if common else ""


def _upgrade_json(standing: UpgradeState) -> dict[str, object]:
    upgrade = standing.upgrade
    # Override stored Ready and Complete conditions that say True when agentctl judges the Upgrade not ready.
    conditions = [
        replace(each, status="False", reason="Unknown", message=standing.message)
        if each.type in ("Ready", "Complete") and each.status == "True" and not standing.ready
        else each
        for each in upgrade.status.conditions
    ]
    return {
        "name": upgrade.name,
        "target": upgrade.target,
        **msgspec.to_builtins(upgrade.status),
        "conditions": conditions,
        "phase": standing.phase,
        "message": standing.message,
        "ready": standing.ready,
    }


def _upgrade_lines(standing: UpgradeState) -> list[str]:
    upgrade, status = standing.upgrade, standing.upgrade.status
    target = f" to {upgrade.target}" if upgrade.target else ""
    progress = f", {status.progress} hosts done" if status.progress else ""
    run = status.run if upgrade.observed else None
    # A Pending Upgrade's status may still hold the previous run, which is not shown.
    run = None if run and run.ended and standing.phase is Phase.PENDING else run
    found = status.follow
    return labelled(
        [
            ("Upgrade", f"{upgrade.name}{target}: {standing.title}{progress}"),
            ("", standing.message),
            ("  stops", ", ".join(run.path) if run else ""),
            ("  rollback", f"{some(run.hosts)} {route_of(run)}" if run and run.rollback else ""),
            ("  behind", some(status.behind)),
            ("  skipped", some(status.skipped)),
            ("  absent", some(status.absent)),
            ("  follows", _follows(upgrade)),
            ("  next", f"{found.next}, due {moment(found.due, now())}" if found and found.due else ""),
            ("  drift", some(status.drift)),
            ("  failed", some(dict.fromkeys(each.version for each in status.failed))),
            *(("  warning", warning) for warning in status.warnings),
        ]
    )


def _follows(upgrade: Upgrade) -> str:
    follow, found = upgrade.spec.follow, upgrade.status.follow
    if follow is None:
        return ""
    read = f"last read {moment(found.checked, now())}" if found and found.checked else "not read yet"
    return f"{follow.minor or 'its minor'} in {mask(url_of(follow))}, {read}"


def _host_cells(row: HostRow) -> tuple[str, ...]:
    # A controller that is stopping its own API server cannot report that it is down, so its health is unknown.
    stale = row.phase is State.UNKNOWN or (row.healthy and row.code == Code.STOPPING)
    health = {True: "yes", False: "no", None: "unknown"}[None if stale else row.healthy]
    health = "-" if row.phase is State.NO_AGENT else health
    cells = (row.name, row.role, row.version, row.target, row.state, health, row.kept)
    return (*(cell or "-" for cell in cells), remark(row))
