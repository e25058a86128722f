"""The state that one pass hands to the next.

It is lost in a crash, and the agent then resumes from the journal alone.
"""

from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

from msgspec import Struct

from agent.api import host as api
from agent.api.errors import AgentError, BadInput
from agent.api.waits import Wait
from agent.host.state.journal import Journal
from agent.host.state.switch import Hold, Trial
from agent.host.state.tasks import Task
from agent.host.state.values import Staged


class Switch(Struct, frozen=True):
    """What is remembered about the attempt's current leg. It is reset when the leg changes."""

    trial: Trial = Trial()
    hold: Hold | None = None
    child: Task | None = None
    # Why the leg's last effect failed. Empty if it did not.
    mishap: str = ""


class StagingKind(Enum):
    BINARY = auto()
    KEPT = auto()
    BUNDLE = auto()
    IMPORT = auto()


class Need(NamedTuple):
    """One thing to download, verify or import."""

    kind: StagingKind
    version: str = ""
    source: api.Source | None = None


class Staging(Struct, frozen=True):
    # The needs that are met, each with the result of the child process that met it.
    met: Mapping[Need, object] = {}
    missing: tuple[Need, ...] = ()
    # Whether any of the missing needs takes a download.
    downloads: bool = False
    # For the first missing need: its last error, how often it has failed, and when to retry.
    error: AgentError | None = None
    failures: int = 0
    due: float = 0.0

    @property
    def fault(self) -> str:
        """An error in the Upgrade itself, which retrying cannot fix. Empty if there is none."""
        return str(self.error) if isinstance(self.error, BadInput) else ""

    def staged(self, version: str) -> Staged | None:
        found = (result for need, result in self.met.items() if need.version == version)
        return next((each for each in found if isinstance(each, Staged)), None)


class Preparation(Struct, frozen=True):
    """How far the host has come in getting ready for one step."""

    step: api.Step
    staging: Staging = Staging()
    # Whether the running k0s already matches the step. None while k0s is down, or while that is not yet known.
    satisfied: bool | None = None
    # The findings of the latest preflight.
    findings: tuple[api.Finding, ...] | None = None
    # The inputs of that preflight. When they change, the preflight runs again at once.
    basis: object = None
    failures: int = 0
    # When the next preflight begins, or when the running one times out.
    due: float = 0.0
    # The package managers and shutdown inhibitors that currently block the step's reboot.
    reboot_blockers: tuple[str, ...] = ()
    # Whether an earlier attempt's `after-switch` hooks have yet to pass, and why their rerun failed.
    owes_hooks: bool = False
    hook_failure: str | None = None


class Repeated(Struct, frozen=True):
    """A task that is run again and again, with its latest result."""

    task: Task | None = None
    result: object = None
    due: float = 0.0


class Images(Struct, frozen=True):
    listing: Repeated = Repeated()
    pulling: Repeated = Repeated()
    listed: api.ImageList | None = None
    status: api.ImageStatus | None = None


class Directories(Struct, frozen=True):
    status: api.DirectoryStatus
    # When a child process last failed to create the directories.
    failed_at: float = 0.0
    # Whether any of them has been seen missing since that failure.
    lacked: bool = False


class Memory(Struct, frozen=True):
    # A rollback continues even while the journal cannot be written. This is the journal that could not be saved.
    unsaved: Journal | None = None
    switch: Switch = Switch()
    preparation: Preparation | None = None
    # Whether the staged files that the step does not need have been removed.
    tidy: bool = False
    images: Images = Images()
    directories: Mapping[api.DirectorySet, Directories] = {}
    # None on a host that has no `before-drain` hooks.
    drain_hooks: api.DrainHooks | None = None
    # The wait to report while those hooks run.
    drain_hold: Hold | None = None
    # When a local rollback's check of the old binary times out.
    way_back_due: float | None = None
    # How many fresh inspections of k0s have been requested, and when the latest request was made.
    look: int = 0
    look_asked: float | None = None
    # The wait that was last reported.
    wait: Wait | None = None
