"""No-op functions for the kinds of work that change no file, or that need no check beyond their files."""

from agent.host.state.journal import Attempt, Before
from agent.host.work.ondisk import OnDisk
from agent.k0s.install import Process


def keep(attempt: Attempt, before: Before) -> Before:
    return before


def change(attempt: Attempt, before: Before) -> None:
    pass


def on_disk(attempt: Attempt, before: Before) -> OnDisk:
    return OnDisk()


def shortfall(attempt: Attempt, process: Process) -> str:
    return ""
