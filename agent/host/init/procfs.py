"""One process as the kernel lists it.

psutil gives start times by the wall clock, which jumps. These count from boot, so they identify a process.
"""

import os
from pathlib import Path
from typing import NamedTuple

from agent.files import open_regular


class Stat(NamedTuple):
    # The program's name, cut to 15 characters.
    name: str
    parent: int
    started: float


def read_stat(pid: int) -> Stat | None:
    """None if there is no such process, or only its zombie."""
    try:
        text = Path(f"/proc/{pid}/stat").read_text(errors="replace")
    except OSError:
        return None
    # The name may hold spaces and brackets of its own.
    head, _, rest = text.rpartition(")")
    fields = rest.split()
    # A process shows as a zombie once its first thread has ended, while the others still hold its files.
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
