"""The package managers and shutdown inhibitors that a reboot must wait for.

Nothing here takes a lock, not even for an instant: dpkg and apk give up at once if they find their lock taken.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from agent.api.masking import last_lines
from agent.k0s.init.procfs import read_pid_file, read_stat
from agent.k0s.process import Process, boot_id
from agent.runtime.files import read_bounded

# The files that a package manager locks with fcntl or flock while it changes the system.
LOCK_FILES = (
    # apt and unattended-upgrades hold these two between their runs of dpkg as well.
    "/var/lib/dpkg/lock-frontend",
    "/run/unattended-upgrades.lock",
    "/var/lib/dpkg/lock",
    "/var/lib/rpm/.rpm.lock",
    "/usr/lib/sysimage/rpm/.rpm.lock",
    # dnf 5
    "/run/dnf/rpmtransaction.lock",
    "/usr/lib/sysimage/libdnf5/system-repo.lock",
    "/var/lib/dnf/system-repo.lock",
    "/lib/apk/db/lock",
    "/run/apk/db.lock",
)
# dnf 4, yum and zypper hold no lock while they work. They write their process id into a file instead.
PID_FILES = ("/var/lib/dnf/rpmdb_lock.pid", "/run/yum.pid", "/run/zypp.pid")
# systemd-logind and elogind both keep a file here for each inhibitor. Reading them needs no D-Bus client.
INHIBITORS = Path("/run/systemd/inhibit")
# Seconds of tolerance, since a file's mtime and a process's start time come from different clocks.
_CLOCK_SLACK = 5


class _Lock(NamedTuple):
    # Negative for an open file description lock, whose holder the kernel does not report.
    pid: int
    device: int
    inode: int


def reboot_blockers() -> tuple[str, ...]:
    """A phrase for each blocker, such as "dpkg (process 812) holds /var/lib/dpkg/lock"."""
    holders: dict[int, str] = {}
    for pid, path in (*_lock_holders(), *_pid_file_owners()):
        holders.setdefault(pid, f"{_describe(pid)} holds {path}")
    return (*holders.values(), *_inhibitors())


def _lock_holders() -> Iterator[tuple[int, str]]:
    locks = list(_write_locks())
    for path in LOCK_FILES:
        with suppress(OSError):
            file = os.stat(path)
            for lock in locks:
                # On btrfs and overlayfs, the kernel lists a lock under another device than `stat` gives.
                if lock.inode == file.st_ino and (lock.device == file.st_dev or _has_open(lock.pid, file)):
                    yield lock.pid, path


def _write_locks() -> Iterator[_Lock]:
    """The write locks in /proc/locks, from lines like `1: POSIX ADVISORY WRITE 812 fd:01:1234 0 EOF`.

    Read locks are skipped, since a package query takes one too.
    """
    with suppress(OSError):
        for line in Path("/proc/locks").read_text().splitlines():
            match line.split():
                case [_, _, _, "WRITE", pid, file, *_] if file.count(":") == 2:
                    major, minor, inode = file.split(":")
                    yield _Lock(int(pid), os.makedev(int(major, 16), int(minor, 16)), int(inode))


def _has_open(pid: int, file: os.stat_result) -> bool:
    for descriptor in Path(f"/proc/{pid}/fd").glob("*"):
        with suppress(OSError):
            if os.path.samestat(descriptor.stat(), file):
                return True
    return False


def _pid_file_owners() -> Iterator[tuple[int, str]]:
    for path in map(Path, PID_FILES):
        if (pid := read_pid_file(path)) and (stat := read_stat(pid)):
            with suppress(OSError):
                # A package manager that was killed leaves its file, and a later process may get the same id.
                if Process(pid, boot_id(), stat.started).started_at() <= path.stat().st_mtime + _CLOCK_SLACK:
                    yield pid, str(path)


def _inhibitors() -> Iterator[str]:
    # Skip the folder's other entries: the inhibitors' pipes, and files that are still being written.
    for path in sorted(each for each in INHIBITORS.glob("*") if each.name.isalnum()):
        with suppress(OSError):
            lines = read_bounded(path, 1 << 20).decode(errors="replace").splitlines()
            fields = dict(line.partition("=")[::2] for line in lines)
            # Only `block` inhibitors count. logind itself honours `delay`, which a running kubelet always holds.
            if "shutdown" in fields.get("WHAT", "").split(":") and fields.get("MODE", "").startswith("block"):
                yield _describe_inhibitor(fields)


def _describe_inhibitor(fields: dict[str, str]) -> str:
    # Unless systemd-inhibit is given a name, WHO is the whole command line, which may hold secrets.
    who = fields.get("WHO", "").strip('"').partition(" ")[0] or "a program"
    why = fields.get("WHY", "").strip('"') or "no reason given"
    return "".join(last_lines(f"{who} (process {fields.get('PID', 'unknown')}) inhibits shutdown: {why}", 1))


def _describe(pid: int) -> str:
    stat = read_stat(pid)
    return f"{stat.name} (process {pid})" if stat else "a package manager"
