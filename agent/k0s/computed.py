"""Learns k0s's command line from the running process, for a service whose files compute it at run time.

The command line is saved on disk, because an upgrade needs it while k0s is stopped, and after a reboot.
"""

import os
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from agent.api.errors import AgentError
from agent.api.meta import Data
from agent.k0s.flags import parse_flags
from agent.k0s.init import service_for
from agent.k0s.init.installed import Installed
from agent.k0s.init.launch import LONGEST_COMMAND, Launch
from agent.runtime import paths
from agent.runtime.files import read_bounded, write_durably

_FILE = "command.json"


class SavedCommand(Data):
    """The saved command line with which k0s last ran."""

    service: str
    argv: tuple[str, ...]
    env: dict[str, str]
    directory: str
    as_root: bool


def running_launch(service: Installed) -> Launch | None:
    """Return how the service's process was started, or None unless it is `k0s controller` or `k0s worker`."""
    with suppress(psutil.Error, AgentError):
        if pid := service_for(service.init, service.name).state().pid:
            process = psutil.Process(pid)
            argv, executable = process.cmdline(), process.exe()
            if parse_flags(argv[1:]).command:
                # Prefer the path that the service used to the resolved one, since it may be a symlink.
                binary = argv[0] if os.path.isabs(argv[0]) and os.path.isfile(argv[0]) else executable
                user = str(process.uids().effective)
                return Launch(service.path, (binary, *argv[1:]), process.environ(), process.cwd(), user)
    return None


def remembered_launch(service: Installed) -> Launch | None:
    """Return the saved command line, or None if k0s was never seen running as this service."""
    if (seen := _load()) is None or seen.service != service.name:
        return None
    return Launch(service.path, seen.argv, seen.env, seen.directory, "" if seen.as_root else "other")


def remember(seen: SavedCommand) -> None:
    if _load() != seen:
        try:
            # Only root may read the file, because the arguments may hold a join token.
            write_durably(_path(), msgspec.json.encode(seen), mode=0o600)
        except OSError as error:
            raise AgentError(
                f"cannot write {_path()}: {error.strerror}", "Make that folder writable, with room in it."
            ) from None


def _load() -> SavedCommand | None:
    try:
        return msgspec.json.decode(read_bounded(_path(), 8 * LONGEST_COMMAND), type=SavedCommand)
    except (OSError, ValueError, RecursionError):
        return None


def _path() -> Path:
    return paths.STATE_DIR / _FILE
