"""Writing files so that they survive a power cut, and hashing them."""

import hashlib
import os
import tempfile
import time
from pathlib import Path

_MOST_DIGESTS = 32
# A file this young can change again within one tick of the file system's clock, and keep its mtime.
_SETTLED_AFTER = 2.0
_digests: dict[tuple[int, int, int, int], str] = {}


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
    with open(path, "rb") as file:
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
