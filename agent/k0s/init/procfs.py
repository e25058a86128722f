"""Reads a process's name, parent and start time from /proc.

psutil gives start times by the wall clock, which can jump. The start times here are seconds since boot, so
together with the pid they identify a process.
"""

import os
from pathlib import Path
from typing import NamedTuple

from agent.runtime.files import open_regular


class Stat(NamedTuple):
    # The program's name, cut to 15 characters.
    name: str
    parent: int
    started: float


def read_stat(pid: int) -> Stat | None:
    """Return the process's /proc entry, or None if the process does not exist or is a zombie."""
    try:
        text = Path(f"/proc/{pid}/stat").read_text(errors="replace")
    except OSError:
        return None
    # The name is in parentheses, and may itself contain spaces and parentheses.
    head, _, rest = text.rpartition(")")
    fields = rest.split()
    # A process shows as a zombie as soon as its main thread ends, although its other threads may still hold
    # its files open. So it counts as gone only when the thread count (field 17 here) is at most 1.
    if not fields or (fields[0] in "ZX" and int(fields[17]) <= 1):
        return None
    return Stat(head.partition("(")[2], int(fields[1]), int(fields[19]) / os.sysconf("SC_CLK_TCK"))


def read_pid_file(path: Path) -> int | None:
    try:
        with open_regular(path) as file:
            pid = int(file.read(32))
    except (OSError, ValueError):
        return None
    return pid if 0 < pid < 1 << 31 else None
