"""What both commands print, made safe for a terminal, and how they end."""

import io
import json
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any

import msgspec

from agent.api.errors import AgentError, BadInput
from agent.api.units import spoken
from agent.api.waits import Wait
from agent.cli.suggestions import completed, for_upgrade

FAILED = 1
BAD_INPUT = 2
# As a shell reports SIGINT and SIGPIPE.
INTERRUPTED = 130
BROKEN_PIPE = 141

_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
_COLOURS = {"red": 31, "green": 32, "yellow": 33}

Row = tuple[str, str]


def clean(text: str) -> str:
    """One line, with nothing that a terminal would obey. A worker can write anything in its status."""
    plain = _COLOUR_CODE.sub("", text)
    return "".join(each if each.isprintable() else " " if each.isspace() else "" for each in plain)


def printable(text: str) -> str:
    """The form in which all text is printed: safe for a terminal, with its suggested commands complete."""
    return clean(completed(clean(text)))


def say(*lines: str, colour: str = "") -> None:
    painted = colour and sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    for line in map(printable, lines):
        print(f"\x1b[{_COLOURS[colour]}m{line}\x1b[0m" if painted else line, flush=True)


def note(*lines: str) -> None:
    """Print on stderr, which leaves stdout to the result."""
    for line in lines:
        print(printable(line), file=sys.stderr, flush=True)


def suggested(*words: str) -> str:
    """A command that is safe to paste, whatever names are in it."""
    return f"`{shlex.join(map(clean, words))}`"


def confirm(*warning: str, question: str, otherwise: str) -> None:
    """Ask, if there is a terminal to ask on."""
    if sys.stdin.isatty():
        note(*warning)
        print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise AgentError(otherwise)


def json_text(value: object) -> str:
    text = msgspec.json.format(msgspec.json.encode(value), indent=2).decode()
    # JSON allows C1 controls and bidi overrides unescaped.
    return re.sub(
        r"[^\n -~]", lambda found: found[0] if found[0].isprintable() else json.dumps(found[0])[1:-1], text
    )


def say_json(value: object) -> None:
    print(json_text(_with_each_text(completed, msgspec.to_builtins(value))), flush=True)


def json_about(upgrade: str, value: object) -> Any:
    """JSON data about one Upgrade among several, whose suggested commands name that Upgrade."""
    return _with_each_text(partial(for_upgrade, upgrade), msgspec.to_builtins(value))


def _with_each_text(change: Callable[[str], str], value: Any) -> Any:
    """JSON data with its messages changed. An object's spec and metadata are the user's own, and stay."""
    if isinstance(value, dict):
        own = ("spec", "metadata")
        return {key: item if key in own else _with_each_text(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_each_text(change, item) for item in value]
    return change(value) if isinstance(value, str) else value


def answer(as_json: bool, data: object, *lines: str) -> None:
    """Print a command's result: `data` if JSON was asked for, else the lines."""
    if as_json:
        say_json(data)
    else:
        say(*lines)


def say_objects(objects: Sequence[object]) -> None:
    """One object as itself, and several as a List, as kubectl does."""
    say_json(objects[0] if len(objects) == 1 else {"apiVersion": "v1", "kind": "List", "items": objects})


def labelled(rows: Iterable[Row]) -> list[str]:
    """A label and its text on each line. An empty label continues the last; an empty text is left out."""
    return [f"{label + ':' if label else '':<13}{text}" for label, text in rows if text]


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[clean(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def now() -> datetime:
    return datetime.now(UTC)


def moment(at: datetime, current: datetime) -> str:
    """A time, and how far it is from the current one."""
    at = at.astimezone(UTC)
    clock = at.strftime("%H:%M:%S UTC" if at.date() == current.date() else "%Y-%m-%d %H:%M UTC")
    past = (current - at).total_seconds()
    return f"{clock} ({spoken(past)} ago)" if past >= 0 else f"{clock} (in {spoken(-past)})"


def wait_rows(wait: Wait, current: datetime) -> list[Row]:
    deadline = moment(wait.deadline, current) if wait.deadline else ""
    overdue = wait.deadline is not None and wait.deadline.astimezone(UTC) <= current
    named = not wait.host or wait.reason.startswith(wait.host)
    return [
        ("Waiting", f"{wait.reason if named else f'{wait.host}: {wait.reason}'} [{wait.code}]"),
        ("  since", moment(wait.since, current) if wait.since else ""),
        ("  deadline", f"{deadline}, OVERDUE" if overdue else deadline),
        ("  remedy", wait.remedy),
    ]


def guarded(program: str, command: Callable[[], int], as_json: bool = False) -> int:
    """Run a command, and turn whatever ends it into a message and an exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            return command()
        except BrokenPipeError:
            raise
        except KeyboardInterrupt as interrupt:
            return _fail(program, AgentError(str(interrupt) or "interrupted"), INTERRUPTED, as_json)
        except AgentError as error:
            return _fail(program, error, BAD_INPUT if isinstance(error, BadInput) else FAILED, as_json)
        except OSError as error:
            remedy = "Run it as root." if isinstance(error, PermissionError) and os.geteuid() else ""
            cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
            return _fail(program, AgentError(cause, remedy), FAILED, as_json)
        except Exception as error:
            if os.environ.get("K0S_AGENT_TRACEBACK"):
                raise
            remedy = "This is a bug. Run it again with K0S_AGENT_TRACEBACK=1, and report what it prints."
            return _fail(program, AgentError(f"{type(error).__name__}: {error}", remedy), FAILED, as_json)
    except BrokenPipeError:
        # Python flushes stdout as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE


def _fail(program: str, error: AgentError, status: int, as_json: bool) -> int:
    first, *rest = f"{program}: {error}".split("\n")
    # Indented, so that quoted text cannot pass for a line of ours.
    note(first, *(line if line.startswith(" ") else f"  {line}" for line in rest))
    if as_json:
        say_json({"error": error.cause, "remedy": error.remedy})
    return status
