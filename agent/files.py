"""Reading files within bounds, writing them so that they survive a power cut, and hashing them."""

import errno
import hashlib
import io
import os
import stat
import tempfile
import time
from contextlib import suppress
from pathlib import Path

_MOST_DIGESTS = 32
# A file this young can change again within one tick of the file system's clock, and keep its mtime.
_SETTLED_AFTER = 2.0
_digests: dict[tuple[int, int, int, int], str] = {}


def open_regular(path: Path) -> io.BufferedReader:
    """Raises OSError for a pipe or a device, where even the opening may never end."""
    mode = os.stat(path).st_mode
    if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
        raise OSError(errno.EINVAL, "Is a pipe, a socket or a device", str(path))
    # It may have been swapped since.
    return open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK | os.O_NOCTTY))


def read_bounded(path: Path, most: int) -> bytes:
    """All of a regular file. Raises OSError if it has more than `most` bytes, a whole number of MiB."""
    with open_regular(path) as file:
        data = file.read(most + 1) or b""
    if len(data) > most:
        raise OSError(errno.EFBIG, f"Is larger than {most >> 20} MiB", str(path))
    return data


def write_durably(path: Path, data: bytes, mode: int = 0o600) -> None:
    """Replace the file in one step. After a crash it holds the old data or the new, never a part."""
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


def sha256_of(path: Path) -> str:
    """The file's SHA-256, remembered until the file changes. `/proc/PID/exe` works, even if deleted."""
    with open_regular(path) as file:
        status = os.fstat(file.fileno())
        key = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)
        if known := _digests.get(key):
            return known
        settled = abs(time.time() - status.st_mtime) > _SETTLED_AFTER
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if settled:
        if len(_digests) >= _MOST_DIGESTS:
            _digests.clear()
        _digests[key] = digest
    return digest


def hash_ahead(*paths: Path) -> None:
    """For a thread, so that `sha256_of` has the answers when they are needed."""
    for path in paths:
        with suppress(OSError):
            sha256_of(path)
