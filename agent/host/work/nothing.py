"""The answers of a kind of work that changes no file, or that needs no proof beyond its files."""

from agent.host.k0s.process import Process
from agent.host.state.journal import Attempt, Before
from agent.host.work.ondisk import OnDisk


def keep(attempt: Attempt, before: Before) -> Before:
    return before


def change(attempt: Attempt, before: Before) -> None:
    pass


def on_disk(attempt: Attempt, before: Before) -> OnDisk:
    return OnDisk()


def shortfall(attempt: Attempt, process: Process) -> str:
    return ""
