"""The signals by which an operating system asks for a reboot."""

import logging
import shlex
import shutil
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path

from agent.api.errors import AgentError
from agent.config import RebootSettings
from agent.host.init.programs import run
from agent.host.observe.clock import booted_at, uptime
from agent.kube.background import ends_within, in_background

log = logging.getLogger(__name__)

# Debian's, which Ubuntu and Flatcar share, and SUSE's.
_FILES = ("/run/reboot-required", "/run/reboot-needed")
_RHEL = ("needs-restarting", "-r")
# Seconds between runs of the commands. RHEL's reads the whole package database.
ASK_EVERY = 600
_TIMEOUT = 60


def file_signal(settings: RebootSettings) -> str:
    """A file from before this boot has had its reboot."""
    for path in filter(None, (*_FILES, settings.signal_file)):
        with suppress(OSError):
            if Path(path).stat().st_mtime >= booted_at():
                return f"{path} exists"
    return ""


def command_signal(settings: RebootSettings) -> str:
    # It exits 1 for its own failures too.
    if shutil.which(_RHEL[0]) and _ask(_RHEL, 1, "Reboot is required"):
        return f"`{shlex.join(_RHEL)}` asks for it"
    if settings.signal_command and _ask(settings.signal_command, 0):
        return f"`{settings.signal_command[0]}` asks for it"
    return ""


def _ask(command: tuple[str, ...], status: int, words: str = "") -> bool:
    try:
        finished = run(*command, timeout=_TIMEOUT)
    except AgentError as error:
        log.warning("cannot tell whether a reboot is needed: %s", error.cause)
        return False
    return finished.status == status and words in finished.out


class Signals:
    def __init__(self, settings: RebootSettings) -> None:
        self._settings = settings
        self._asking: Future[str] | None = None
        self._due = 0.0
        self._answer: str | None = None

    def look(self) -> str | None:
        """The signal that is set. Empty if none is, and None until the commands have first answered."""
        if self._asking is None and uptime() >= self._due:
            self._asking, self._due = (
                in_background(partial(command_signal, self._settings)),
                uptime() + ASK_EVERY,
            )
            ends_within(self._asking, 0.05)
        if self._asking and self._asking.done():
            self._answer, self._asking = self._asking.result(), None
        return file_signal(self._settings) or self._answer
