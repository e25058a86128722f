"""`agentctl history --local`: this host's turns and rollbacks, from its journal."""

import argparse
from datetime import UTC, datetime

from agent.api.errors import BadInput
from agent.api.host import Outcome, Turn
from agent.api.units import spoken
from agent.cli.output import say, say_json, table
from agent.host.state.journal import load_journal
from agent.runtime import paths

HEADER = ("FROM", "TO", "STARTED (UTC)", "TOOK", "RESULT", "MESSAGE")


def history(args: argparse.Namespace) -> int:
    if args.kubeconfig:
        raise BadInput("--local reads only this host's journal, so it takes no --kubeconfig")
    turns = [
        each
        for each in reversed(load_journal(paths.JOURNAL_FILE).turns)
        if args.upgrade in (None, _run(each)[0])
    ]
    if args.json:
        say_json({"turns": turns})
    elif turns:
        say(*table([("UPGRADE", "RUN", *HEADER), *((*_run(each), *turn_cells(each)) for each in turns)]))
    else:
        say("No turn has ended on this host.")
    return 0


def _run(turn: Turn) -> tuple[str, ...]:
    """Return the Upgrade's name and the run number for a turn, or dashes if the turn belongs to no run."""
    return tuple(turn.run.split("/")[:2]) if "/" in turn.run else ("-", "-")


def times(began: datetime, ended: datetime) -> tuple[str, str]:
    """Return the table cells for a start time and a duration."""
    return f"{began.astimezone(UTC):%Y-%m-%d %H:%M:%S}", spoken(max(0, (ended - began).total_seconds()))


def turn_cells(turn: Turn) -> tuple[str, ...]:
    message = turn.message or (f"backup: {turn.backup}" if turn.backup else "")
    outcome = "RolledBack, locally" if turn.local and turn.outcome is Outcome.ROLLED_BACK else turn.outcome
    return turn.previous or "-", turn.target or "-", *times(turn.began, turn.ended), outcome, message
