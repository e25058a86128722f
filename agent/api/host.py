"""The Host resource: what the coordinator asks of one machine, and what that machine's agent observes."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated, NamedTuple

from msgspec import Meta
from msgspec.structs import replace

from agent.api.directory import Directory
from agent.api.meta import Data, Json, Object
from agent.api.rules import about
from agent.api.waits import Code, Wait

# An agent rewrites its status after this many seconds, even if nothing has changed.
HEARTBEAT = 330
# How many of a host's latest turns its status lists.
TURNS_TOLD = 6

# A time that must have a time zone, because Python cannot compare naive times with aware ones.
Moment = Annotated[datetime, Meta(tz=True)]


class Role(StrEnum):
    CONTROLLER = "controller"
    CONTROLLER_WORKER = "controller+worker"
    SINGLE = "single"
    WORKER = "worker"

    @property
    def controls(self) -> bool:
        """Whether a host of this role runs the control plane."""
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
    # The host's agent is silent or was stopped. If that happens during a restart, the host keeps its last
    # phase and does not get this one.
    UNKNOWN = "Unknown"

    @property
    def in_flight(self) -> bool:
        """Whether the host is in the middle of a change, so that k0s may still restart, or is stranded."""
        return self in (State.SWITCHING, State.VERIFYING, State.PROBATION, State.ROLLING_BACK, State.STRANDED)


class Source(Data):
    """A file to download, with its checksum or the URL of a file that lists the checksum."""

    url: str
    sha256: str = ""
    checksums_url: str = ""


class Spare(Data):
    """A binary that the host downloads in advance, because a later restart in the same run will need it."""

    version: str
    binary: Source
    # The config change of that later step, so that preflight checks the binary with the config it will start with.
    config: Json | None = None


class Upkeep(Data):
    """The facts that decide whether a host is due for a restart or a reboot. A field is absent while it is
    unknown.
    """

    started: Annotated[
        Moment | None,
        about(
            "When k0s started, by the host's clock. While a run with an `after` time needs it, it is by the "
            "slowest API server's clock."
        ),
    ] = None
    booted: Annotated[Moment | None, about("When the host booted, by the same clock as `started`.")] = None
    certificates_expire: Annotated[
        Moment | None,
        about("On a controller, the earliest expiry among the certificates that k0s issues at each start."),
    ] = None
    reboot_needed: Annotated[
        str | None,
        about("The signal by which the operating system is asking for a reboot. Empty if it is not asking."),
    ] = None
    profile: Annotated[str, about("The worker profile that the host's kubelet uses.")] = ""
    own_pause_image: Annotated[
        bool | None,
        about("True if the host's container runtime does not take its pause image from k0s's config."),
    ] = None
    no_reboot_signal: Annotated[
        str | None,
        about(
            "Why nothing on the host would ever ask for a reboot. Absent if something would, or if that is "
            "not known yet."
        ),
    ] = None


class RestartStep(Data):
    started_before: datetime | None = None
    # A restart is due if a certificate expires before this time. After the restart, the renewed certificates
    # must be valid for at least `lasting` seconds.
    expiring_before: datetime | None = None
    lasting: float = 0.0

    def due(self, seen: Upkeep) -> bool | None:
        """Return whether the host needs this restart, or None if it has not reported enough to tell."""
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
        """Return whether the host needs this reboot, or None if it has not reported enough to tell."""
        if _before(seen.booted, self.booted_before) or (self.when_needed and seen.reboot_needed):
            return True
        unknown = (self.booted_before and not seen.booted) or (
            self.when_needed and seen.reboot_needed is None
        )
        return None if unknown else False


def _before(one: datetime | None, other: datetime | None) -> bool:
    """Whether both times are known, and `one` is the earlier."""
    return one is not None and other is not None and one < other


class Step(Data):
    """The next change that a run asks of one host, with every version, URL and config value resolved."""

    hash: str
    upgrade: str
    run: int
    # A version below the running one refers to a binary that the host has kept, and nothing is downloaded.
    version: str = ""
    binary: Source | None = None
    # Binaries for later steps. The host downloads and verifies them now, and keeps them while a step lists them.
    spares: tuple[Spare, ...] = ()
    # Image archives to import.
    bundles: tuple[Source, ...] = ()
    # Fields of the ClusterConfig's `spec`. With dynamic config, only the node-local fields go into k0s.yaml.
    config: Json | None = None
    # The capabilities that the step requires. An agent that lacks one must refuse the step.
    needs: tuple[str, ...] = ()
    restart: RestartStep | None = None
    reboot: RebootStep | None = None
    # For each worker profile, the values that a worker with that profile must run with. See `k0s/workerconfig.py`.
    profiles: Json | None = None
    # `Minor` or `Always` if a controller must take a backup even when its datastore does not migrate.
    backup: str | None = None
    # The URL of the release list from which `version` and its files were chosen, if the Upgrade follows a list.
    release_list: str | None = None
    # Whether the step rolls the host back from a failed release. If so, k0s need not be healthy beforehand.
    repair: bool = False
    # The id of the ConfigSeries under which a controller saves the values that `config` replaces.
    config_series: str | None = None
    # The id of the ConfigSeries whose saved values go back into k0s.yaml. The controller fills in `config`
    # from its own record of them.
    undo_config: str | None = None

    def backs_up(self, running: str) -> bool:
        """Return whether the step's `backup` setting asks for a backup on a host that runs this version."""
        minors = {tuple(each.split(".")[:2]) for each in (running, self.version or running)}
        asked = self.backup == "Always" or (self.backup == "Minor" and len(minors) > 1)
        # A repair skips the backup, which needs a working k0s and whose failure would block the rollback.
        return asked and not self.repair

    @property
    def may_restart(self) -> bool:
        """Whether carrying out the step can restart k0s. A step that only imports images cannot."""
        return any((self.version, self.config, self.undo_config, self.restart, self.reboot, self.profiles))

    @property
    def purpose(self) -> str:
        """A phrase for messages that says what the step brings, such as a version or `a reboot`."""
        other = "a reboot" if self.reboot else "a restart"
        if self.undo_config and not self.version:
            return "the old config"
        return self.version or ("the new config" if self.config or self.profiles else other)


class Mark(NamedTuple):
    """A slot's id and whether the slot is closed, as recorded on a Host or a Node.

    A mark only rises (open 1 < closed 1 < open 2), which fences off a deposed coordinator.
    """

    id: int
    closed: bool

    def __str__(self) -> str:
        return f"{'closed' if self.closed else 'open'} {self.id}"


class Order(Data):
    """The coordinator's permission for a host to restart k0s once, to carry out one step."""

    id: int = 0
    closed: bool = True
    step: str = ""
    health_timeout: float = 300.0
    probation: float = 0.0
    # When the order was opened or closed.
    at: datetime | None = None
    # Set when the order is closed, if the run must halt.
    failure: str = ""
    # Whether a lone controller may restore its backup to roll back, if the datastore has migrated.
    restore: bool = False
    # Set if the order was closed because someone uncordoned the Node: the seconds of `drain.timeout` already used.
    drained_for: float | None = None
    # Copied from the order's slot, so that a failure can be attributed even after the slot and its run are gone.
    run: str = ""
    release: str = ""
    # Equal to `id` if a canary worker has already run this release.
    proven: int = 0
    # Equal to `id` if the drain left pods that a reboot would kill, because no reboot was due when the order
    # was given.
    spares_pods: int = 0

    @property
    def mark(self) -> Mark:
        """The order's id and whether it is closed, as a value that sorts later orders after earlier ones."""
        return Mark(self.id, self.closed)


class DirectorySet(Data):
    """The directories that one Upgrade asks for. They are kept in place whether or not a run is under way."""

    upgrade: str
    hash: str
    directories: tuple[Directory, ...]


class WantedConfig(Data):
    """The spec.config of one Upgrade. A controller only compares its k0s.yaml with this, and changes nothing."""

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
    # The key of the latest run in that series. Empty once a Complete run has ended the series.
    series: str = ""


class CheckRequest(Data):
    """Asks the host whether it could make a change, for `agentctl check --cluster`. The host changes nothing."""

    id: str
    step: Step
    # The coordinator removes the request at this time, in case agentctl was killed before it could do so.
    until: Moment


class HostSpec(Data):
    # This is in the spec because a worker can write its own status, and must not be able to pose as a controller.
    controller: Annotated[bool, about("Whether the host is a controller. Its own agent sets this.")] = False
    step: Annotated[
        Step | None,
        about(
            "The next change that a run asks of this host: the version, binary, bundles, config change, "
            "restart or reboot. The host downloads and checks it at once, and restarts only when "
            "`spec.order` allows."
        ),
    ] = None
    order: Annotated[
        Order,
        about(
            "The coordinator's permission to restart k0s once, for the change in `spec.step`. It holds while "
            "`closed` is false."
        ),
    ] = Order()
    directories: Annotated[
        tuple[DirectorySet, ...], about("The directories to keep in place, for each Upgrade.")
    ] = ()
    endpoints: Annotated[tuple[str, ...], about("The URL of every controller's API server.")] = ()
    control_plane: Annotated[
        str,
        about(
            'The Kubernetes minor version of the oldest controller, such as "1.33". A change makes deferred '
            "checks run again."
        ),
    ] = ""
    draining: Annotated[
        int, about("The id of the last turn for which the host was asked to run its before-drain hooks.")
    ] = 0
    images: Annotated[
        ImageSet | None, about("The images of k0s's system pods that a run needs on every Node.")
    ] = None
    halted: Annotated[
        str, about("Set to the hash of `spec.step` once the run that asked for it has halted.")
    ] = ""
    old_profiles_for: Annotated[
        int, about("The id of the turn for whose rollback the cluster serves the old worker profiles again.")
    ] = 0
    last_good: Annotated[
        LastGood | None,
        about(
            "The version that `agentctl rollback` returns to: the one that the host ran before the latest "
            "upgrade and its retries."
        ),
    ] = None
    configs: Annotated[
        tuple[WantedConfig, ...],
        about(
            "On a controller, each Upgrade's config change. The host only compares these with its k0s.yaml."
        ),
    ] = ()
    check: Annotated[
        CheckRequest | None,
        about(
            "The change that `agentctl check --cluster` asks about, and when the request expires. The host "
            "only checks it."
        ),
    ] = None


class Result(StrEnum):
    PASS = "Pass"
    WARN = "Warn"
    # The check cannot be decided until the controllers are upgraded. It delays only this host's turn, and
    # does not hold up the run.
    DEFERRED = "Deferred"
    FAIL = "Fail"


# The name of the deferred check with which a host reports that a package manager or an inhibitor blocks its reboot.
REBOOT_BLOCKERS = "reboot-blockers"
# The name of the check that reports the download of the new k0s.
BINARY_CHECK = "binary"
# The name of the check that warns if the next start of k0s may restart containers, and the capability to make it.
CONTAINERS_CHECK = "containers"


class Finding(Data):
    """What one preflight check found."""

    name: str
    result: Result
    finding: str
    remedy: str = ""


class CheckStatus(Data):
    """The host's answer to `spec.check`."""

    id: str
    findings: tuple[Finding, ...]


class StepStatus(Data):
    hash: str
    version: str = ""
    # Whether the running k0s already is what the step asks for.
    done: bool = False
    # The checksum and the Kubernetes version of the staged binary.
    sha256: str = ""
    kubernetes: str = ""
    # An error in the Upgrade itself, such as a wrong checksum. It halts the run.
    fault: str = ""
    checks: tuple[Finding, ...] = ()


class Outcome(StrEnum):
    ACCEPTED = "Accepted"
    SUCCEEDED = "Succeeded"
    # The final preflight failed, or the reboot was postponed. No harm was done, and the host may get another turn.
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
    log: Annotated[tuple[str, ...], about("The last lines that a failed k0s logged.")] = ()
    # The coordinator may never have seen the host report Stranded.
    was_stranded: Annotated[
        bool,
        about(
            "With the outcome Failed: the host could not roll back, and was then repaired on the new version."
        ),
    ] = False
    postponed: Annotated[
        bool,
        about(
            "With the outcome Refused: the reboot must wait for a package manager, an inhibitor or a fuller "
            "drain. This does not count as a failure."
        ),
    ] = False

    @property
    def counts_as_refusal(self) -> bool:
        """Whether this outcome counts towards the two refusals in a row that halt a run."""
        return self.outcome is Outcome.REFUSED and not self.postponed


class Turn(Data):
    """A finished turn or local rollback on a host. The times are by the host's clock."""

    began: Moment
    ended: Moment
    outcome: Outcome
    previous: str = ""
    target: str = ""
    # The id and `run` of the order. A local rollback outside any order has neither.
    order: int = 0
    run: str = ""
    # Whether `agentctl rollback --local` was run.
    local: bool = False
    # Empty after a success.
    message: str = ""
    backup: str = ""
    # Whether the host rebooted, and whether k0s was given a changed k0s.yaml. k0s-agent 0.2.0 reports neither.
    rebooted: bool | None = None
    new_config: bool | None = None


class LateCrash(Data):
    """Reports that the k0s which a turn started exited by itself within ten minutes after the turn ended."""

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
    """How a controller's k0s.yaml compares with one Upgrade's config. It lists field names, and never their
    values.
    """

    upgrade: str
    hash: str
    # The fields whose values differ from what the Upgrade asks for.
    differing: tuple[str, ...] = ()
    # The id of the ConfigSeries whose old values the controller has saved, and the fields that now differ
    # from those values.
    series: str | None = None
    changed: tuple[str, ...] = ()


class SystemImages(Data):
    """The images of the system pods that the cluster's config makes k0s run."""

    by_version: dict[str, tuple[str, ...]] = {}
    pull: Annotated[bool, about("False if k0s's pull policy is Never.")] = True


class ImageList(Data):
    """The system images that a controller's k0s binaries list: the running binary, and those staged for its step."""

    # The step's hash.
    step: str
    images: SystemImages = SystemImages()
    # Why the binaries could not be asked for their images.
    problem: str = ""


class ImageStatus(Data):
    hash: str
    missing: tuple[str, ...] = ()
    # Why the first image in `missing` is missing.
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
    aliases: Annotated[
        tuple[str, ...],
        about("The host's other names and addresses: its ControlNode, its etcd member and its API address."),
    ] = ()
    dynamic_config: bool = False
    endpoint: Annotated[str, about("On a controller, the URL at which other hosts reach its API server.")] = (
        ""
    )
    # From 1.33, k0s renews no Leases on such a controller, and leaves behind those of an earlier version.
    sole_controller: Annotated[
        bool, about("True if the datastore allows no second controller, as with --single, or kine on SQLite.")
    ] = False
    k0sctl: Annotated[bool | None, about("On a controller, whether k0sctl wrote its k0s.yaml.")] = None


class EtcdStatus(Data):
    member: str
    leader: bool
    members: tuple[str, ...]


class Program(Data):
    """A controller's kube-scheduler or kube-controller-manager."""

    name: str
    # Why the program does not work. Empty if it works.
    problem: str = ""
    # Whether the program uses leader election, and so works only while it holds its Lease. This is known only
    # while the program runs.
    elected: bool = False


class KeptStatus(Data):
    """A k0s binary that the host ran earlier, and has kept so that it can roll back."""

    version: str
    danger: Annotated[str, about("Why a rollback to this binary would do harm. Empty if it is safe.")] = ""
    caveat: Annotated[
        str, about("A side effect of a rollback to this binary, which does not forbid the rollback.")
    ] = ""


class DrainHooks(Data):
    """The result of the `before-drain` hooks. Only a host that has such hooks reports it."""

    # The id of the last slot for which the hooks have finished, and their error if they failed.
    id: int = 0
    failure: str = ""


class HostStatus(Data):
    phase: Annotated[
        State,
        about(
            "The host's state. NoAgent: no agent has reported. Unknown: the last report is too old. Idle: "
            "nothing to do. Staging: downloading, importing bundles or running the first checks. Blocked: "
            "not ready, and `wait` says why. Prepared: waiting for its turn. Switching: stopping k0s, "
            "replacing files, rebooting or starting k0s. Verifying: waiting for the new k0s to be healthy. "
            "Probation: healthy, and watched for a while longer. RollingBack: putting the old k0s back. "
            "RolledBack: the old k0s runs again. Stranded: the host cannot safely go back by itself, and "
            "needs a person."
        ),
    ] = State.NO_AGENT
    message: Annotated[str, about("Why the host is in that state.")] = ""
    wait: Annotated[
        Wait | None,
        about("What the host is waiting for, what you can do about it, and when the wait becomes overdue."),
    ] = None
    agent: Annotated[AgentInfo | None, about("The agent's version and capabilities.")] = None
    machine: Annotated[
        Machine | None, about("The host's name, architecture, init system, role and other names.")
    ] = None
    version: Annotated[
        str, about("The k0s version that the agent sees running. Empty while k0s is not running.")
    ] = ""
    healthy: Annotated[bool, about("Whether k0s is healthy on this host.")] = False
    problem: Annotated[str, about("Why k0s is not healthy.")] = ""
    etcd: Annotated[
        EtcdStatus | None,
        about("This controller's etcd member, whether it is the leader, and all members of etcd."),
    ] = None
    step: Annotated[
        StepStatus | None,
        about(
            "The host's progress with the change in `spec.step`: the checksum of the downloaded binary, and "
            "the result of each preflight check."
        ),
    ] = None
    order: Annotated[
        OrderStatus | None,
        about("The outcome of the host's last turn, with the last log lines of a k0s that failed."),
    ] = None
    journal: Annotated[
        int, about("The highest `spec.order.id` that the host's journal on disk records as begun.")
    ] = 0
    directories: Annotated[
        tuple[DirectoryStatus, ...], about("Whether each Upgrade's directories are in place.")
    ] = ()
    kept: Annotated[
        KeptStatus | None,
        about(
            "The earlier k0s version that the host has kept for a rollback, and any danger or side effect of "
            "going back to it. It is reported while k0s is down too."
        ),
    ] = None
    drain_hooks: Annotated[
        DrainHooks | None, about("How the host's before-drain hooks ended, if it has any.")
    ] = None
    etcd_version: Annotated[
        str, about("On a controller that runs etcd, the etcd version that the running k0s reports.")
    ] = ""
    programs: Annotated[
        tuple[Program, ...],
        about(
            "On a controller, its kube-scheduler and kube-controller-manager, and what is wrong with each, "
            "if anything."
        ),
    ] = ()
    pins: Annotated[
        dict[str, str],
        about("On a controller, the image versions that its k0s.yaml sets, by the path of the field."),
    ] = {}
    image_list: Annotated[
        ImageList | None,
        about(
            "On a controller, the images of k0s's system pods, for the running binary and the downloaded "
            "ones."
        ),
    ] = None
    images: Annotated[ImageStatus | None, about("Which images of `spec.images` are missing, and why.")] = None
    seen: Annotated[
        datetime | None,
        about(
            "When the agent wrote this status, by the host's clock. An idle agent writes it every 330 "
            "seconds."
        ),
    ] = None
    upkeep: Annotated[
        Upkeep | None,
        about(
            "The facts that decide whether a restart or a reboot is due. A field is absent while it is "
            "unknown."
        ),
    ] = None
    also_kept: Annotated[
        KeptStatus | None,
        about("The same as `kept` for the host's last good version, if that is older still."),
    ] = None
    turns: Annotated[
        tuple[Turn, ...], about("The host's last six turns and local rollbacks, oldest first.")
    ] = ()
    starting: Annotated[
        bool,
        about(
            "True if the only problem is that k0s, after a successful turn, has not yet opened its status "
            "socket."
        ),
    ] = False
    only_program_down: Annotated[
        bool,
        about(
            "True if the only problem is that the kube-scheduler or the kube-controller-manager does not "
            "work."
        ),
    ] = False
    # A refused turn brings this report back.
    late_crash: Annotated[
        LateCrash | None,
        about(
            "Set if a new k0s exited by itself within ten minutes after its turn. It stays until the host's "
            "next turn, or until another version runs."
        ),
    ] = None
    configs: Annotated[
        tuple[ConfigStatus, ...],
        about(
            "For each entry of `spec.configs`, the names of the fields that differ in k0s.yaml, and of those "
            "that a rollback would restore. It holds no values."
        ),
    ] = ()
    check: Annotated[CheckStatus | None, about("The results of the checks that `spec.check` asked for.")] = (
        None
    )
    download_percent: Annotated[
        int | None,
        about("How much of the file that the host is downloading has arrived, to the ten percent."),
    ] = None
    old_shims: Annotated[
        tuple[str, ...],
        about(
            "The pods that still run on the containerd shim of an earlier k0s, as namespace/name. A fix in the "
            "shim reaches a pod only when the pod is replaced."
        ),
    ] = ()

    def kept_of(self, version: str) -> KeptStatus | None:
        """Return the binary of this k0s version that the host has kept for a rollback, or None if it has none."""
        return next((each for each in (self.kept, self.also_kept) if each and each.version == version), None)

    @property
    def unknown(self) -> str:
        """Why the host's present state is unknown. Empty if this status is a current report from its agent."""
        return self.wait.reason if self.wait and self.wait.code == Code.UNKNOWN else ""

    @property
    def state(self) -> State:
        """The host's phase, or Unknown if this status is not a current report from its agent."""
        return State.UNKNOWN if self.unknown else self.phase


def as_unknown(status: HostStatus, cause: str, now: datetime) -> HostStatus:
    """Return the status marked as Unknown, without its claims about the present, such as version and health.

    An in-flight phase is kept, because a host that fell silent during a restart may still be restarting.
    """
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
    spec: Annotated[HostSpec, about("What the coordinator asks of the host.")] = HostSpec()
    status: Annotated[HostStatus, about("What the host's agent has observed.")] = HostStatus()


class Report(Data):
    """What `agentctl status` learns about this host, from the agent's local socket or else from disk."""

    name: str
    status: HostStatus
    at: datetime
    # Why the agent cannot reach the API server. Empty if it can.
    api_problem: str = ""
    coordinator: bool = False
