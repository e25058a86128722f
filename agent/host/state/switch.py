"""The inputs and outputs of the decisions that restart k0s or roll it back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from agent.api.errors import AgentError
from agent.api.host import Outcome
from agent.api.meta import Data
from agent.api.waits import Code
from agent.host.state.journal import Attempt, Before, PostponedReboot
from agent.host.state.values import Staged
from agent.k0s.init.service import ServiceState
from agent.k0s.install import Install, Process

BY_ITSELF = "None needed: the host goes on, or back, by itself."
AFTER_THE_BLOCKERS = "None needed: the host reboots once that has ended. End it yourself only if it is stuck."
RESTORE_BY_HAND = "Only a restore from a backup can take it back: see the troubleshooting guide."


class RollbackPlan(Data):
    """The plan for a local rollback: the installed binary, and the older one that is to replace it."""

    install: Install
    present: Staged
    # None if the host is not ahead of its last good version.
    before: Before | None
    # Warnings about the rollback, to show to the person who requested it.
    caveats: tuple[str, ...] = ()


@dataclass(frozen=True)
class Facts:
    """What one pass has observed for the attempt under way. A leg reads only the facts that it needs."""

    # Seconds since `boot`.
    now: float
    boot: str
    service: ServiceState
    process: Process | None = None
    # Whether the binary, config and drop-ins on disk are the old ones, and whether they are the new ones.
    # Both are true if the step changes no file.
    old_files: bool = True
    new_files: bool = False
    # Describes a change that someone else has made to those files or to k0s's service. Empty if there is none.
    tampered: str = ""
    # etcd's cluster-wide minor version. It is read only when rolling back a step that migrates etcd.
    datastore: str | None = None
    # The number of etcd members, if etcd answers. It is read only when the backup may be restored.
    members: int | None = None
    # Why `process` is not healthy. Empty if it is.
    problem: str = ""
    # False on a worker that cannot reach any API server.
    api_answers: bool = True
    # The result of this leg's child process: `Before`, a path, `PostponedReboot`, the name of a hook folder, or an
    # error. None until the child has finished.
    result: Before | PostponedReboot | str | AgentError | None = None
    # Why the last effect failed.
    mishap: str = ""
    # Whether the coordinator has closed the order. For an accepted order, this means that a person released
    # the host's slot (its permission to be down).
    released: bool = False
    # Whether the init system is shutting the host down. It is read only when k0s does not look healthy, or
    # during the Reboot leg.
    shutting_down: bool = False
    # The processes that k0s has left running, with their names. Set only when `process` is None.
    leftovers: Mapping[Process, str] = field(default_factory=dict)
    # Whether the `problem` is that one of k0s's programs has exited.
    crashed: bool = False
    # Whether a health probe has yet to answer, so that health cannot be judged.
    probing: bool = False
    # The last lines of the failed k0s's log. They are read once, before the old k0s starts and adds to the log.
    log: tuple[str, ...] = ()
    # A file that has changed since the running k0s started from it. It is checked only as probation ends.
    replaced: str = ""
    # What the restart was meant to achieve and did not. It is also checked only as probation ends.
    shortfall: str = ""
    # Whether the cluster is again serving the worker profiles from before the run.
    old_profiles: bool = False
    # The package managers and shutdown inhibitors that block the reboot. They are read only in Check and Stop.
    reboot_blockers: tuple[str, ...] = ()
    # What a person must do about the `problem`, if no restart or rollback can cure it.
    remedy: str | None = None


@dataclass(frozen=True)
class Trial:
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
class Hold:
    """What an attempt is waiting for. It is reported as a Wait in the Host's status."""

    code: Code
    reason: str
    remedy: str
    # Seconds since boot.
    deadline: float


@dataclass(frozen=True)
class Move:
    """A leg's decision for one pass.

    `attempt` is journalled before `effect` is carried out. A move with an `outcome` ends the attempt.
    """

    attempt: Attempt
    trial: Trial = Trial()
    effect: Effect | None = None
    hold: Hold | None = None
    outcome: Outcome | None = None
    message: str = ""
