"""Checks that the agent can write everywhere that a restart needs.

No test file is written, because k0s watches some of these folders.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from agent.api.errors import AgentError
from agent.host.act import dropins, placement
from agent.host.act.configfile import file_change, patched_text
from agent.host.checks.context import Context
from agent.host.checks.verdict import NotChecked, Verdict, failed
from agent.runtime import paths

# Enough for a few small files, each with its next version beside it.
_LEAST_BYTES = 1 << 20
_LEAST_INODES = 16


def obstacles(context: Context) -> Iterator[Verdict]:
    for folder, purpose in _folders(context):
        existing = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
        if fault := _fault(existing):
            cause, remedy = fault
            yield failed(f"{existing} {cause}, and a turn writes {purpose} there", remedy)
    for file in filter(Path.exists, _replaced(context)):
        # An unwritable folder, such as a read-only mount, has been reported by the loop above.
        if os.access(file.parent, os.W_OK) and (error := placement.cannot_replace(file, runs=False)):
            yield failed(error.cause, error.remedy)
    for file, _ in _files_saved_for_rollback(context):
        # The folder exists, so this call creates nothing. It only refuses a folder that other users could
        # write to.
        if os.path.lexists(placement.staging_folder(file)):
            try:
                placement.make_staging_folder(file)
            except AgentError as refusal:
                yield failed(refusal.cause, refusal.remedy)


def _folders(context: Context) -> Iterator[tuple[Path, str]]:
    yield paths.JOURNAL_FILE.parent, "its journal"
    yield Path(context.install.data_dir), "k0s's data"
    for file, purpose in _files_saved_for_rollback(context):
        yield file.parent, purpose
        if os.path.lexists(staging := placement.staging_folder(file)):
            yield staging, purpose


def _files_saved_for_rollback(context: Context) -> Iterator[tuple[Path, str]]:
    """The files that are saved for a rollback, each in a staging folder beside it, with a purpose for messages."""
    # The binary is saved even for a restart with no version change.
    yield Path(context.install.binary), "what a rollback needs"
    if config := _config(context):
        yield config, "the new k0s.yaml"
    with suppress(NotChecked):
        for swap in dropins.swaps_for(context.install, str(context.running()), str(context.target()))[:1]:
            yield Path(swap.path), "containerd's drop-ins"


def _replaced(context: Context) -> list[Path]:
    """The files that a restart replaces, except for the binary and the drop-ins, which have their own checks."""
    return [paths.JOURNAL_FILE, *filter(None, [_config(context)])]


def _config(context: Context) -> Path | None:
    """The real path of k0s.yaml if the step changes it, and otherwise None."""
    file, change = context.install.config_file, file_change(context.install, context.subject.config or {})
    # The `config` check reports a file that cannot be edited.
    with suppress(AgentError):
        if file and change and patched_text(Path(file), change) is not None:
            return Path(os.path.realpath(file))
    return None


def _fault(folder: Path) -> tuple[str, str] | None:
    """Why the folder cannot be written to, and the remedy. None if it can."""
    if not folder.is_dir():
        return "is not a directory", f"Make {folder} a directory."
    room = os.statvfs(folder)
    if room.f_flag & os.ST_RDONLY:
        return "is on a read-only file system", f"Mount the file system of {folder} for writing."
    if not os.access(folder, os.W_OK):
        return "cannot be written to", f"Check its mode, or run `chattr -i {folder}`."
    # Count the reserved blocks as free, since root may use them. A file system that does not count blocks or
    # inodes reports a total of 0.
    if room.f_blocks and room.f_bfree * room.f_frsize < _LEAST_BYTES:
        return "is on a full file system", f"Make room on the file system of {folder}."
    if room.f_files and room.f_ffree < _LEAST_INODES:
        return "is on a file system with no inodes left", f"Remove files from the file system of {folder}."
    return None
