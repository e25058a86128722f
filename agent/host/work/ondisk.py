"""Whether the files of a kind of work are the old ones, the new ones, or someone else's."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from agent.files import sha256_of


class OnDisk(NamedTuple):
    # Both hold if the work changes nothing.
    old: bool = True
    new: bool = True
    # A file that someone else has changed.
    foreign: str = ""


def compare(path: str, old: str, new: str) -> OnDisk:
    """By SHA-256. A file that is missing or unreadable can be put right, so it is not someone else's."""
    now = ""
    with suppress(OSError):
        now = sha256_of(Path(path))
    return OnDisk(now == old, now == new, "" if now in ("", old, new) else path)
