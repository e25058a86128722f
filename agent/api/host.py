"""The Host: what the coordinator asks of one machine, and what that machine has seen."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from agent.api.meta import Data, Json, Object
from agent.api.slots import Mark
from agent.api.upgrade import Directory, SystemImages
from agent.api.waits import Code, Wait

# Seconds after which an agent writes its status even if nothing has changed.
HEARTBEAT = 330
# How many of its turns a host's status has.
TURNS_TOLD = 6

# One with no zone could not be compared with any other.
Moment = Annotated[datetime, Meta(tz=True)]


class Role(StrEnum):
    CONTROLLER = "controller"
    CONTROLLER_WORKER = "controller+worker"
    SINGLE = "single"
    WORKER = "worker"

    @property
    def controls(self) -> bool:
        return self is not Role.WORKER

    @property
    def runs_kubelet(self) -> bool:
        return self is not Role.CONTROLLER


class State(StrEnum):
    NO_AGENT = "NoAgent"
    IDLE = "Idle"
    STAGING = "Staging"
    BLOCKED = "Blocked"
    PREPARED = "Prepared"
    SWITCHING = "Switching"
    VERIFYING = "Verifying"
    PROBATION = "Probation"
    ROLLING_BACK = "RollingBack"
    ROLLED_BACK = "RolledBack"
    STRANDED = "Stranded"
    # The host's agent is silent, or was stopped. If that came during a restart, the phase stays as it was.
    UNKNOWN = "Unknown"

    @property
    def in_flight(self) -> bool:
        """Whether k0s may be restarted yet, or is down for want of a person."""
        return self in (State.SWITCHING, State.VERIFYING, State.PROBATION, State.ROLLING_BACK, State.STRANDED)


class Source(Data):
    """A binary to download, with its checksum or the address of a file that lists it."""

    url: str
    sha256: str = ""
    checksums_url: str = ""


class Spare(Data):
    """A binary that a later step will ask for."""

    version: str
    binary: Source
    # That of its step, so that preflight judges the binary with what it will start with.
    config: Json | None = None


class Upkeep(Data):
    """What tells whether a host is due for a restart or a reboot. None stands for what is not known yet."""

    # When its k0s started, and when it booted, by its own clock.
    started: Moment | None = None
    booted: Moment | None = None
    # On a controller, the first expiry among the certificates that k0s issues at each start.
    certificates_expire: Moment | None = None
    # The signal by which its operating system asks for a reboot. Empty if there is none.
    reboot_needed: str | None = None
    # The worker profile of its kubelet.
    profile: str = ""
    # Why nothing on the host would ever ask for a reboot. None if something would, or if that is not known yet.
    no_reboot_signal: str | None = None


class RestartStep(Data):
    started_before: datetime | None = None
    # Certificates that expire before this are due. Renewed ones must last for `lasting` seconds more.
    expiring_before: datetime | None = None
    lasting: float = 0.0

    def due(self, seen: Upkeep) -> bool | None:
        """None while that cannot be told."""
        if _before(seen.started, self.started_before):
            return True
        if (self.started_before and not seen.started) or (
            self.expiring_before and not seen.certificates_expire
        ):
            return None
        return _before(seen.certificates_expire, self.expiring_before)


class RebootStep(Data):
    booted_before: datetime | None = None
    when_needed: bool = False

    def due(self, seen: Upkeep) -> bool | None:
        """None while that cannot be told."""
        if _before(seen.booted, self.booted_before) or (self.when_needed and seen.reboot_needed):
            return True
        unknown = (self.booted_before and not seen.booted) or (
            self.when_needed and seen.reboot_needed is None
        )
        return None if unknown else False


def _before(one: datetime | None, other: datetime | None) -> bool:
    return one is not None and other is not None and one < other


class Step(Data):
    """One fully resolved change to one host."""

    hash: str
    upgrade: str
    run: int
    # One below the running version means the binary that the host has kept, and nothing is downloaded.
    version: str = ""
    binary: Source | None = None
    # To download and verify now, and to keep for as long as a step names them.
    spares: tuple[Spare, ...] = ()
    # Image archives to import.
    bundles: tuple[Source, ...] = ()
    # Fields of the ClusterConfig's `spec`. With dynamic config only the node-local ones go into the file.
    config: Json | None = None
    # Capabilities without which an agent must refuse the step.
    needs: tuple[str, ...] = ()
    restart: RestartStep | None = None
    reboot: RebootStep | None = None
    # By worker profile, the values that a kubelet of that profile must run with.
    profiles: Json | None = None
    # `Minor` or `Always`, if a controller is to take a backup even with no migration.
    backup: str | None = None
    # The URL of the list of releases that chose `version` and its files, if the Upgrade follows one.
    release_list: str | None = None
    # Whether the step takes the host back from a failed release, so that its k0s need not be healthy first.
    repair: bool = False
    # The series under which a controller keeps the values that `config` replaces.
    config_series: str | None = None
    # The series whose old values go back into k0s.yaml. The controller fills in `config` from its own record.
    undo_config: str | None = None

    def backs_up(self, running: str) -> bool:
        minors = {tuple(each.split(".")[:2]) for each in (running, self.version or running)}
        asked = self.backup == "Always" or (self.backup == "Minor" and len(minors) > 1)
        # A backup needs a working k0s, and its failure would bar the way back.
        return asked and not self.repair

    @property
    def may_restart(self) -> bool:
        return any((self.version, self.config, self.undo_config, self.restart, self.reboot, self.profiles))

    @property
    def purpose(self) -> str:
        other = "a reboot" if self.reboot else "a restart"
        if self.undo_config and not self.version:
            return "the old config"
        return self.version or ("the new config" if self.config or self.profiles else other)


class Order(Data):
    """Permission to restart k0s once, for one step."""

    id: int = 0
    closed: bool = True
    step: str = ""
    health_timeout: float = 300.0
    probation: float = 0.0
    # When it was opened or closed.
    at: datetime | None = None
    # Set on closing, if the run must halt.
    failure: str = ""
    # Whether a lone controller may go back to its backup, if the datastore has migrated.
    restore: bool = False
    # Set on closing because someone lifted the cordon: the seconds of `drain.timeout` that are used up.
    drained_for: float | None = None
    # Those of its slot, so that a failure is known even after the slot and its run are gone.
    run: str = ""
    release: str = ""
    # The order's own id, if a canary has run this release.
    proven: int = 0
    # Its own id, if the drain has left pods that a reboot would kill, since no reboot was due when it was given.
    spares_pods: int = 0

    @property
    def mark(self) -> Mark:
        return Mark(self.id, self.closed)


class DirectorySet(Data):
    """The directories of one Upgrade. They are kept in place whether or not a run is under way."""

    upgrade: str
    hash: str
    directories: tuple[Directory, ...]


class WantedConfig(Data):
    """The spec.config of one Upgrade. A controller compares its k0s.yaml with it, and changes nothing."""

    upgrade: str
    hash: str
    change: Json


class ImageSet(Data):
    """The images that a run needs on every Node."""

    hash: str
    names: tuple[str, ...]
    pull: bool = True


class LastGood(Data):
    """The version that the host ran before the latest series of attempts to change it."""

    version: str
    # The latest run of that series. Empty once a Complete run has ended it.
    series: str = ""


class HostSpec(Data):
    # In the spec, because a worker can write its own status, and must not pass for a controller.
    controller: bool = False
    step: Step | None = None
    order: Order = Order()
    directories: tuple[DirectorySet, ...] = ()
    # Every controller's API server, as URLs.
    endpoints: tuple[str, ...] = ()
    # The Kubernetes minor of the oldest controller, such as "1.33". A change makes deferred checks run again.
    control_plane: str = ""
    # The last slot for which the host was asked to run its `before-drain` hooks.
    draining: int = 0
    images: ImageSet | None = None
    # The hash of `step`, once its run has halted.
    halted: str = ""
    # The order in whose rollback the cluster serves the old worker profiles again.
    old_profiles_for: int = 0
    last_good: LastGood | None = None
    configs: tuple[WantedConfig, ...] = ()


class Result(StrEnum):
    PASS = "Pass"
    WARN = "Warn"
    # Cannot be known until the controllers are upgraded. It gates this host's slot, and not the run.
    DEFERRED = "Deferred"
    FAIL = "Fail"


# The name of the deferred check by which a host says that a package manager or an inhibitor holds its reboot.
REBOOT_BLOCKERS = "reboot-blockers"


class Finding(Data):
    """What one preflight check found."""

    name: str
    result: Result
    finding: str
    remedy: str = ""


class StepStatus(Data):
    hash: str
    version: str = ""
    # Whether the running k0s already is what the step asks for.
    done: bool = False
    # Of the staged binary.
    sha256: str = ""
    kubernetes: str = ""
    # A fault in the Upgrade itself, such as a wrong checksum. It halts the run.
    fault: str = ""
    checks: tuple[Finding, ...] = ()


class Outcome(StrEnum):
    ACCEPTED = "Accepted"
    SUCCEEDED = "Succeeded"
    # The last preflight failed, or the reboot was put off. No harm was done, and the host may have another turn.
    REFUSED = "Refused"
    # k0s was not touched, but the run must halt.
    FAILED = "Failed"
    ROLLED_BACK = "RolledBack"
    STRANDED = "Stranded"


class OrderStatus(Data):
    id: int
    outcome: Outcome
    step: str = ""
    message: str = ""
    # The last lines that a failed k0s logged.
    log: tuple[str, ...] = ()
    # With Failed: the host was stranded on the new k0s, and mended there. It may never have been heard saying so.
    was_stranded: bool = False
    # With Refused: the reboot has to wait for a package manager or an inhibitor, or for a fuller drain. It is no fault.
    postponed: bool = False

    @property
    def counts_as_refusal(self) -> bool:
        """Whether this is one of the refusals of which two in a row halt a run."""
        return self.outcome is Outcome.REFUSED and not self.postponed


class Turn(Data):
    """One order, or one local rollback, that has ended on a host. The times are by the host's clock."""

    began: Moment
    ended: Moment
    outcome: Outcome
    previous: str = ""
    target: str = ""
    # The order's id and its `run`. A rollback of a host at rest has neither.
    order: int = 0
    run: str = ""
    # Whether `agentctl rollback --local` was run.
    local: bool = False
    # Empty after a success.
    message: str = ""
    backup: str = ""


class LateCrash(Data):
    """The k0s that a turn brought has exited by itself, within ten minutes of the end of that turn."""

    # The id, `run` and `release` of the turn's order.
    order: int
    run: str
    release: str
    version: str
    message: str


class DirectoryStatus(Data):
    upgrade: str
    hash: str
    ready: bool
    finding: str = ""
    remedy: str = ""


class ConfigStatus(Data):
    """How a controller's k0s.yaml compares with one Upgrade's config. It names fields, and holds no value."""

    upgrade: str
    hash: str
    # The fields that are not as the Upgrade asks.
    differing: tuple[str, ...] = ()
    # The series whose old values the controller has kept, and the fields that do not have those values now.
    series: str | None = None
    changed: tuple[str, ...] = ()


class ImageList(Data):
    """What a controller's binaries name: the running one, and those that are staged for its step."""

    # The step's hash.
    step: str
    images: SystemImages = SystemImages()
    # Why they could not be asked.
    problem: str = ""


class ImageStatus(Data):
    hash: str
    missing: tuple[str, ...] = ()
    # Why the first of them is missing.
    problem: str = ""


class AgentInfo(Data):
    version: str
    capabilities: tuple[str, ...] = ()


class Machine(Data):
    hostname: str
    # As k0s names it: amd64, arm64 or arm.
    arch: str
    init: str = ""
    role: Role | None = None
    # Other names and addresses that it goes by: ControlNode, etcd member, API address.
    aliases: tuple[str, ...] = ()
    dynamic_config: bool = False
    # On a controller, the URL at which other hosts reach its API server.
    endpoint: str = ""


class EtcdStatus(Data):
    member: str
    leader: bool
    members: tuple[str, ...]


class Program(Data):
    """A controller's kube-scheduler or kube-controller-manager."""

    name: str
    # Why it does not work. Empty if it does.
    problem: str = ""
    # Whether it works only while it holds its Lease. Known only of one that runs.
    elected: bool = False


class KeptStatus(Data):
    """The binary that ran before the running one."""

    version: str
    # Why going back to it would do harm. Empty if it would not.
    danger: str = ""
    # What going back to it would cost, though it is allowed.
    caveat: str = ""


class DrainHooks(Data):
    """Present on a host that has `before-drain` hooks."""

    # The last slot for which they have ended, and why they failed.
    id: int = 0
    failure: str = ""


class HostStatus(Data):
    phase: State = State.NO_AGENT
    message: str = ""
    wait: Wait | None = None
    agent: AgentInfo | None = None
    machine: Machine | None = None
    # The k0s version seen running. Empty while none runs.
    version: str = ""
    healthy: bool = False
    # Why it is not healthy.
    problem: str = ""
    etcd: EtcdStatus | None = None
    step: StepStatus | None = None
    order: OrderStatus | None = None
    # The highest order that the journal has begun.
    journal: int = 0
    directories: tuple[DirectoryStatus, ...] = ()
    kept: KeptStatus | None = None
    drain_hooks: DrainHooks | None = None
    # The etcd version that the running k0s names, on a controller that runs etcd.
    etcd_version: str = ""
    programs: tuple[Program, ...] = ()
    # On a controller: the image versions that its k0s.yaml sets, by the path of the field.
    pins: dict[str, str] = {}
    image_list: ImageList | None = None
    images: ImageStatus | None = None
    # When its agent wrote this, by the host's clock.
    seen: datetime | None = None
    upkeep: Upkeep | None = None
    # The binary of its last good version, if that is older than `kept`.
    also_kept: KeptStatus | None = None
    # Its latest, oldest first.
    turns: tuple[Turn, ...] = ()
    # Whether the only problem is that the k0s which passed its turn has yet to open its status socket.
    starting: bool = False
    # Whether the only problem is that one of `programs` does not work.
    only_program_down: bool = False
    # Reported until the host's next turn begins, or the host runs another version. A refused turn brings it back.
    late_crash: LateCrash | None = None
    configs: tuple[ConfigStatus, ...] = ()

    def kept_of(self, version: str) -> KeptStatus | None:
        return next((each for each in (self.kept, self.also_kept) if each and each.version == version), None)

    @property
    def unknown(self) -> str:
        """Why nothing is known of the host now. Empty if this status is its agent's present word."""
        return self.wait.reason if self.wait and self.wait.code == Code.UNKNOWN else ""

    @property
    def state(self) -> State:
        return State.UNKNOWN if self.unknown else self.phase


def as_unknown(status: HostStatus, cause: str, now: datetime) -> HostStatus:
    """Without its claims about the present. A host that fell silent in mid-switch may still be switching."""
    remedy = "Check that the host is on, and that k0s-agent runs there."
    return replace(
        status,
        phase=status.phase if status.phase.in_flight else State.UNKNOWN,
        message=f"Unknown: {cause}",
        wait=Wait(Code.UNKNOWN, cause, remedy).dated(None, now, HEARTBEAT),
        version="",
        healthy=False,
        problem=cause,
        etcd=status.etcd and replace(status.etcd, leader=False),
        seen=None,
        starting=False,
        only_program_down=False,
        upkeep=status.upkeep and Upkeep(profile=status.upkeep.profile),
    )


class Host(Object):
    spec: HostSpec = HostSpec()
    status: HostStatus = HostStatus()


class Report(Data):
    """What `agentctl status` learns of this host, from the local socket or else from disk."""

    name: str
    status: HostStatus
    at: datetime
    # Why the cluster cannot be reached. Empty if it can.
    api_problem: str = ""
    coordinator: bool = False
