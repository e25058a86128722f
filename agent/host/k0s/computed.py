"""The command of a service that computes it. The running k0s tells what the files cannot.

What it told is kept on disk, since a switch must know the service while k0s is down, and after a reboot.
"""

import os
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from agent import paths
from agent.api.errors import AgentError
from agent.api.meta import Data
from agent.files import read_bounded, write_durably
from agent.host.init import service_for
from agent.host.init.installed import Installed
from agent.host.init.launch import LONGEST_COMMAND, Launch
from agent.host.k0s.flags import parse_flags

_FILE = "command.json"


class Seen(Data):
    service: str
    argv: tuple[str, ...]
    env: dict[str, str]
    directory: str
    as_root: bool


def running_launch(service: Installed) -> Launch | None:
    """None unless the service's own process is a `k0s controller` or `k0s worker`."""
    with suppress(psutil.Error, AgentError):
        if pid := service_for(service.init, service.name).state().pid:
            process = psutil.Process(pid)
            argv, executable = process.cmdline(), process.exe()
            if parse_flags(argv[1:]).command:
                # The path as the service gave it, since that may be a link.
                binary = argv[0] if os.path.isabs(argv[0]) and os.path.isfile(argv[0]) else executable
                user = str(process.uids().effective)
                return Launch(service.path, (binary, *argv[1:]), process.environ(), process.cwd(), user)
    return None


def remembered_launch(service: Installed) -> Launch | None:
    """None if k0s has never been seen to run as this service."""
    if (seen := _load()) is None or seen.service != service.name:
        return None
    return Launch(service.path, seen.argv, seen.env, seen.directory, "" if seen.as_root else "other")


def remember(seen: Seen) -> None:
    if _load() != seen:
        try:
            # The arguments may hold a join token.
            write_durably(_path(), msgspec.json.encode(seen), mode=0o600)
        except OSError as error:
            raise AgentError(
                f"cannot write {_path()}: {error.strerror}", "Make that folder writable, with room in it."
            ) from None


def _load() -> Seen | None:
    try:
        return msgspec.json.decode(read_bounded(_path(), 8 * LONGEST_COMMAND), type=Seen)
    except (OSError, ValueError, RecursionError):
        return None


def _path() -> Path:
    return paths.STATE_DIR / _FILE
