"""Runs k0s subcommands: version, config validate, sysinfo, backup and restore."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from agent.api.errors import AgentError
from agent.api.masking import last_lines
from agent.k0s.flags import DEFAULT_CONFIG
from agent.k0s.install import Components, Install
from agent.runtime.files import sync_folder, write_durably
from agent.runtime.programs import LARGE_PROGRAM, Finished, run

# The first run of a binary reads it from a disk that may be slow and busy.
_TIMEOUT = 60
_BACKUP_TIMEOUT = 1800
BACKUPS_KEPT = 3
_SCRATCH = ".scratch"
NO_SETTINGS = (
    b"# Written by k0s-agent for a backup. It means the same as having no file.\n"
    b"apiVersion: k0s.k0sproject.io/v1beta1\nkind: ClusterConfig\n"
)
# Matches the first line of a failure in `k0s sysinfo`. The message may continue on further lines.
_REJECTION = re.compile(r"\(rejected(: |\)$)|: error(: |$)")


def _run(binary: Path, *words: str, **options: Any) -> Finished:
    with LARGE_PROGRAM:
        return run(str(binary), *words, **options)


def components(binary: Path) -> Components:
    finished = _run(binary, "version", "--json", timeout=_TIMEOUT)
    remedy = "Check that it is a k0s binary."
    if finished.status:
        raise AgentError(f"`{binary} version --json` failed: {finished.complaint}", remedy)
    try:
        return msgspec.json.decode(finished.out, type=Components)
    except msgspec.DecodeError:
        raise AgentError(f"`{binary} version --json` did not print k0s's versions", remedy) from None


def validate_config(binary: Path, text: str) -> str | None:
    """Return the binary's error for this k0s.yaml, or None if the config is valid."""
    finished = _run(binary, "config", "validate", "--config", "-", stdin=text, timeout=_TIMEOUT)
    return finished.complaint.removeprefix("Error: ") if finished.status else None


def sysinfo(binary: Path, install: Install) -> list[str]:
    """Run `k0s sysinfo`, and return the reasons why this binary would refuse to start on this host."""
    roles = (f"--controller={install.role.controls}".lower(), f"--worker={install.role.runs_kubelet}".lower())
    finished = _run(binary, "sysinfo", *roles, f"--data-dir={install.data_dir}", timeout=_TIMEOUT)
    if not finished.status:
        return []
    # Parse the text output, because JSON output exists only from k0s 1.32.
    rejections = [line.strip() for line in last_lines(finished.out, 1000) if _REJECTION.search(line)]
    return rejections or [finished.complaint]


def backup(binary: Path, install: Install, folder: Path) -> Path:
    """Back up the running controller into `folder`, prune older backups, and return the new archive."""
    remedy = f"Check that k0s runs, and that {folder} has room."
    try:
        # Only root may read the folder, because the archive holds the cluster's keys.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise AgentError(f"Cannot create {folder}: {error.strerror}", remedy) from None
    earlier = _archives(folder)
    options = [f"--save-path={folder}", f"--data-dir={install.data_dir}"]
    if install.flag("status-socket"):
        options.append(f"--status-socket={install.status_socket}")
    with scratch_folder(folder / _SCRATCH) as named, _nameless(named) as scratch, _config_file(install):
        finished = _run(binary, "backup", *options, timeout=_BACKUP_TIMEOUT, scratch=scratch)
    if finished.status:
        raise AgentError(f"`k0s backup` failed: {finished.complaint}", remedy)
    if not (written := _archives(folder) - earlier):
        raise AgentError(f"`k0s backup` wrote no archive into {folder}", remedy)
    archive = max(written)[1]
    # k0s does not fsync the archive, and it may soon be the only way to roll back.
    with archive.open("rb") as file:
        os.fsync(file.fileno())
    sync_folder(folder)
    sync_folder(folder.parent)
    # Never prune the new archive, whatever its mtime, since the clock may have been set back.
    older = [path for _, path in sorted(_archives(folder), reverse=True) if path != archive]
    for path in older[BACKUPS_KEPT - 1 :]:
        path.unlink()
    return archive


def restore(binary: Path, archive: Path, data_dir: Path) -> None:
    """Run `k0s restore`. k0s must be stopped, and `data_dir` must hold no etcd data."""
    words = ("restore", f"--data-dir={data_dir}", f"--config-out={data_dir / 'k0s.yaml'}", str(archive))
    with scratch_folder(data_dir / _SCRATCH) as scratch:
        finished = _run(binary, *words, timeout=_BACKUP_TIMEOUT, scratch=scratch)
    if finished.status:
        raise AgentError(f"`k0s restore` failed: {finished.complaint}")


@contextmanager
def scratch_folder(scratch: Path) -> Iterator[Path]:
    """Provide an empty temporary folder for whole archives, since /tmp is often small or held in memory."""
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(0o700)
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def _nameless(folder: Path) -> Iterator[Path]:
    """Yield a path under /proc that leads to the folder without containing its name.

    `k0s backup` misnames the snapshot if the snapshot's path contains the path of the data directory, as
    /var/lib/k0s-agent contains /var/lib/k0s.
    """
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield Path(f"/proc/{os.getpid()}/fd/{descriptor}")
    finally:
        os.close(descriptor)


@contextmanager
def _config_file(install: Install) -> Iterator[None]:
    """Create a minimal k0s.yaml for the duration of a backup, if the default config file is missing.

    k0s runs without that file, but `k0s backup` needs it. The running k0s is not affected, because it reads
    the file only when it starts.
    """
    path = Path(DEFAULT_CONFIG)
    if install.config_file != DEFAULT_CONFIG:
        yield
        return
    if not os.path.lexists(path):
        path.parent.mkdir(0o755, exist_ok=True)
        write_durably(path, NO_SETTINGS)
    try:
        yield
    finally:
        # Compare the content, so that a placeholder left by an earlier crash is removed too.
        with suppress(OSError):
            if path.read_bytes() == NO_SETTINGS:
                path.unlink()


def _archives(folder: Path) -> set[tuple[int, Path]]:
    return {(path.stat().st_mtime_ns, path) for path in folder.glob("k0s_backup_*.tar.gz")}
