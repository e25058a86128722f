"""Reads the files that the daemon saves. A file that is missing or unreadable is treated as absent."""

from pathlib import Path
from typing import TypeVar

import msgspec

from agent.api.host import Report
from agent.api.meta import Data
from agent.runtime import paths

T = TypeVar("T")

MOST_BYTES = 4 << 20


def saved_report() -> Report | None:
    """Return the status that the daemon last saved, for use while the daemon does not answer."""
    return _read(paths.REPORT_FILE, Report)


def saved_endpoints() -> tuple[str, ...]:
    """Return the URLs of the cluster's API servers, as the daemon last saved them."""
    return _read(paths.ENDPOINTS_FILE, tuple[str, ...]) or ()


class _Attempt(Data):
    hook_failures: tuple[str, ...] = ()


class _Journal(Data):
    attempt: _Attempt | None = None


def failed_hooks() -> tuple[str, ...]:
    """Return the hook failures of the restart in progress, which only the journal has until that restart ends."""
    journal = _read(paths.JOURNAL_FILE, _Journal)
    return journal.attempt.hook_failures if journal and journal.attempt else ()


def _read(path: Path, type: type[T]) -> T | None:
    try:
        with path.open("rb") as file:
            return msgspec.json.decode(file.read(MOST_BYTES), type=type)
    except (OSError, msgspec.DecodeError, UnicodeDecodeError):
        return None
