"""`agentctl history`: lists the runs, with who requested each and its hosts' turns, and local rollbacks."""

import argparse
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from agent.api.errors import AgentError
from agent.api.kinds import HISTORY
from agent.api.meta import NAMESPACE, Json
from agent.api.records import HISTORY_NAME, History, HistoryEntry, HostTurn, read_history
from agent.api.units import some
from agent.api.upgrade import Upgrade
from agent.cli.cluster.access import Connection, connect, message_of, named, phase_of
from agent.cli.cluster.hostrows import route_of
from agent.cli.host.history import times, turn_cells
from agent.cli.output import note, now, say, say_json, table
from agent.cli.suggestions import for_upgrade
from agent.rollout.report.history import joined

_HEADER = ("UPGRADE", "RUN", "VERSION", "STARTED (UTC)", "TOOK", "RESULT", "MESSAGE")


def history(args: argparse.Namespace) -> int:
    with connect(args) as cluster:
        hosts, upgrades = cluster.hosts(), cluster.upgrades()
        found = joined(_stored(cluster), upgrades, hosts, now())
    if args.upgrade:
        name = args.upgrade.lower()
        if all(each.upgrade != name for each in found.runs):
            named(upgrades, name, "Upgrade")
        found = replace(found, runs=tuple(each for each in found.runs if each.upgrade == name))
    if args.json:
        runs = [_run_json(each) for each in found.runs]
        say_json({"runs": runs, "localRollbacks": list(map(_turn_json, found.local_rollbacks))})
    elif found.runs or found.local_rollbacks:
        say(*_lines(found, {each.name: each for each in upgrades}))
    else:
        say("There has been no run.")
    return 0


def _stored(cluster: Connection) -> History:
    try:
        return read_history(cluster.client.get(HISTORY, HISTORY_NAME, NAMESPACE))
    except AgentError as error:
        note(f"warning: only what the Upgrades and Hosts still hold is shown: {error.cause}")
        return History()


def _run_json(entry: HistoryEntry) -> Json:
    turns = list(map(_turn_json, entry.turns))
    return {"upgrade": entry.upgrade, **msgspec.to_builtins(entry.run), "turns": turns}


def _turn_json(each: HostTurn) -> Json:
    return {"host": each.host, **msgspec.to_builtins(each.turn)}


def _lines(found: History, upgrades: dict[str, Upgrade]) -> Iterator[str]:
    """Yield a table of runs and local rollbacks, newest first, with each entry's details under its row."""
    blocks = [
        (each.run.started, _run_cells(each, upgrades.get(each.upgrade)), list(_details(each)))
        for each in found.runs
    ]
    for each in (each for each in found.local_rollbacks if not each.turn.run):
        previous, *cells = turn_cells(each.turn)
        blocks.append(
            (each.turn.began, ("-", "-", *cells), [f"asked by root on {each.host}, from {previous}"])
        )
    blocks.sort(key=lambda block: block[0].timestamp(), reverse=True)
    header, *rows = table([_HEADER, *(cells for _, cells, _ in blocks)])
    yield header
    for row, (_, _, details) in zip(rows, blocks, strict=True):
        yield from (row, *(f"    {line}" for line in details))


def _run_cells(entry: HistoryEntry, upgrade: Upgrade | None) -> tuple[str, ...]:
    run = entry.run
    result, message = (
        (phase_of(upgrade), message_of(upgrade)) if upgrade and not run.result else (run.result, run.message)
    )
    cells = (
        route_of(run) or "-",
        *times(run.started, run.ended or now()),
        result,
        for_upgrade(entry.upgrade, message),
    )
    return entry.upgrade, str(run.id), *cells


def _details(entry: HistoryEntry) -> Iterator[str]:
    run = entry.run
    said = {"asked by": run.asked_by, "since": run.due, "from": some(run.previous)}
    if line := ", ".join(f"{word} {text}" for word, text in said.items() if text):
        yield line
    turns = ((each.host, *turn_cells(each.turn)) for each in entry.turns)
    if rows := [(host, f"{previous} -> {target}", *rest) for host, previous, target, *rest in turns]:
        yield from table(rows)
