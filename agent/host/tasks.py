"""The long or heavy work that the daemon hands to a child. `agent.host.child` does it."""

from agent.api.host import DirectorySet, Source
from agent.api.meta import Data
from agent.config import Config
from agent.host.journal import Attempt
from agent.host.k0s.install import Install
from agent.host.subject import Subject


class Stage(Data, frozen=True, tag=True):
    source: Source
    version: str
    binary: str
    config: Config


class Provide(Data, frozen=True, tag=True):
    wanted: DirectorySet
    data_dir: str
    config: Config


class Check(Data, frozen=True, tag=True):
    subject: Subject
    # Whether to hold the room for a rollback, once all is well.
    reserve: bool


class LastCheck(Data, frozen=True, tag=True):
    """The preflight before the switch, and the keeping of all that a rollback needs."""

    attempt: Attempt
    endpoints: tuple[str, ...]


class Snapshot(Data, frozen=True, tag=True):
    install: Install


class ReadExpiries(Data, frozen=True, tag=True):
    install: Install


Task = Stage | Provide | Check | LastCheck | Snapshot | ReadExpiries
