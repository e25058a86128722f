"""What this host has begun. With it alone, and no API server, a switch can be finished or undone."""

from datetime import datetime
from enum import StrEnum
from pathlib import Path

import msgspec

from agent.api.errors import AgentError
from agent.api.host import LateCrash, OrderStatus, State, Step, Turn
from agent.api.meta import Data
from agent.api.units import some
from agent.config import RebootSettings
from agent.files import read_bounded, write_durably
from agent.host.act.dropins import Swap
from agent.host.act.placement import Kept
from agent.host.act.stage import Staged
from agent.host.k0s.commands import Components
from agent.host.k0s.etcd import Member
from agent.host.k0s.install import Install
from agent.host.k0s.process import Process
from agent.host.observe.health import Baseline

FORMAT = 1
LARGEST = 16 << 20


class Leg(StrEnum):
    """The parts of a switch, in order. A rollback goes through Stop, Start and Verify again."""

    AFTER_DRAIN = "AfterDrain"
    BEFORE_SWITCH = "BeforeSwitch"
    CHECK = "Check"
    SNAPSHOT = "Snapshot"
    STOP = "Stop"
    REBOOT = "Reboot"
    START = "Start"
    VERIFY = "Verify"
    AFTER_SWITCH = "AfterSwitch"
    PROBATION = "Probation"
    BEFORE_ROLLBACK = "BeforeRollback"
    # Between a rollback's Stop and its Start.
    RESTORE = "Restore"
    AFTER_ROLLBACK = "AfterRollback"
    STRANDED = "Stranded"


# The legs that run hooks, with their folders. Each is entered only if its folder has any.
HOOK_POINTS = {
    Leg.AFTER_DRAIN: "after-drain",
    Leg.BEFORE_SWITCH: "before-switch",
    Leg.AFTER_SWITCH: "after-switch",
    Leg.BEFORE_ROLLBACK: "before-rollback",
    Leg.AFTER_ROLLBACK: "after-rollback",
}
# In these legs k0s has not been touched.
EARLY_LEGS = (Leg.AFTER_DRAIN, Leg.BEFORE_SWITCH, Leg.CHECK, Leg.SNAPSHOT)


class Checkpoint(Data):
    """A file in which the kubelet records a policy that the step changes."""

    path: str
    # None if the file was missing or unreadable.
    old_policy: str | None
    new_policy: str


class Before(Data):
    """The host as it was just before the switch: what a rollback returns to."""

    components: Components
    # None only in a rollback of a k0s that is down.
    process: Process | None
    kept: Kept
    baseline: Baseline
    # The k0s.yaml to write, if it changes.
    config_text: str | None = None
    # Whether the step moves the datastore to a new minor, and whom to ask if it has.
    migrates: bool = False
    etcd_peers: tuple[str, ...] = ()
    # The data directory of an etcd that has no other member, so that its files can answer for it.
    etcd_data: str = ""
    drop_ins: tuple[Swap, ...] = ()
    # The services that go down with k0s's, to be started with it again.
    dependents: tuple[str, ...] = ()
    # Whether `migrates` was cleared only because the new k0s had not run when it was given up.
    unstarted: bool = False
    # On a controller that is to reboot, the members that must still answer at the last moment.
    other_etcd_members: tuple[Member, ...] = ()
    checkpoints: tuple[Checkpoint, ...] = ()


class PutOff(Data):
    """Why a host that was about to reboot has to stay up."""

    reason: str
    # Whether the reason is a package manager or a shutdown inhibitor.
    blocked: bool = False

    @classmethod
    def because_of(cls, blockers: tuple[str, ...]) -> "PutOff":
        return cls(some(blockers), blocked=True)


class Attempt(Data):
    """One order, or one local rollback, being carried out."""

    step: Step
    health_timeout: float
    probation: float
    install: Install
    # None if the binary does not change.
    staged: Staged | None
    # Times are seconds since `boot`.
    boot: str
    leg_began: float
    leg: Leg = Leg.CHECK
    before: Before | None = None
    backup: str = ""
    # The process that must exit, and the one that is being judged.
    outgoing: Process | None = None
    incoming: Process | None = None
    # Counted here, so that a loop of crashes ends.
    starts: int = 0
    boots: int = 0
    excuses: int = 0
    # Why the new k0s was given up. Empty until it is.
    failure: str = ""
    log: tuple[str, ...] = ()
    # The hook legs that are still to come, with the seconds that each may take.
    hooks: dict[Leg, float] = {}
    hook_failures: tuple[str, ...] = ()
    # Whether the order allows a return to the backup, and whether that has been decided on.
    may_restore: bool = False
    restoring: bool = False
    # Where the data that the backup replaced is. Empty until it has been replaced.
    set_aside: str = ""
    # Whether a person on this host asked for the rollback, and whether there is no order behind it.
    asked: bool = False
    local: bool = False
    # Set if the turn includes a reboot. Then whether one has happened, or why the host gave up waiting for it.
    reboot: RebootSettings | None = None
    rebooted: bool = False
    reboot_failure: str = ""
    # The version whose binary is to stay, however many attempts follow.
    last_good: str = ""
    # For the host's history: the order's `run`, and when the attempt began and on which version.
    run: str = ""
    began: datetime | None = None
    previous: str = ""
    # Whether a canary has run the new binary, so that the turn need not wait for k0s's status socket.
    proven: bool = False
    # Set once the turn has given up its reboot for now. The host then asks for another turn.
    put_off: PutOff | None = None
    # The order's `release`, which the report of a late crash names.
    release: str = ""

    @property
    def has_booted(self) -> bool:
        """Whether the host has booted since the turn began, be that planned or not."""
        old = self.before.process if self.before else None
        return self.rebooted or self.boots > 0 or (old is not None and not self.boot.startswith(old.boot))

    @property
    def going_back(self) -> bool:
        """Whether the new k0s has been given up, so that the legs lead back to the old one."""
        return bool(self.failure)

    @property
    def restore_pending(self) -> bool:
        """While it is, the old k0s must not be started."""
        return self.restoring and not self.set_aside

    @property
    def state(self) -> State:
        if self.leg is Leg.STRANDED:
            return State.STRANDED
        if self.going_back:
            return State.ROLLING_BACK
        if self.leg in (Leg.VERIFY, Leg.AFTER_SWITCH):
            return State.VERIFYING
        return State.PROBATION if self.leg is Leg.PROBATION else State.SWITCHING


class Undone(Data):
    """A local rollback. No order's outcome tells of it, so the steps of its run are reported as faulty."""

    message: str
    # As `run_of` names it. None until the cluster has been heard.
    run: str | None = None


class Watch(Data):
    """A new version that has passed its turn, and is still watched for a crash."""

    # The id, `run` and `release` of the turn's order.
    order: int
    run: str
    release: str
    version: str
    # When the turn ended. It is the wall clock's time, since the watch outlasts a reboot.
    began: datetime
    boot: str
    # The k0s whose exit would count. None after an exit or an outage that was excused, until k0s is healthy again.
    process: Process | None
    # The init system's count of respawns when that process was taken up.
    respawns: int


def run_of(step: Step | None) -> str:
    return f"{step.upgrade}/{step.run}" if step else ""


class Journal(Data):
    format: int = FORMAT
    # The highest order begun.
    order_id: int = 0
    # That order while it lasts, and its outcome afterwards.
    attempt: Attempt | None = None
    outcome: OrderStatus | None = None
    # Whether the outcome is a rollback that no later step has replaced.
    rolled_back: bool = False
    rollbacks: int = 0
    # From the start of a local rollback until a later run replaces it.
    undone: Undone | None = None
    # The latest, oldest first.
    turns: tuple[Turn, ...] = ()
    watch: Watch | None = None
    late_crash: LateCrash | None = None
    # Whether the `after-switch` hooks failed for the k0s that has stayed, and have not passed since.
    owes_hooks: bool = False

    @property
    def state(self) -> State:
        return self.attempt.state if self.attempt else State.ROLLED_BACK if self.rolled_back else State.IDLE

    @property
    def message(self) -> str:
        if self.attempt:
            return self.attempt.failure
        ended = self.undone or self.outcome
        return ended.message if ended else ""


def load_journal(path: Path) -> Journal:
    try:
        data = read_bounded(path, LARGEST)
        stored = msgspec.json.decode(data, type=dict[str, object]).get("format")
        if stored != FORMAT:
            raise AgentError(
                f"{path} has format {stored}, and this agent knows only {FORMAT}",
                "Install the k0s-agent that wrote it, or a later one.",
            )
        return msgspec.json.decode(data, type=Journal)
    except FileNotFoundError:
        return Journal()
    except OSError as error:
        raise AgentError(f"cannot read {path}: {error.strerror}", "Check that file and its disk.") from error
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise AgentError(
            f"{path} is damaged: {error}",
            "Make sure that k0s runs the version you want, then remove that file.",
        ) from error


def save_journal(path: Path, journal: Journal) -> None:
    try:
        write_durably(path, msgspec.json.encode(journal))
    except OSError as error:
        remedy = "Free some space there, or fix its disk."
        raise AgentError(f"cannot write {path}: {error.strerror}", remedy) from error
