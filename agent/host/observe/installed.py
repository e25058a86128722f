"""Tracks the version of the installed k0s binary, which a rollback must know even while k0s is down."""

import os
from collections.abc import Callable
from contextlib import suppress

from agent.host.act.jobs import Job
from agent.host.observe.clock import uptime
from agent.host.state import tasks
from agent.k0s.commands import Components
from agent.k0s.install import Install
from agent.k0s.process import Process

# Seconds until a binary that failed to report its version is run again.
ASK_AGAIN = 60


class Installed:
    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        # The inode, size and mtime of the binary that the fields below describe.
        self._file: tuple[int, int, int] | None = None
        self._version: str | None = None
        self._job: Job[Components] | None = None
        self._due = 0.0

    def version(
        self, install: Install | None, process: Process | None, running: str, ask: bool
    ) -> str | None:
        """The installed binary's version, or None if it is not known yet.

        `running` is the version that `process` has reported, and is used if the process runs that same file.
        If k0s has reported no version and `ask` is set, a child process runs the binary to find out.
        """
        try:
            stat = os.stat(install.binary if install else "")
        except OSError:
            return None
        if (file := (stat.st_ino, stat.st_size, stat.st_mtime_ns)) != self._file:
            self._file, self._version, self._job, self._due = file, None, None, 0.0
        with suppress(OSError):
            if process and running and os.path.samestat(stat, process.exe.stat()):
                self._version = running
        if install and ask and not running and self._version is None:
            self._ask(install.binary)
        return self._version

    def _ask(self, binary: str) -> None:
        if self._job is None and uptime() >= self._due:
            self._job, self._due = (
                Job(tasks.ReadComponents(binary), Components, self._wake),
                uptime() + ASK_AGAIN,
            )
        if self._job and (found := self._job.result()) is not None:
            self._job, self._version = None, found.k0s if isinstance(found, Components) else None
