"""The result of one pass: what the host's loop is to save, do, report and remember."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from msgspec import Struct

from agent.api import host as api
from agent.api.errors import AgentError, BadInput
from agent.api.host import HostStatus, Outcome, Step
from agent.api.waits import Code, Wait
from agent.host.state.journal import Attempt, Journal
from agent.host.state.tasks import Task
from agent.host.state.values import Reply, Staged
from agent.k0s.install import Install, Process

# The inputs and outputs of the decisions that restart k0s or roll it back.


BY_ITSELF = "None needed: the host goes on, or back, by itself."
AFTER_THE_BLOCKERS = "None needed: the host reboots once that has ended. End it yourself only if it is stuck."
RESTORE_BY_HAND = "Only a restore from a backup can take it back: see the troubleshooting guide."


@dataclass(frozen=True)
class Timers:
    """What the agent has seen and done within one leg.

    Times are seconds since boot.

    It is deliberately not journalled: time during which the agent was not watching must not count as evidence.
    """

    stop_asked: float | None = None
    placing: bool = False
    healthy_since: float | None = None
    failing_since: float | None = None
    # How often k0s has become unhealthy again and restarted its probation.
    lapses: int = 0
    # When the agent last found that no API server answers.
    outage: float | None = None
    # Whether k0s exited during that outage.
    excused: bool = False
    exit_seen: float | None = None
    hooks_began: float | None = None
    shutdown_seen: float | None = None
    leftovers_asked: float | None = None
    # Recent unhealthy periods that were too short to restart probation: when each ended, and how long it was.
    blips: tuple[tuple[float, float], ...] = ()


class Effect(Enum):
    CHECK = auto()
    SNAPSHOT = auto()
    STOP = auto()
    TERMINATE = auto()
    KILL = auto()
    INSTALL = auto()
    RESTORE = auto()
    START = auto()
    HOOKS = auto()
    RESTORE_BACKUP = auto()
    REBOOT = auto()


@dataclass(frozen=True)
class TimedWait:
    """What an attempt is waiting for. It is reported as a Wait in the Host's status."""

    code: Code
    reason: str
    remedy: str
    # Seconds since boot.
    deadline: float


@dataclass(frozen=True)
class Transition:
    """A leg's decision for one pass.

    `attempt` is journalled before `effect` is carried out. A move with an `outcome` ends the attempt.
    """

    attempt: Attempt
    timers: Timers = Timers()
    effect: Effect | None = None
    wait: TimedWait | None = None
    outcome: Outcome | None = None
    message: str = ""


# The state that one pass hands to the next.
#
# It is lost in a crash, and the agent then resumes from the journal alone.


class AttemptMemory(Struct, frozen=True):
    """What is remembered about the attempt's current leg. It is reset when the leg changes."""

    timers: Timers = Timers()
    wait: TimedWait | None = None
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
    attempt: AttemptMemory = AttemptMemory()
    preparation: Preparation | None = None
    # Whether the staged files that the step does not need have been removed.
    tidy: bool = False
    images: Images = Images()
    directories: Mapping[api.DirectorySet, Directories] = {}
    # None on a host that has no `before-drain` hooks.
    drain_hooks: api.DrainHooks | None = None
    # The wait to report while those hooks run.
    drain_wait: TimedWait | None = None
    # When a local rollback's check of the old binary times out.
    way_back_due: float | None = None
    # How many fresh inspections of k0s have been requested, and when the latest request was made.
    look: int = 0
    look_asked: float | None = None
    # The wait that was last reported.
    wait: Wait | None = None


# The result of one pass: what the host's loop is to save, do and report.


class Perform(Struct, frozen=True):
    """Apply an effect, such as a stop or an install, to k0s's service or files."""

    effect: Effect
    attempt: Attempt
    # The processes to signal, if the effect is TERMINATE or KILL.
    processes: tuple[Process, ...] = ()


class Tidy(Struct, frozen=True):
    """Remove the staged files that the step does not name."""

    install: Install
    step: Step | None
    running: str
    # Whether to also free the disk space reserved for a rollback, because no restart is pending.
    finished: bool = False


Action = Perform | Tidy


class Decision(Struct, frozen=True):
    # The journal is written first. If that fails, this decision is discarded and the pass is decided again.
    journal: Journal
    actions: tuple[Action, ...]
    # Every child process that should be running, by name. Any other child is killed and its result dropped.
    children: Mapping[str, Task]
    # Whether to keep an idle child process running, so that upcoming preflights start quickly.
    standby: bool
    # None while the host has nothing to report yet. The status is written to the API only if `publish` is set.
    status: HostStatus | None
    publish: bool
    # The reply to `agentctl rollback --local`.
    reply: Reply | None
    # Seconds until the next pass, unless something wakes the loop.
    delay: float
    memory: Memory
