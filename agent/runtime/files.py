"""Reads files with size limits, writes them so that they survive a power cut, and hashes them."""

import errno
import hashlib
import io
import json
import os
import stat
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_MOST_DIGESTS = 32
# A file younger than this many seconds can change again within one tick of the file system's clock, and so
# keep its mtime. Its digest is therefore not cached.
SETTLED_AFTER = 2.0


class Digest(NamedTuple):
    # The file's device, inode, size and mtime.
    file: tuple[int, int, int, int]
    sha256: str
    # The file's ctime, or None if that was too recent to rely on when the file was hashed.
    ctime: int | None


_digests: dict[tuple[int, int, int, int], Digest] = {}


def open_regular(path: Path) -> io.BufferedReader:
    """Open a file for reading.

    Raise OSError for a pipe, socket or device, where even opening can block for ever.
    """
    mode = os.stat(path).st_mode
    if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
        raise OSError(errno.EINVAL, "Is a pipe, a socket or a device", str(path))
    # Open without blocking, since the file may have been replaced by a pipe after the check.
    return open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK | os.O_NOCTTY))


def read_bounded(path: Path, most: int) -> bytes:
    """Read a whole regular file.

    Raise OSError if it exceeds `most` bytes, which must be a whole number of MiB.
    """
    with open_regular(path) as file:
        data = file.read(most + 1) or b""
    if len(data) > most:
        raise OSError(errno.EFBIG, f"Is larger than {most >> 20} MiB", str(path))
    return data


def as_text(data: bytes, errors: str = "replace") -> str:
    """Decode a text file, which may be UTF-8 or the UTF-16 that PowerShell's `>` writes."""
    return data.decode(json.detect_encoding(data), errors)


def write_durably(path: Path, data: bytes, mode: int = 0o600) -> None:
    """Replace the file atomically. After a crash it holds either the old data or the new, never a part."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.", suffix=".new")
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fchmod(descriptor, mode)
            os.fsync(descriptor)
        os.replace(temporary, path)
    except BaseException:
        Path(temporary).unlink(missing_ok=True)
        raise
    sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    """Make the names in a folder durable. A file's own fsync does not cover its name."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sha256_of(path: Path, *, check_ctime: bool = False) -> str:
    """Return the file's SHA-256, which is cached until the file changes.

    `/proc/PID/exe` works, even if the binary was deleted. With `check_ctime`, the ctime must be unchanged too. That
    detects an edit whose mtime was set back, but also hashes the file again after a mere link or rename.
    """
    with open_regular(path) as file:
        status = os.fstat(file.fileno())
        key = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)
        if (known := _digests.get(key)) and (not check_ctime or known.ctime == status.st_ctime_ns):
            return known.sha256
        began = time.time()
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    if abs(began - status.st_mtime) > SETTLED_AFTER:
        ctime = status.st_ctime_ns if abs(began - status.st_ctime) > SETTLED_AFTER else None
        learn_digests([Digest(key, sha256, ctime)])
    return sha256


def known_digests() -> tuple[Digest, ...]:
    """Return the cache of `sha256_of`, so that another process of the agent need not hash the same files."""
    return tuple(_digests.values())


def learn_digests(digests: Iterable[Digest]) -> None:
    """Add checksums to the cache of `sha256_of`. A full cache is emptied first."""
    for digest in digests:
        if len(_digests) >= _MOST_DIGESTS:
            _digests.clear()
        _digests[digest.file] = digest


def hash_ahead(*paths: Path) -> None:
    """Fill the cache of `sha256_of` ahead of need. This is meant to run in a background thread."""
    for path in paths:
        with suppress(OSError):
            sha256_of(path, check_ctime=True)
