"""Opens and creates directories as root, safely even if another user has put a symlink in the path."""

import errno
import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePosixPath
from typing import NamedTuple

from agent.api.errors import AgentError

_OPEN = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_RENAME_NOREPLACE = 1


class Access(NamedTuple):
    mode: int
    uid: int
    gid: int


_PARENT = Access(0o755, 0, 0)


@contextmanager
def open_directory(path: PurePosixPath, create: Access | None = None) -> Iterator[int]:
    """Open the directory without following any symlink, and yield its descriptor.

    If `create` is given, a missing directory is created with that mode and owner, along with any missing
    parents.
    """
    descriptor = os.open("/", _OPEN)
    try:
        for step in [*reversed(path.parents), path][1:]:
            if create and not _exists(descriptor, step.name):
                _make(descriptor, step.name, create if step == path else _PARENT)
            parent, descriptor = descriptor, _enter(descriptor, step)
            os.close(parent)
        yield descriptor
    finally:
        os.close(descriptor)


def _enter(parent: int, path: PurePosixPath) -> int:
    try:
        return os.open(path.name, _OPEN, dir_fd=parent)
    except NotADirectoryError:
        if stat.S_ISLNK(os.lstat(path.name, dir_fd=parent).st_mode):
            raise AgentError(
                f"{path} is a symlink, which the agent does not follow", "Name the real path in the Upgrade."
            ) from None
        raise AgentError(f"{path} is not a directory", "Move it away, or name another path.") from None


def _exists(parent: int, name: str) -> bool:
    try:
        os.lstat(name, dir_fd=parent)
    except FileNotFoundError:
        return False
    return True


def _make(parent: int, name: str, access: Access) -> None:
    # The agent never changes an existing directory, so a new one gets its owner and mode under a temporary
    # name and is then renamed. That name is the same each time, so that a retry cleans up after a crash.
    temporary = f".k0s-agent-{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}"
    with suppress(FileNotFoundError):
        os.rmdir(temporary, dir_fd=parent)
    os.mkdir(temporary, 0o700, dir_fd=parent)
    try:
        descriptor = os.open(temporary, _OPEN, dir_fd=parent)
        try:
            # Anyone who can write to the parent could have swapped in another user's directory, which must
            # not be given away by the chown.
            if os.listdir(descriptor):
                raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY))
            os.fchown(descriptor, access.uid, access.gid)
            os.fchmod(descriptor, access.mode)
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
        _rename_unless_taken(parent, temporary, name)
        os.fsync(parent)
    finally:
        with suppress(OSError):
            os.rmdir(temporary, dir_fd=parent)


def _rename_unless_taken(parent: int, old: str, new: str) -> None:
    import ctypes  # Imported here, because the daemon loads this module but only its children call this.

    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if renameat2 and renameat2(parent, os.fsencode(old), parent, os.fsencode(new), _RENAME_NOREPLACE) == 0:
        return
    # Older C libraries lack renameat2, and NFS lacks the flag. If a plain rename loses a race, it can replace
    # only an empty directory.
    if not _exists(parent, new):
        os.rename(old, new, src_dir_fd=parent, dst_dir_fd=parent)
