"""What one pass hands to the next. A crash loses it, and the agent goes on from the journal alone."""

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
    """Of the leg under way."""

    trial: Trial = Trial()
    hold: Hold | None = None
    child: Task | None = None
    # Why its last effect failed.
    mishap: str = ""


class Kind(Enum):
    BINARY = auto()
    KEPT = auto()
    BUNDLE = auto()
    IMPORT = auto()


class Need(NamedTuple):
    """One thing to download, verify or import."""

    kind: Kind
    version: str = ""
    source: api.Source | None = None


class Staging(Struct, frozen=True):
    # Each with what its child found.
    met: Mapping[Need, object] = {}
    missing: tuple[Need, ...] = ()
    # Whether any of those takes a download.
    downloads: bool = False
    # Of the first that is missing: why it failed, how often, and when it is tried again.
    error: AgentError | None = None
    failures: int = 0
    due: float = 0.0

    @property
    def fault(self) -> str:
        """An error in the Upgrade, which is not tried again."""
        return str(self.error) if isinstance(self.error, BadInput) else ""

    def staged(self, version: str) -> Staged | None:
        found = (result for need, result in self.met.items() if need.version == version)
        return next((each for each in found if isinstance(each, Staged)), None)


class Preparation(Struct, frozen=True):
    """How far the host has come in getting ready for one step."""

    step: api.Step
    staging: Staging = Staging()
    # Whether the running k0s is what the step asks for. None while none runs.
    satisfied: bool | None = None
    # Of the latest preflight, and what that was run on. When this changes, it is run again at once.
    findings: tuple[api.Finding, ...] | None = None
    basis: object = None
    failures: int = 0
    # When the next preflight begins, or the one under way is given up.
    due: float = 0.0
    # The package managers and inhibitors that hold the step's reboot now.
    reboot_blockers: tuple[str, ...] = ()
    # Whether the `after-switch` hooks of an earlier turn have yet to pass, and why they have failed again.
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
    # When a child last failed to provide them, and whether something has been missing since.
    failed_at: float = 0.0
    lacked: bool = False


class Memory(Struct, frozen=True):
    # A rollback goes on while the journal cannot be written. This is what the journal should say by then.
    unsaved: Journal | None = None
    switch: Switch = Switch()
    preparation: Preparation | None = None
    # Whether what the step does not need has been removed.
    tidy: bool = False
    images: Images = Images()
    directories: Mapping[api.DirectorySet, Directories] = {}
    # None on a host that has no `before-drain` hooks. The hold is set while they run.
    drain_hooks: api.DrainHooks | None = None
    drain_hold: Hold | None = None
    # When the check of the kept binary for a local rollback is given up.
    way_back_due: float | None = None
    # Counts the requests for a fresh look at k0s, and says when the latest was made.
    look: int = 0
    look_asked: float | None = None
    # The wait that was last reported.
    wait: Wait | None = None
