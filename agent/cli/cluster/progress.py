"""Shows a run's progress and remaining time: as a live table on a terminal, and otherwise line by line."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from datetime import datetime
from math import ceil
from typing import NamedTuple, TextIO

from agent.api.host import Host, State
from agent.api.run import Run
from agent.api.units import seconds, spoken
from agent.api.upgrade import Phase, Upgrade, UpgradeSpec, UpgradeStatus
from agent.api.validation import checked
from agent.cli.cluster.hostrows import DRAINING, HostRow, probation_left, remark
from agent.cli.output import now, printable

_STYLES: dict[str, str] = {
    DRAINING: "yellow",
    State.UNKNOWN: "red",
    State.NO_AGENT: "red",
    State.BLOCKED: "red",
    State.STRANDED: "bold red",
    State.ROLLING_BACK: "red",
    State.ROLLED_BACK: "red",
    State.STAGING: "cyan",
    State.SWITCHING: "yellow",
    State.VERIFYING: "yellow",
    State.PROBATION: "yellow",
}


class Lines:
    """Shows progress as timestamped lines, for output that is not a terminal."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._headline = ""
        self._states: dict[str, object] = {}

    def tell(self, text: str) -> None:
        print(f"{now():%H:%M:%S} {printable(text)}", file=self._stream, flush=True)

    def show(self, headline: str, rows: Sequence[HostRow], left: str | None = None) -> None:
        """Print a line for each host that has changed, and the headline if that has changed.

        `left` is the run's remaining time. It changes constantly, so a change in it alone prints nothing.
        """
        for row in rows:
            if self._states.get(row.name) != (news := _change_key(row)):
                self._states[row.name] = news
                running = f" on {row.version}" if row.version else ""
                running += f", for {row.target}" if row.target not in ("", row.version) else ""
                self.tell(f"{row.name}: {row.state}{running}" + (f": {row.message}" if row.message else ""))
        if headline != self._headline:
            self._headline = headline
            self.tell(f"{headline} ({left})" if left else headline)


def _change_key(row: HostRow) -> object:
    """Return a value that changes whenever the host's row deserves a new line.

    During probation, the value changes each time the remaining time halves, down to 8 s.
    """
    countdown = ((row.probation_left or 0) // 8).bit_length()
    # The target is included because a host repeats the same states for each intermediate release.
    return row.state, row.target, row.code, countdown, row.message if row.draining else ""


class LiveTable:
    """A table that is redrawn in place. Strings are wrapped in `Text`, so that rich does not parse them as markup."""

    def __init__(self, stream: TextIO) -> None:
        from rich.console import Console
        from rich.live import Live

        console = Console(file=stream, no_color=bool(os.environ.get("NO_COLOR")))
        self.live = Live(console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False)

    def tell(self, text: str) -> None:
        from rich.text import Text

        self.live.console.print(Text(f"{now():%H:%M:%S} {printable(text)}"))

    def show(self, headline: str, rows: Sequence[HostRow], left: str | None = None) -> None:
        from rich.console import Group
        from rich.table import Table
        from rich.text import Text

        shown = rows_that_fit(rows, max(self.live.console.height - 6, 3))
        grid = Table(box=None, pad_edge=False, expand=True)
        for title in ("HOST", "VERSION", "NEXT", "STATE"):
            grid.add_column(title, no_wrap=True)
        grid.add_column("MESSAGE", no_wrap=True, ratio=1)
        for row in shown:
            state = Text(row.state, style=_STYLES.get(row.state, ""))
            cells = (row.name, row.version, row.target if row.target != row.version else "")
            grid.add_row(
                *(Text(printable(cell) or "-") for cell in cells), state, Text(printable(remark(row)))
            )
        more = [Text(f"and {len(rows) - len(shown)} more hosts")] if len(shown) < len(rows) else []
        last = Text(printable(f"{headline} ({left})" if left else headline), style="bold")
        self.live.update(Group(grid, *more, last), refresh=True)


def rows_that_fit(rows: Sequence[HostRow], room: int) -> list[HostRow]:
    """Return at most `room` rows in their original order, preferring hosts that hold a slot, then busy hosts."""
    ranked = sorted(rows, key=lambda row: (row.slot is None, row.phase in (State.IDLE, State.PREPARED)))
    kept = {row.name for row in ranked[:room]}
    return [row for row in rows if row.name in kept]


Progress = Lines | LiveTable


def progress_stream(as_json: bool) -> TextIO:
    return sys.stderr if as_json else sys.stdout


@contextlib.contextmanager
def progress(as_json: bool) -> Iterator[Progress]:
    stream = progress_stream(as_json)
    if stream.isatty() and os.environ.get("TERM") not in ("dumb", "unknown"):
        table = LiveTable(stream)
        with table.live:
            yield table
    else:
        yield Lines(stream)


def time_left(upgrade: Upgrade, hosts: Sequence[Host], current: datetime) -> str | None:
    """Describe the run's remaining time, or return None if there is no estimate.

    The estimate uses the pace of the hosts that have finished. If that pace is unknown or unreliable, the sum
    of the remaining probations is given as a minimum.
    """
    status, run = upgrade.status, upgrade.status.run
    if not (run and run.ready and _is_rolling_forward(status, run)):
        return None
    turns = _turns(upgrade, run, hosts, current)
    least = sum(turns.coming)
    if turns.last_ended and _pace_holds(upgrade, run):
        # The average time that a host's turn takes apart from probation: the drain, the restart and the checks.
        work = max((turns.last_ended - run.ready).total_seconds() - sum(turns.past), 0) / len(turns.past)
        this_turn = 0 if turns.on_probation else max(work - (current - turns.last_ended).total_seconds(), 0)
        if (left := least + this_turn + work * (len(turns.coming) - 1)) >= 1:
            return f"about {spoken(left)} left"
    return f"at least {spoken(least)} left" if least >= 1 else None


def _is_rolling_forward(status: UpgradeStatus, run: Run) -> bool:
    return (
        status.phase is Phase.ROLLING
        and bool(run.restarts and status.behind)
        and not (run.rollback or run.halt)
    )


class _Turns(NamedTuple):
    # The seconds of probation of each turn that has ended, and of each turn that has not.
    past: list[float]
    coming: list[float]
    last_ended: datetime | None
    # Whether the turn in progress has only its probation left.
    on_probation: bool


def _turns(upgrade: Upgrade, run: Run, hosts: Sequence[Host], current: datetime) -> _Turns:
    """Return the probation of the run's past and remaining restarts, for an estimate of the time that is left.

    A turn is one host's restart, and its probation is the time for which the new k0s must then stay healthy.
    """
    spec, status = checked(upgrade.spec), upgrade.status
    selected, unfinished = set(run.hosts) - {*status.skipped, *status.absent}, set(status.behind)
    behind, done, ends, workers = [], [], [], 0
    for host in (each for each in hosts if each.name in selected):
        workers += not host.spec.controller
        if host.name in unfinished:
            behind.append(host)
        elif ended := _turn_ended(host, run):
            done.append(host)
            ends.append(ended)
    budget = spec.workers.budget(workers)
    coming = _probations(spec, behind, budget, canary=all(host.spec.controller for host in done))
    remaining = [rest for host in behind if (rest := probation_left(host, current)) is not None]
    if remaining:
        coming[0] = max(remaining)
    return _Turns(
        _probations(spec, done, budget, canary=True), coming, max(ends, default=None), bool(remaining)
    )


def _turn_ended(host: Host, run: Run) -> datetime | None:
    """Return when the host finished its restart in this run, or None if it has not."""
    order = host.spec.order
    return order.at if order.closed and order.at and run.ready and order.at >= run.ready else None


def _probations(spec: UpgradeSpec, hosts: Sequence[Host], budget: int, canary: bool) -> list[float]:
    """Return how many seconds k0s must stay healthy after each of these hosts' restarts, in order.

    `budget` workers go down together, and count once. With `canary`, the first worker goes alone, and is watched at
    least as long as a controller.
    """
    trial, later = seconds(spec.probation), seconds(spec.workers.probation)
    workers = sum(not host.spec.controller for host in hosts)
    first = [max(trial, later)] if canary and workers else []
    return [trial] * (len(hosts) - workers) + first + [later] * ceil((workers - len(first)) / budget)


def _pace_holds(upgrade: Upgrade, run: Run) -> bool:
    """Return whether the run's pace so far predicts the rest.

    It does not if the Upgrade has maintenance windows, if the run passes through intermediate releases, or if
    the elapsed time includes a pause or a stall.
    """
    resumed = (each.last_transition_time for each in upgrade.status.conditions if each.type == "Reconciling")
    interrupted = any(run.ready and at > run.ready for at in resumed)
    return not (upgrade.spec.windows or run.path or interrupted)
