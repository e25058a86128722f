"""The signals by which an operating system asks for a reboot."""

import logging
import shutil
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from agent.api.errors import AgentError
from agent.host.observe.clock import booted_at, uptime
from agent.k0s.init.programs import Finished, run
from agent.runtime.config import RebootSettings
from agent.runtime.loop import ends_within, in_background

log = logging.getLogger(__name__)

# The first file is used by Debian, Ubuntu and Flatcar, and the second by SUSE.
_FILES = ("/run/reboot-required", "/run/reboot-needed")
# The programs that write those files. On Debian and its derivatives, a new kernel signals a reboot only if
# one of the first three is installed. The last two belong to Flatcar and SUSE.
_FILE_WRITERS = (
    "/etc/kernel/postinst.d/unattended-upgrades",
    "/etc/kernel/postinst.d/reboot-notifier",
    "/usr/share/update-notifier/notify-reboot-required",
    "/usr/sbin/update_engine",
    "/usr/bin/zypper",
)
# These commands are tried in order until one answers. dnf 5 would load every repository, so it is kept off
# the network. Its cache has the advisories that ask for a reboot, and even with no cache it knows about the
# kernel and the core libraries.
_RPM_QUERIES = (
    *(
        (dnf, offline, "needs-restarting", "-r")
        for dnf in ("dnf", "dnf5")
        for offline in ("--cacheonly", "--disablerepo=*")
    ),
    ("needs-restarting", "-r"),
)
# Seconds between runs of the commands. They are costly, since dnf reads the whole package database.
ASK_EVERY = 600
_TIMEOUT = 60


class Answer(NamedTuple):
    """What the host's commands report about the need for a reboot."""

    # Describes the command that asks for a reboot. Empty if none does.
    signal: str = ""
    # Why nothing on this host would ever signal a reboot. None if something would.
    missing_source: str | None = None


def signal_now(settings: RebootSettings) -> str:
    return file_signal(settings) or ask_commands(settings).signal


def file_signal(settings: RebootSettings) -> str:
    """Describes the first signal file that exists, or "". Files from before this boot are ignored."""
    for path in filter(None, (*_FILES, settings.signal_file)):
        with suppress(OSError):
            if Path(path).stat().st_mtime >= booted_at():
                return f"{path} exists"
    return ""


def ask_commands(settings: RebootSettings) -> Answer:
    rpm = _ask_rpm()
    own = _ask_own_command(settings.signal_command) if settings.signal_command else None
    answers = [each for each in (rpm, own) if each]
    signal = next((each.signal for each in answers if each.signal), "")
    answered = any(each.missing_source is None for each in answers)
    if answered or settings.signal_file or any(Path(each).exists() for each in _FILE_WRITERS):
        return Answer(signal)
    return answers[-1] if answers else Answer(missing_source="nothing installed there asks for a reboot")


def _ask_rpm() -> Answer | None:
    """The answer of `needs-restarting`, or None on a host that has neither dnf nor yum-utils."""
    queries = [each for each in _RPM_QUERIES if shutil.which(each[0])]
    for query in queries:
        name = " ".join(word for word in query if not word.startswith("--"))
        match _run(query):
            case Finished(status=0):
                return Answer()
            # dnf exits 1 for its own failures too, such as a missing plugin.
            case Finished(status=1, out=out) if "Reboot is required" in out:
                return Answer(f"`{name}` asks for it")
    return (
        Answer(missing_source="`needs-restarting -r` fails there, or dnf lacks that plugin")
        if queries
        else None
    )


def _ask_own_command(command: tuple[str, ...]) -> Answer:
    if (finished := _run(command)) is None:
        return Answer(missing_source="reboot.signalCommand cannot be run there")
    return Answer("" if finished.status else f"`{command[0]}` asks for it")


def _run(command: tuple[str, ...]) -> Finished | None:
    try:
        return run(*command, timeout=_TIMEOUT)
    except AgentError as error:
        log.warning("cannot tell whether a reboot is needed: %s", error.cause)
        return None


class Signals:
    def __init__(self, settings: RebootSettings) -> None:
        self._settings = settings
        self._asking: Future[Answer] | None = None
        self._due = 0.0
        self._answer: Answer | None = None

    @property
    def missing_source(self) -> str | None:
        return self._answer.missing_source if self._answer else None

    def look(self) -> str | None:
        """Describes the reboot signal that is set.

        Empty if none is, and None until the commands have first answered.
        """
        if self._asking is None and uptime() >= self._due:
            self._asking, self._due = (
                in_background(partial(ask_commands, self._settings)),
                uptime() + ASK_EVERY,
            )
            ends_within(self._asking, 0.05)
        if self._asking and self._asking.done():
            self._answer, self._asking = self._asking.result(), None
        return file_signal(self._settings) or (self._answer.signal if self._answer else None)
