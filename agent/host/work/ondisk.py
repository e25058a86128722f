"""Whether the files of a kind of work are the old ones, the new ones, or someone else's."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from agent.runtime.files import sha256_of


class OnDisk(NamedTuple):
    # Both are true if the work changes no file.
    old: bool = True
    new: bool = True
    # A file that someone else has changed.
    foreign: str = ""


def compare(path: str, old: str, new: str) -> OnDisk:
    """Compare a file with its old and new SHA-256 digests.

    A missing or unreadable file can be put back, so it does not count as someone else's change.
    """
    now = ""
    with suppress(OSError):
        now = sha256_of(Path(path))
    return OnDisk(now == old, now == new, "" if now in ("", old, new) else path)
