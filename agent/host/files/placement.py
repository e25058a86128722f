"""Installs a new k0s binary and config, and restores the old ones.

A file is replaced only by a rename from the staging folder `.k0s-agent/` beside it. That folder is on the
same file system, so the path always holds a complete file. Every function is safe to repeat, and to interrupt
at any point.
"""

import errno
import fcntl
import os
import re
import shutil
import stat
import struct
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from agent.api.errors import AgentError
from agent.host.state.values import Kept
from agent.runtime.files import sha256_of, sync_folder

_PREVIOUS = ".previous"
# A second hard link to the previous file. It is made in advance, so that a rollback needs only a rename.
_SPARE = ".spare"
_NEXT = ".next"
_RESERVE = ".k0s-agent-reserve"
_STORES = ("/nix/store", "/gnu/store")
_ACCESS_ATTRIBUTES = ("security.selinux", "system.posix_acl_access")
_FS_IOC_GETFLAGS = 0x80006601 | struct.calcsize("l") << 16
_IMMUTABLE_OR_APPEND_ONLY = 0x10 | 0x20


def staging_folder(binary: Path) -> Path:
    """The agent's folder beside a file, which holds the file's next and previous versions on the same file system."""
    return binary.parent / ".k0s-agent"


def scratch_folder(binary: Path) -> Path:
    """The folder for the downloads of `agentctl check --cluster`, apart from the files that a run has staged."""
    return binary.parent / ".k0s-agent-check"


def make_staging_folder(binary: Path) -> Path:
    """Create the agent's folder beside a file, and refuse an existing one that another user could write to."""
    folder = staging_folder(binary)
    with suppress(FileExistsError):
        folder.mkdir(0o755)
        folder.chmod(0o755)
        sync_folder(folder.parent)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise AgentError(f"{folder} is not a directory that only the agent can write to", "Remove it.")
    return folder


def cannot_replace(binary: Path, runs: bool = True) -> AgentError | None:
    """Return why renaming over this file would fail or be wrong, or None if it can be replaced.

    Pass `runs=False` for a file that is not a program. Nothing is changed.
    """
    folder = Path(os.path.realpath(binary.parent))
    managed = "Upgrade k0s through the operating system, or run it from a writable directory."
    for store in _STORES:
        if folder.is_relative_to(store) or Path(os.path.realpath(binary)).is_relative_to(store):
            return AgentError(f"{binary} is in {store}, so the operating system manages it", managed)
    try:
        flags = os.statvfs(folder).f_flag
    except OSError as error:
        return AgentError(f"cannot use {binary.parent}: {error.strerror}", "Restore that directory.")
    if flags & os.ST_RDONLY:
        return AgentError(f"{binary} is on a read-only mount, so the operating system manages it", managed)
    if runs and flags & os.ST_NOEXEC and binary.is_symlink():
        return AgentError(
            f"{binary} is a symlink on a noexec mount, so a binary in its place could not run",
            "Have the service run the symlink's target.",
        )
    if _is_mount_point(folder / binary.name):
        return AgentError(
            f"{binary} is a bind mount, which cannot be replaced",
            "Mount the directory that holds it, or change it where it is mounted from.",
        )
    for path in (folder / binary.name, folder):
        if _is_immutable(path):
            return AgentError(f"{path} is immutable or append-only", f"Run `chattr -ia {path}`.")
    return None


def _is_mount_point(path: Path) -> bool:
    # Read mountinfo, because stat cannot detect a bind mount from the same file system: the device is the same.
    escaped = re.sub(rb"[ \t\n\\]", lambda found: b"\\%03o" % found[0][0], bytes(path))
    with suppress(OSError), open("/proc/self/mountinfo", "rb") as mounts:
        return any(line.split(b" ")[4] == escaped for line in mounts)
    return False


def _is_immutable(path: Path) -> bool:
    # Errors are ignored, because symlinks and some file systems have no such flags.
    with suppress(OSError), _opened(path, os.O_NOFOLLOW | os.O_NONBLOCK) as descriptor:
        (flags,) = struct.unpack_from("i", fcntl.ioctl(descriptor, _FS_IOC_GETFLAGS, bytes(8)))
        return bool(flags & _IMMUTABLE_OR_APPEND_ONLY)
    return False


def swap_in(path: Path, incoming: Path, set_aside: Path | None = None) -> None:
    """Replace `path` with `incoming`, a complete file in its staging folder, so that the change survives a power cut.

    Every binary, config and drop-in gets into place through this function, on the way forward and on the way
    back. If `set_aside` is given, the outgoing file is kept there as a hard link.
    """
    if set_aside and os.path.lexists(path):
        add_hard_link(path, set_aside)
    _rename(incoming, path)
    if set_aside:
        sync_folder(set_aside.parent)


def keep_binary(binary: Path, running_exe: Path) -> Kept:
    """Save the running k0s binary for a rollback. Call this before stopping k0s."""
    with explained(f"keep {binary} for a rollback"):
        make_staging_folder(binary)
        sha256 = sha256_of(running_exe)
        if _has_sha256(binary, sha256):
            _link(binary, _beside(binary, _NEXT))
        else:
            _copy(running_exe, _beside(binary, _NEXT))
        return Kept(sha256, str(_keep_next(binary)))


def keep_config(config_file: Path, kept: Kept) -> Kept:
    """Save a copy of k0s.yaml for a rollback, and return `kept` with that copy recorded."""
    config = _real(config_file)
    if not config.exists():
        return replace(kept, config_was_missing=True)
    if error := cannot_replace(config):
        raise error
    with explained(f"keep {config} for a rollback"):
        make_staging_folder(config)
        # Make a copy, because an editor that writes in place would also change a hard link.
        _copy(config, _beside(config, _NEXT))
        previous = _keep_next(config)
        return replace(kept, config_sha256=sha256_of(previous), config=str(previous))


def _keep_next(path: Path) -> Path:
    """Make the `.next` file the saved `.previous` file, with a spare hard link, and return its path."""
    previous = _beside(path, _PREVIOUS)
    _beside(path, _SPARE).unlink(missing_ok=True)
    _rename(_beside(path, _NEXT), previous)
    _link(previous, _beside(path, _SPARE))
    sync_folder(previous.parent)
    return previous


def install_binary(binary: Path, staged: Path) -> None:
    """Replace the binary with the staged file. The staged file is kept, so that another attempt can use it."""
    with explained(f"install {staged} as {binary}"):
        make_staging_folder(binary)
        _set_own_mtime(staged, (binary, _beside(binary, _PREVIOUS)))
        copy_access(binary, staged, default_mode=0o755)
        _link(staged, _beside(binary, _NEXT))
        swap_in(binary, _beside(binary, _NEXT))


def install_config(config_file: Path, text: str) -> None:
    config = _real(config_file)
    with explained(f"write {config}"):
        config.parent.mkdir(0o755, parents=True, exist_ok=True)
        make_staging_folder(config)
        new = _beside(config, _NEXT)
        with open(_create(new), "wb") as file:
            file.write(text.encode())
        copy_access(config, new, default_mode=0o600)
        swap_in(config, new)


def _set_own_mtime(staged: Path, others: Collection[Path]) -> None:
    # k0s reuses an extracted component if its size is right and its mtime equals the k0s binary's. So the new
    # binary's mtime must differ from the old one's. Whole seconds are compared, since the data directory's
    # file system may not store fractions.
    taken = {int(other.stat().st_mtime) for other in others if other.exists() and not other.samefile(staged)}
    mtime = int(staged.stat().st_mtime)
    if mtime in taken:
        os.utime(staged, (max(taken) + 1, max(taken) + 1))


def restore_binary(binary: Path, kept: Kept) -> None:
    """Put the old binary back. Like `restore_config`, this needs no free space, and keeps the saved copy."""
    with explained(f"restore {binary}"):
        _put_back(binary, Path(kept.binary), kept.sha256)


def restore_config(config_file: Path, kept: Kept) -> None:
    config = _real(config_file)
    with explained(f"restore {config}"):
        if kept.config:
            _put_back(config, Path(kept.config), kept.config_sha256)
        elif kept.config_was_missing and config.exists():
            config.unlink()
            sync_folder(config.parent)


def _put_back(path: Path, previous: Path, sha256: str) -> None:
    """Restore the file with this SHA-256 at `path`, from `previous` or from any other saved copy that is intact."""
    if _has_sha256(path, sha256):
        sync_folder(path.parent)
        return
    spare = previous.with_suffix(_SPARE)
    # Any copy with the right checksum will do, including the binaries kept for a later rollback (kept-*).
    copies = (previous, spare, *sorted(previous.parent.glob("kept-*")))
    found = next((each for each in copies if _has_sha256(content_of(path, each), sha256)), None)
    if found is None:
        raise AgentError(
            f"cannot restore {path}: {content_of(path, previous)} is gone or was changed",
            f"Put the file with SHA-256 {sha256} at {path}.",
        )
    if not (os.path.lexists(spare) and os.path.samestat(spare.lstat(), found.lstat())):
        _link(found, spare)
    swap_in(path, spare)


def content_of(path: Path, aside: Path) -> Path:
    """Return the path from which to read `aside`, a file that was set aside from `path`.

    If `aside` is a relative symlink, its target is resolved against the directory that it came from.
    """
    return path.parent / aside.readlink() if aside.is_symlink() else aside


def reserve(data_dir: Path, size: int) -> None:
    """Reserve the disk space that the old k0s needs to extract its components again after a rollback."""
    try:
        with _opened(data_dir / _RESERVE, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW) as descriptor:
            if size > 0:
                os.posix_fallocate(descriptor, 0, size)
            os.ftruncate(descriptor, size)
    except OSError as error:
        release_reserve(data_dir)
        cause = f"cannot reserve {size >> 20} MiB in {data_dir} for a rollback: {error.strerror}"
        raise AgentError(cause, "Free some space there.") from error


def release_reserve(data_dir: Path) -> None:
    with suppress(OSError):
        (data_dir / _RESERVE).unlink()


def prune(binary: Path, keep: Collection[str]) -> None:
    """Empty the staging folder, except for the paths in `keep` and the files that a rollback needs."""
    folder = staging_folder(binary)
    if folder.is_symlink():
        return
    with suppress(OSError):
        for path in list(folder.iterdir()):
            if str(path) not in keep and path.suffix not in (_PREVIOUS, _SPARE):
                with suppress(OSError):
                    path.unlink()
        folder.rmdir()


def copy_access(model: Path, path: Path, default_mode: int) -> None:
    """Give `path` the owner, mode, ACL and SELinux label of `model`, if that exists, and sync it."""
    with _opened(path, os.O_NOFOLLOW) as descriptor:
        if model.exists():
            status = model.stat()
            os.fchown(descriptor, status.st_uid, status.st_gid)
            os.fchmod(descriptor, stat.S_IMODE(status.st_mode))
            for name in _ACCESS_ATTRIBUTES:
                # An SELinux label from a mount option cannot be set, but it already matches, so set only what
                # differs.
                if (value := _attribute(model, name)) and value != _attribute(path, name):
                    os.setxattr(descriptor, name, value)
        else:
            os.fchmod(descriptor, default_mode)
        os.fsync(descriptor)


def _attribute(path: Path, name: str) -> bytes:
    try:
        return os.getxattr(path, name)
    except OSError as error:
        if error.errno in (errno.ENODATA, errno.ENOTSUP):
            return b""
        raise


def _has_sha256(path: Path, sha256: str) -> bool:
    # Treat an unreadable file as different, so that a damaged new file cannot block a rollback.
    with suppress(OSError):
        return sha256_of(path) == sha256
    return False


def _real(config_file: Path) -> Path:
    """Resolve symlinks. A symlinked config is changed at its target, whereas a symlinked binary is replaced."""
    return Path(os.path.realpath(config_file))


def _beside(path: Path, suffix: str) -> Path:
    """The path in the staging folder of a version of this file, such as `.next` or `.previous`."""
    return staging_folder(path) / f"{path.name}{suffix}"


def _create(path: Path) -> int:
    # Remove any leftover file first, because it may be a hard link to a file that is in use.
    path.unlink(missing_ok=True)
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)


def _copy(source: Path, target: Path) -> None:
    try:
        with open(source, "rb") as old, open(_create(target), "wb") as new:
            shutil.copyfileobj(old, new)
            status = os.fstat(old.fileno())
        os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
        copy_access(source, target, default_mode=0o700)
    except OSError:
        target.unlink(missing_ok=True)
        raise


def add_hard_link(source: Path, target: Path) -> None:
    """Atomically create `target`, in a staging folder, as a hard link to `source`."""
    _link(source, target.with_suffix(_NEXT))
    _rename(target.with_suffix(_NEXT), target)


def add_copy(source: Path, target: Path) -> None:
    """Atomically create `target`, in a staging folder, as a copy of `source`."""
    _copy(source, target.with_suffix(_NEXT))
    _rename(target.with_suffix(_NEXT), target)


def _link(source: Path, target: Path) -> None:
    target.unlink(missing_ok=True)
    os.link(source, target, follow_symlinks=False)


def _rename(source: Path, target: Path) -> None:
    os.replace(source, target)
    # If both names are hard links to the same file, rename does nothing and leaves both in place.
    source.unlink(missing_ok=True)
    sync_folder(target.parent)


@contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def explained(action: str) -> Iterator[None]:
    """Turn an OSError into an AgentError that names the failed action and a remedy."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = "Free some space there." if full else "Check that file and its file system."
        raise AgentError(f"cannot {action}: {error.strerror}", remedy) from error
