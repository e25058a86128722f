"""What a switch observes, and what it can decide to do."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from agent.api.errors import AgentError
from agent.api.host import Outcome
from agent.api.meta import Data
from agent.api.waits import Code
from agent.host.init.service import ServiceState
from agent.host.state.journal import Attempt, Before, PutOff
from agent.host.state.values import Install, Process, Staged

BY_ITSELF = "None needed: the host goes on, or back, by itself."
AFTER_THE_BLOCKERS = "None needed: the host reboots once that has ended. End it yourself only if it is stuck."
RESTORE_BY_HAND = "Only a restore from a backup can take it back: see the troubleshooting guide."


class WayBack(Data):
    """For a local rollback: the binary in place, and the kept one that is to replace it."""

    install: Install
    present: Staged
    # None if the host is not ahead of its last good version.
    before: Before | None
    # What going back costs.
    caveats: tuple[str, ...] = ()


@dataclass(frozen=True)
class Facts:
    # Seconds since `boot`.
    now: float
    boot: str
    service: ServiceState
    process: Process | None = None
    # Whether the binary, config and drop-ins on disk are the old ones, or the new. Both hold if nothing differs.
    old_files: bool = True
    new_files: bool = False
    # What someone else has changed. Empty if nothing.
    tampered: str = ""
    # The minor version that the datastore as a whole is on. Asked only on the way back from a migration.
    datastore: str | None = None
    # How many members etcd has, if it says. Asked only when a restore is in question.
    members: int | None = None
    # Why `process` is not healthy. Empty if it is.
    problem: str = ""
    # False on a worker that no API server answers.
    api_answers: bool = True
    # What this leg's child found: `Before`, a path, `PutOff`, or the name of its hooks. None until it has ended.
    result: Before | PutOff | str | AgentError | None = None
    # Why the last effect failed.
    mishap: str = ""
    # Whether the order was closed, which for an accepted one means that a person released the slot.
    released: bool = False
    # Whether the init system is taking the host down. Asked only when k0s is not seen to be well.
    shutting_down: bool = False
    # With no `process`, the programs that k0s has left running, and their names.
    leftovers: Mapping[Process, str] = field(default_factory=dict)
    # Whether the `problem` is that one of its programs has exited.
    crashed: bool = False
    # Whether a probe of health has yet to answer, so that nothing can be judged.
    probing: bool = False
    # The last lines of a failed k0s's log. They are read once, before the old k0s adds to it.
    log: tuple[str, ...] = ()
    # The file that is no longer the one that the running k0s started from. Asked only as probation ends.
    replaced: str = ""
    # What the restart was for, and did not bring about. Asked at the same time.
    shortfall: str = ""
    # Whether the cluster serves the worker profiles from before the run again.
    old_profiles: bool = False
    # The package managers and inhibitors that hold the turn's reboot. Asked only until k0s is touched.
    reboot_blockers: tuple[str, ...] = ()
    # What a person must do about the `problem`, if no restart or rollback can cure it.
    remedy: str | None = None


@dataclass(frozen=True)
class Trial:
    """What was seen within one leg. It is not journalled: evidence that nobody watched counts for nothing."""

    stop_asked: float | None = None
    placing: bool = False
    healthy_since: float | None = None
    failing_since: float | None = None
    lapses: int = 0
    # When an API server last failed to answer.
    outage: float | None = None
    # Whether k0s exited during that outage.
    excused: bool = False
    exit_seen: float | None = None
    hooks_began: float | None = None
    shutdown_seen: float | None = None
    leftovers_asked: float | None = None
    # The recent spells of illness that were too short to be a lapse: when each ended, and how long it was.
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
class Hold:
    code: Code
    reason: str
    remedy: str
    # Seconds since boot.
    deadline: float


@dataclass(frozen=True)
class Move:
    """`attempt` is journalled before `effect` is done. With an `outcome` the attempt is over."""

    attempt: Attempt
    trial: Trial = Trial()
    effect: Effect | None = None
    hold: Hold | None = None
    outcome: Outcome | None = None
    message: str = ""
