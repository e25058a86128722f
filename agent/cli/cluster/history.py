"""`agentctl history` and `agentctl proven`: past runs and turns, and the releases that those runs have proven."""

import argparse
from collections.abc import Iterator
from datetime import UTC, datetime

import msgspec
from msgspec.structs import replace

from agent.api.errors import AgentError, BadInput
from agent.api.host import Outcome, Turn
from agent.api.kinds import HISTORY
from agent.api.meta import NAMESPACE, Json
from agent.api.records import HISTORY_NAME, History, HistoryEntry, HostTurn, read_history
from agent.api.units import some, spoken
from agent.api.upgrade import Upgrade
from agent.cli.cluster.access import Connection, connect, message_of, named, phase_of
from agent.cli.cluster.hostrows import route_of
from agent.cli.cluster.requester import server_time
from agent.cli.output import for_upgrade, note, now, say, say_json, table
from agent.coordinator.proven import read_proven_here
from agent.host.files.journal import load_journal
from agent.rollout.report.history import joined
from agent.runtime import paths

_HEADER = ("UPGRADE", "RUN", "VERSION", "STARTED (UTC)", "TOOK", "RESULT", "MESSAGE")

_TURN_HEADER = ("FROM", "TO", "STARTED (UTC)", "TOOK", "RESULT", "MESSAGE")


def history(args: argparse.Namespace) -> int:
    """Run `agentctl history`: list the stored runs, together with those that the Upgrades and Hosts report now."""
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


def proven(args: argparse.Namespace) -> int:
    """Print JSON with or without `-o json`, so that the output can always be published for `follow.provenBy`."""
    with connect(args) as cluster:
        # Listing the Hosts gives the client the other API servers, and a clear error if the CRDs are missing.
        cluster.hosts()
        say_json(read_proven_here(cluster.client, server_time(cluster.client)))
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
        previous, *cells = _turn_cells(each.turn)
        blocks.append(
            (each.turn.began, ("-", "-", *cells), [f"asked by root on {each.host}, from {previous}"])
        )
    blocks.sort(key=lambda block: block[0].timestamp(), reverse=True)
    header, *rows = table([_HEADER, *(cells for _, cells, _ in blocks)])
    yield header
    for row, (_, _, details) in zip(rows, blocks, strict=True):
        yield from (row, *(f"    {line}" for line in details))


def _run_cells(entry: HistoryEntry, upgrade: Upgrade | None) -> tuple[str, ...]:
    """Return a run's table row. A run that has not ended shows its Upgrade's present phase and message."""
    run = entry.run
    result, message = (
        (phase_of(upgrade), message_of(upgrade)) if upgrade and not run.result else (run.result, run.message)
    )
    cells = (
        route_of(run) or "-",
        *_times(run.started, run.ended or now()),
        result,
        for_upgrade(entry.upgrade, message),
    )
    return entry.upgrade, str(run.id), *cells


def _details(entry: HistoryEntry) -> Iterator[str]:
    """Yield the lines under a run's row: who asked for the run and why, and a row for each host's restart."""
    run = entry.run
    said = {"asked by": run.asked_by, "since": run.due, "from": some(run.previous)}
    if line := ", ".join(f"{word} {text}" for word, text in said.items() if text):
        yield line
    turns = ((each.host, *_turn_cells(each.turn)) for each in entry.turns)
    if rows := [(host, f"{previous} -> {target}", *rest) for host, previous, target, *rest in turns]:
        yield from table(rows)


def local_history(args: argparse.Namespace) -> int:
    """Run `agentctl history --local`: list this host's restarts and rollbacks from its journal, with no API."""
    if args.kubeconfig or args.context:
        raise BadInput("--local reads only this host's journal, so it takes no --kubeconfig or --context")
    turns = [
        each
        for each in reversed(load_journal(paths.JOURNAL_FILE).turns)
        if args.upgrade in (None, _upgrade_and_run(each)[0])
    ]
    if args.json:
        say_json({"turns": turns})
    elif turns:
        say(
            *table(
                [
                    ("UPGRADE", "RUN", *_TURN_HEADER),
                    *((*_upgrade_and_run(each), *_turn_cells(each)) for each in turns),
                ]
            )
        )
    else:
        say("No turn has ended on this host.")
    return 0


def _upgrade_and_run(turn: Turn) -> tuple[str, ...]:
    """Return the Upgrade's name and the run number for a turn, or dashes if the turn belongs to no run."""
    return tuple(turn.run.split("/")[:2]) if "/" in turn.run else ("-", "-")


def _times(began: datetime, ended: datetime) -> tuple[str, str]:
    """Return the table cells for a start time and a duration."""
    return f"{began.astimezone(UTC):%Y-%m-%d %H:%M:%S}", spoken(max(0, (ended - began).total_seconds()))


def _turn_cells(turn: Turn) -> tuple[str, ...]:
    message = turn.message or (f"backup: {turn.backup}" if turn.backup else "")
    outcome = "RolledBack, locally" if turn.local and turn.outcome is Outcome.ROLLED_BACK else turn.outcome
    return turn.previous or "-", turn.target or "-", *_times(turn.began, turn.ended), outcome, message
