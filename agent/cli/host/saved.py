"""What the daemon leaves on disk for agentctl. Any of it may be missing, or closed to this user."""

from pathlib import Path
from typing import TypeVar

import msgspec

from agent import paths
from agent.api.host import Report

T = TypeVar("T")

MOST_BYTES = 4 << 20


def saved_report() -> Report | None:
    return _read(paths.REPORT_FILE, Report)


def saved_endpoints() -> tuple[str, ...]:
    return _read(paths.ENDPOINTS_FILE, tuple[str, ...]) or ()


def _read(path: Path, type: type[T]) -> T | None:
    try:
        with path.open("rb") as file:
            return msgspec.json.decode(file.read(MOST_BYTES), type=type)
    except (OSError, msgspec.DecodeError, UnicodeDecodeError):
        return None
