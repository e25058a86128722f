"""Downloading a large file: resumed, bounded, and hashed as it is written."""

import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from agent.api.errors import AgentError, BadInput
from agent.host.stage.contents import is_html
from agent.host.stage.remote import Remote
from agent.host.stage.urls import shown

# Four times the size of a k0s release.
SIZE_LIMIT = 1 << 30
# A download must not take the last of a disk that k0s is using.
_HEADROOM = 16 << 20


def fetch(remote: Remote, url: str, sha256: str, partial: Path, progress: Callable[[int, int], None]) -> None:
    """Make `partial` a file with that hash, going on from whatever it holds. It is not executable."""
    descriptor = os.open(partial, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    with open(descriptor, "r+b") as file:
        os.fchmod(descriptor, 0o600)
        actual, resumed = _complete(file, remote, url, sha256, partial.parent, progress)
        if actual != sha256 and resumed:
            # The older part may be at fault: a power cut tore it, or the mirror has been mended since.
            file.truncate(0)
            actual, _ = _complete(file, remote, url, sha256, partial.parent, progress)
        if actual != sha256:
            file.seek(0)
            page = " is an HTML page, not k0s. It" if is_html(file.read(1024)) else ""
            raise BadInput(
                f"{shown(url)}{page} has SHA-256 {actual}, but the expected checksum is {sha256}",
                "Nothing was installed. Correct the checksum or the URL, or replace the file there.",
            )


def _complete(
    file: BinaryIO, remote: Remote, url: str, sha256: str, folder: Path, progress: Callable[[int, int], None]
) -> tuple[str, bool]:
    """Fetch the rest of the file. Returns its hash, and whether it has a part from before."""
    file.seek(0)
    digest = hashlib.sha256()
    while chunk := file.read(1 << 20):
        digest.update(chunk)
    if digest.hexdigest() == sha256:
        return sha256, True
    with remote.open(url, file.tell()) as body:
        if body.start == 0:
            digest = hashlib.sha256()
            file.seek(0)
            file.truncate()
        _check_size(url, body.size)
        _check_room(folder, max(0, body.size - body.start))
        progress(body.start, body.size)
        for chunk in body.chunks:
            _check_size(url, file.tell() + len(chunk))
            file.write(chunk)
            digest.update(chunk)
            progress(file.tell(), body.size)
    return digest.hexdigest(), body.start > 0


def _check_size(url: str, size: int) -> None:
    if size > SIZE_LIMIT:
        raise BadInput(
            f"{shown(url)} is larger than {SIZE_LIMIT >> 20} MiB, so it is not k0s", "Check the URL."
        )


def _check_room(folder: Path, size: int) -> None:
    free, needed = shutil.disk_usage(folder).free, size + _HEADROOM
    if free < needed:
        raise AgentError(
            f"the download needs {needed >> 20} MiB of disk in {folder.parent}; {free >> 20} MiB is free",
            "Free some space there.",
        )
