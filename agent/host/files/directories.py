"""Creates and checks the directories that an Upgrade asks for. Problems are returned in the status, not raised.

The agent runs as root, so it follows no symlink: another user may have put one in the path.
"""

import errno
import grp
import hashlib
import os
import pwd
import shlex
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from agent.api.directory import Directory
from agent.api.errors import AgentError
from agent.api.host import DirectorySet, DirectoryStatus
from agent.api.units import seconds, some
from agent.host.hooks import run_hooks
from agent.runtime.config import Config
from agent.runtime.paths import CONFIG_FILE, HOOKS_DIR, RUN_DIR, STATE_DIR

_OPEN = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_RENAME_NOREPLACE = 1
DEFAULT_DATA_DIR = Path("/var/lib/k0s")
# chown treats the highest 32-bit id as "do not change".
_NO_ID = 2**32 - 1


class Access(NamedTuple):
    mode: int
    uid: int
    gid: int


_PARENT = Access(0o755, 0, 0)


def in_place(wanted: DirectorySet, config: Config, data_dir: Path = DEFAULT_DATA_DIR) -> DirectoryStatus:
    """Report whether every directory exists and has its `mustContain` files. This changes nothing."""
    faults: list[AgentError] = []
    notes: list[str] = []
    for directory in wanted.directories:
        try:
            _check_allowed(directory, config, data_dir)
            notes += _inspect(directory)
        except AgentError as fault:
            faults.append(fault)
    if faults:
        return _not_ready(wanted, faults)
    remedy = "The agent never changes an existing directory. If the difference matters, use chown and chmod."
    return DirectoryStatus(wanted.upgrade, wanted.hash, True, "; ".join(notes), remedy if notes else "")


def provide(wanted: DirectorySet, config: Config, data_dir: Path = DEFAULT_DATA_DIR) -> DirectoryStatus:
    """Run the before-prepare hooks, create the missing directories, and run the after-prepare hooks.

    The directories are checked only after that, so that a hook can supply the files that they must contain.
    """
    env = {
        "K0S_AGENT_UPGRADE": wanted.upgrade,
        "K0S_AGENT_DIRECTORIES": "\n".join(directory.path for directory in wanted.directories),
    }
    try:
        # Hooks trust the paths that they are given, so check every path before running a hook.
        for directory in wanted.directories:
            _check_allowed(directory, config, data_dir)
        run_hooks("before-prepare", env, seconds(config.hook_timeout))
        # Create parents first, or a requested directory could be created implicitly, with the wrong owner and
        # mode.
        for directory in sorted(wanted.directories, key=lambda each: PurePosixPath(each.path).parts):
            _make(directory)
        run_hooks("after-prepare", env, seconds(config.hook_timeout))
    except AgentError as fault:
        return _not_ready(wanted, [fault])
    return in_place(wanted, config, data_dir)


def _not_ready(wanted: DirectorySet, faults: list[AgentError]) -> DirectoryStatus:
    finding = "; ".join(fault.cause for fault in faults)
    remedy = " ".join(dict.fromkeys(fault.remedy for fault in faults if fault.remedy))
    return DirectoryStatus(wanted.upgrade, wanted.hash, False, finding, remedy)


def _check_allowed(directory: Directory, config: Config, data_dir: Path) -> None:
    """Refuse a directory whose path is malformed, is reserved, or is outside this host's `allowedDirectories`."""
    path = PurePosixPath(directory.path)
    if path.root != "/" or ".." in path.parts or not directory.path.isprintable():
        raise AgentError(f"{directory.path!r} is not a plain absolute path", "Correct the Upgrade.")
    for name in directory.must_contain:
        if name.startswith("/") or ".." in name.split("/") or not name.isprintable():
            raise AgentError(f"mustContain {name!r} is not a path inside {path}", "Correct the Upgrade.")
    _check_not_reserved(path, data_dir)
    if not any(path.is_relative_to(prefix) for prefix in config.allowed_directories):
        raise AgentError(
            f"{path} is not under this host's allowed directories ({', '.join(config.allowed_directories)})",
            f"Name another path, or add it to allowedDirectories in {CONFIG_FILE}.",
        )


def _check_not_reserved(path: PurePosixPath, data_dir: Path) -> None:
    """Refuse a path among the agent's own files, or among k0s's keys and manifests."""
    of_k0s = [Path(root, name) for root in (data_dir, DEFAULT_DATA_DIR) for name in ("pki", "manifests")]
    for reserved in (CONFIG_FILE.parent, STATE_DIR, RUN_DIR, *of_k0s):
        if path.is_relative_to(reserved) or path.is_relative_to(os.path.realpath(reserved)):
            owner = "k0s" if reserved in of_k0s else "the agent"
            raise AgentError(f"{path} is not allowed: {reserved} belongs to {owner}", "Name another path.")
    if any(part.startswith(".k0s-agent") for part in path.parts):
        raise AgentError(f"{path} is not allowed: .k0s-agent belongs to the agent", "Name another path.")


def _make(directory: Directory) -> None:
    path = PurePosixPath(directory.path)
    try:
        with _open_directory(path, None if os.path.lexists(path) else _access(directory)) as descriptor:
            # Check the mode now, because the after-prepare hooks may put keys in the directory.
            _check_not_too_open(directory, os.fstat(descriptor))
    except OSError as error:
        raise AgentError(f"cannot make {path}: {error.strerror}", "Check that file system.") from error


def _check_not_too_open(directory: Directory, status: os.stat_result) -> None:
    """Refuse a directory that gives its group or others more access than the Upgrade asks for."""
    mode, wanted = stat.S_IMODE(status.st_mode), int(directory.mode, 8)
    # An Upgrade that sets no mode gets the default mode, which is not enforced on an existing directory.
    if directory.mode != Directory(directory.path).mode and mode & ~wanted & (stat.S_IRWXG | stat.S_IRWXO):
        raise AgentError(
            f"{directory.path} has mode {mode:04o}, which gives other users more access than {wanted:04o}",
            f"Run `chmod {wanted:04o} {shlex.quote(directory.path)}`, or change the mode in the Upgrade.",
        )


def _inspect(directory: Directory) -> list[str]:
    """Return notes on how the directory's mode and owner differ from the request. Raises if it is not ready."""
    path = PurePosixPath(directory.path)
    try:
        with _open_directory(path) as descriptor:
            status = os.fstat(descriptor)
            missing = [
                name for name in directory.must_contain if not os.access(name, os.F_OK, dir_fd=descriptor)
            ]
    except FileNotFoundError:
        raise AgentError(f"{path} does not exist") from None
    except OSError as error:
        raise AgentError(f"cannot open {path}: {error.strerror}", "Check that file system.") from error
    _check_not_too_open(directory, status)
    if missing:
        raise AgentError(
            f"{path} lacks {some(missing)}",
            f"Put the files there, or have a hook in {HOOKS_DIR / 'after-prepare'} supply them.",
        )
    try:
        access = _access(directory)
    except AgentError as fault:
        return [fault.cause]
    notes = []
    if (mode := stat.S_IMODE(status.st_mode)) != access.mode:
        notes.append(f"{path} has mode {mode:04o}, not {access.mode:04o}")
    if status.st_uid != access.uid or (":" in directory.owner and status.st_gid != access.gid):
        notes.append(f"{path} is owned by {status.st_uid}:{status.st_gid}, not {directory.owner}")
    return notes


def _access(directory: Directory) -> Access:
    """Resolve the directory's mode and owner. The group defaults to root's, as with `install -d -o USER`."""
    user, _, group = directory.owner.partition(":")
    uid = _id(directory, "user", user, lambda name: pwd.getpwnam(name).pw_uid)
    gid = _id(directory, "group", group or "0", lambda name: grp.getgrnam(name).gr_gid)
    return Access(int(directory.mode, 8), uid, gid)


def _id(directory: Directory, kind: str, name: str, look_up: Callable[[str], int]) -> int:
    """The numeric id of a user or a group, which the Upgrade gives by name or by number."""
    try:
        return int(name) if name.isdecimal() and int(name) < _NO_ID else look_up(name)
    except (KeyError, ValueError):
        raise AgentError(
            f"this host has no {kind} {name!r} to own {directory.path}",
            f"Create the {kind}, or give the owner as a number.",
        ) from None


@contextmanager
def _open_directory(path: PurePosixPath, create: Access | None = None) -> Iterator[int]:
    """Open the directory without following any symlink, and yield its descriptor.

    If `create` is given, a missing directory is created with that mode and owner, along with any missing
    parents.
    """
    descriptor = os.open("/", _OPEN)
    try:
        for step in [*reversed(path.parents), path][1:]:
            if create and not _exists(descriptor, step.name):
                _make_atomically(descriptor, step.name, create if step == path else _PARENT)
            parent, descriptor = descriptor, _enter(descriptor, step)
            os.close(parent)
        yield descriptor
    finally:
        os.close(descriptor)


def _enter(parent: int, path: PurePosixPath) -> int:
    """Open a subdirectory of the open directory `parent`, refusing a symlink."""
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


def _make_atomically(parent: int, name: str, access: Access) -> None:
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
