"""A run of an Upgrade, as `status.run` stores it: its plan, its phase, and what it has seen."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated, Literal

from msgspec.structs import force_setattr, replace

from agent.api.errors import AgentError
from agent.api.host import SystemImages
from agent.api.meta import Data, Json
from agent.api.rules import about

# The `reason` of a run that a person has aborted.
ABORTED = "Aborted"


class SystemPart(Data):
    """One system component of k0s: a scheduler, a controller manager, a leader's Lease, or a system workload."""

    revision: Annotated[str, about("A hash of its pod template, or its controller's version.")] = ""
    lacking: Annotated[
        tuple[str, ...],
        about("One entry for each replica that does not work: the name of its host, if it is bound to one."),
    ] = ()
    unfinished: Annotated[bool, about("Whether its rollout was still under way.")] = False
    images: Annotated[str | None, about("A hash of its pod template's images.")] = None


class UnprovenRollout(Data):
    """A rollout of system pods that has not finished, because some Nodes are down."""

    version: Annotated[str, about("The release that changed the pods.")]
    nodes: Annotated[tuple[str, ...], about("The Nodes that it waits for.")]
    before: Annotated[dict[str, SystemPart], about("Its workloads as they were before that release.")]


class TemplateTrial(Data):
    """How the pods with the present template of one of k0s's DaemonSets have worked so far."""

    revision: Annotated[str, about("A hash of the pod template.")]
    healthy_since: Annotated[
        datetime | None, about("Since when its first pods have been Ready, and none has failed.")
    ] = None
    failed: Annotated[bool, about("Whether a pod has failed after the first ones were Ready.")] = False


class SystemRecord(Data):
    """What a run has observed of the system components that k0s runs for the cluster."""

    stage: Annotated[
        Literal["Before", "Rolling", "Up"],
        about(
            "Before: no host has had its turn. Rolling: a component has changed or is failing. Up: all "
            "components have worked since the last change."
        ),
    ] = "Before"
    before: Annotated[dict[str, SystemPart], about("Each component as it was before the first turn.")] = {}
    controllers: Annotated[dict[str, str], about("Each controller's version before the first turn.")] = {}
    down: Annotated[tuple[str, ...], about("The components that work less well than before.")] = ()
    inherited: Annotated[
        bool, about("Whether components that the last run left failing are still failing.")
    ] = False
    mark: Annotated[str, about("A hash that changes with a controller's restart or a pod template.")] = ""
    reached: Annotated[int, about("The highest number of pods that the rollout has reached.")] = 0
    progressed: Annotated[datetime | None, about("When the rollout last made progress.")] = None
    steady: Annotated[datetime | None, about("Since when all components have worked.")] = None
    proven: Annotated[
        dict[str, str],
        about("For each component, a hash of the new images that have worked in its first pods."),
    ] = {}
    unproven: UnprovenRollout | None = None
    trials: Annotated[
        dict[str, TemplateTrial],
        about("For each DaemonSet that may roll faster, how its new pods have worked."),
    ] = {}
    not_widened: Annotated[
        dict[str, str], about("For each DaemonSet, why the API server refused to let it roll faster.")
    ] = {}
    earlier_images: Annotated[
        dict[str, tuple[str, ...]], about("By version, the system images that earlier runs listed.")
    ] = {}


class Trigger(StrEnum):
    """What started a run. It is stored as plain text, so that a later release can add to this list."""

    EDIT = "Edit"
    RETRY = "Retry"
    FOLLOW = "Follow"
    TIME = "Time"
    CERTIFICATES = "Certificates"
    REBOOT_SIGNAL = "RebootSignal"
    CONVERGE = "Converge"
    SYSTEM_PODS = "SystemPods"
    ROLLBACK = "Rollback"
    LATE_CRASH = "LateCrash"
    # The run rolls back an earlier run whose system pods or worker profile failed.
    UNDO = "Undo"


class Work(Data):
    """The parts of the Upgrade's spec that a run carries out."""

    release: Annotated[bool, about("Download binaries, import bundles and take backups.")] = False
    config: Annotated[bool, about("Apply spec.config to the controllers and the cluster.")] = False
    profiles: Annotated[bool, about("Restart kubelets that lack the worker profiles of spec.config.")] = False
    upkeep: Annotated[bool, about("Restart or reboot the hosts that are due for it.")] = False


ALL_WORK = Work(release=True, config=True, profiles=True, upkeep=True)


class ConfigSeries(Data):
    """The runs that one rollback undoes together: a change of spec.config, its retries, and unfinished runs
    before it.

    The old values are saved under the series' id, on each controller and in an annotation of the
    ClusterConfig.
    """

    id: str
    completed: Annotated[bool, about("Whether an earlier run of the series was Complete.")] = False
    old_profiles: Annotated[Json, about("What the cluster served for the changed worker profiles.")] = {}


class ConfigUndo(Data):
    """The fields that a rollback restores. Only their names are listed here, and not the saved values."""

    files: Annotated[dict[str, tuple[str, ...]], about("By controller, the fields of its k0s.yaml.")] = {}
    cluster_config: Annotated[tuple[str, ...], about("The fields of the ClusterConfig.")] = ()


ConfigPlace = Literal["k0s.yaml", "ClusterConfig"]


class ConfigEdit(Data):
    """A field of k0s's config that differed from spec.config, so that the run set out to change it."""

    field: Annotated[str, about("The path under the config's spec.")]
    place: ConfigPlace
    value: Annotated[
        str | None, about("The new value as JSON, shortened and with secrets masked. Absent for a removal.")
    ] = None


class Rules(Data):
    """What a run waits for, and what it may do."""

    scheduled: Annotated[
        bool, about("Whether windows, gates, Freezes, spec.paused and spec.restartOnly apply to the run.")
    ] = True
    repair: Annotated[
        bool, about("Hosts return to binaries that they have kept, and need not be healthy first.")
    ] = False
    may_lower: Annotated[bool, about("If false, a host that is ahead keeps its version.")] = True
    drain: Annotated[bool, about("If false, no pod is evicted, whatever spec.drain says.")] = True
    probation: Annotated[bool, about("If false, a turn ends as soon as its host is healthy.")] = True
    await_system: Annotated[bool, about("The run ends only when k0s's system pods work.")] = True


AUTOMATIC_RULES = Rules(may_lower=False)
ROLLBACK_RULES = Rules(scheduled=False, repair=True)


class Plan(Data, kw_only=True):
    """What a run is to do. The trigger that starts the run makes the plan, and the coordinator carries it out."""

    trigger: Annotated[
        str,
        about(
            "What started the run: Edit, Retry, Follow, Time, Certificates, RebootSignal, Converge, "
            "SystemPods, Rollback, LateCrash, or Undo after failed system pods or a config change that broke "
            "a worker."
        ),
    ] = ""
    due: Annotated[str, about("Why the run started, if it did so by itself.")] = ""
    cause: Annotated[str, about("The failure that the run undoes, if it is an automatic rollback.")] = ""
    asked_by: Annotated[str, about("Who or what asked for the run.")] = ""
    rollback: Annotated[bool, about("Whether the run is a rollback. A rollback goes before other runs.")] = (
        False
    )

    hosts: Annotated[tuple[str, ...], about("The hosts that take part.")] = ()
    version: Annotated[str, about("The version that the run installs. Empty if each host keeps its own.")] = (
        ""
    )
    back_to: Annotated[
        dict[str, str], about("In a rollback of all hosts, the version that each host goes back to.")
    ] = {}
    path: Annotated[
        tuple[str, ...], about("The intermediate versions that the controllers install on the way.")
    ] = ()
    restart_after: Annotated[str, about("restart.after, if that time had come when the run started.")] = ""
    reboot_after: Annotated[str, about("reboot.after, if that time had come when the run started.")] = ""
    work: Annotated[Work, about("The parts of the Upgrade's spec that the run carries out.")] = ALL_WORK
    rules: Rules = Rules()

    old_profiles: Annotated[
        Json, about("For each worker profile that the run changes, the values to go back to.")
    ] = {}
    config_undo: ConfigUndo | None = None
    retries: Annotated[
        tuple[str, ...],
        about("In a retry, the keys of the earlier runs whose failed releases may be tried again."),
    ] = ()
    settled: Annotated[
        tuple[str, ...],
        about("In a run for only some hosts, the other hosts, which earlier runs brought up to date."),
    ] = ()
    absent: Annotated[
        tuple[str, ...], about("The workers that were down, and that the run went on without.")
    ] = ()

    @property
    def covered(self) -> tuple[str, ...]:
        """The hosts that match the spec once the run is Complete."""
        return self.hosts + self.settled if self.work.release or self.rollback else self.settled


class RunPhase(StrEnum):
    # Only one run at a time may change hosts, and another run is doing so.
    QUEUED = "Queued"
    # The hosts download their files and run preflight checks. No host has been allowed to restart yet.
    PREPARING = "Preparing"
    ROLLING = "Rolling"
    # A failure has been found, and the hosts that are in their turn are finishing it.
    HALTING = "Halting"
    COMPLETE = "Complete"
    HALTED = "Halted"
    # A later run of the same Upgrade began before this one had ended.
    SUPERSEDED = "Superseded"


_ANY_END = (RunPhase.HALTING, RunPhase.HALTED, RunPhase.SUPERSEDED, RunPhase.COMPLETE)
TRANSITIONS: dict[RunPhase, tuple[RunPhase, ...]] = {
    RunPhase.QUEUED: (RunPhase.PREPARING, RunPhase.ROLLING, *_ANY_END),
    RunPhase.PREPARING: (RunPhase.QUEUED, RunPhase.ROLLING, *_ANY_END),
    RunPhase.ROLLING: (RunPhase.QUEUED, *_ANY_END),
    RunPhase.HALTING: (RunPhase.HALTED, RunPhase.SUPERSEDED),
    # A release can still fail after the last turn.
    RunPhase.COMPLETE: (RunPhase.HALTED,),
    RunPhase.HALTED: (),
    RunPhase.SUPERSEDED: (),
}


class Halt(Data):
    """Why a run halts. Once it is stored, the run stays halted even if the cause goes away."""

    code: Annotated[str, about("A short fixed name, such as ReleaseFailed.")]
    message: str


class Run(Plan):
    """One attempt to bring the hosts to the spec: its plan and its progress."""

    id: Annotated[int, about("The run's number.")]
    inputs: Annotated[str, about("A hash of the fields whose change starts a run.")]
    started: Annotated[datetime, about("When the run started.")]
    phase: Annotated[
        RunPhase, about("Queued, Preparing, Rolling, Halting, Complete, Halted or Superseded.")
    ] = RunPhase.PREPARING
    halt: Halt | None = None
    not_before: Annotated[
        datetime | None,
        about("Until this time the run lets other runs go first, because it could not go on itself."),
    ] = None
    digests: Annotated[dict[str, str], about("The SHA-256 of the binary for each architecture.")] = {}
    ready: Annotated[
        datetime | None, about("When all hosts were first ready, so that restarts could begin.")
    ] = None
    begun: Annotated[bool, about("Whether a host has restarted in this run.")] = False
    configured: Annotated[bool, about("Whether the controllers are done, so that kubelets may follow.")] = (
        False
    )
    config_written: Annotated[
        datetime | None, about("When the controllers first had the changed config fields that workers read.")
    ] = None
    served: Annotated[
        Json | None, about("For each worker profile, what k0s serves to workers for those fields.")
    ] = None
    system: SystemRecord | None = None
    images: SystemImages | None = None
    config_series: ConfigSeries | None = None
    config_edits: Annotated[tuple[ConfigEdit, ...], about("The config fields that the run changes.")] = ()
    more_config_edits: Annotated[bool, about("Whether the run changes more fields than are listed.")] = False

    restarts: Annotated[int, about("How many restarts of k0s the run needed when it started.")] = 0
    previous: Annotated[tuple[str, ...], about("The versions that the hosts ran when the run started.")] = ()
    ended: Annotated[datetime | None, about("When the run ended.")] = None
    result: Annotated[
        Literal["", "Complete", "Halted", "Superseded"],
        about("How the run ended. Empty while it is under way."),
    ] = ""
    reason: Annotated[str, about("The code of the run's halt, or of the failure that the run undoes.")] = ""
    message: Annotated[str, about("Why the run halted, if it did.")] = ""

    asked: Annotated[
        str, about("The value of spec.version when the run started, if the run goes to another version.")
    ] = ""
    retry: Annotated[str, about("The last value of spec.retry that was acted on.")] = ""
    retried: Annotated[bool, about("Whether a retry started the run.")] = False
    paused: Annotated[
        bool, about("Whether the run inherited a pause that is not yet stored as a Freeze.")
    ] = False
    skip: Annotated[tuple[str, ...], about("The hosts that stay skipped from the run before.")] = ()

    def __post_init__(self) -> None:
        """Fill in the fields that a run lacks if k0s-agent 0.1.0 or 0.2.0 stored it. Such a run has no trigger."""
        if not self.trigger:
            for name, value in _implied_by_flags(self).items():
                force_setattr(self, name, value)

    @property
    def rolled_back_on_request(self) -> bool:
        """Whether this is a rollback that a person asked for, and that has succeeded."""
        return self.rollback and not self.cause and self.phase is RunPhase.COMPLETE

    def moved_to(self, phase: RunPhase) -> "Run":
        """Return the run in another phase. Raise an error if `TRANSITIONS` does not allow that change."""
        if phase is not self.phase and phase not in TRANSITIONS[self.phase]:
            raise AgentError(
                f"a run cannot go from {self.phase} to {phase}", "This is a bug. Please report it."
            )
        return replace(self, phase=phase)

    def halting(self, halt: Halt) -> "Run":
        """Return the run as Halting: no more hosts may go down, and those that are down finish their restart."""
        return replace(self.moved_to(RunPhase.HALTING), halt=halt, reason=halt.code, message=halt.message)

    def ended_as(self, phase: RunPhase, now: datetime) -> "Run":
        return replace(self.moved_to(phase), ended=now, result=phase.value)

    def halted(self, halt: Halt, now: datetime) -> "Run":
        return replace(self.ended_as(RunPhase.HALTED, now), halt=halt, reason=halt.code, message=halt.message)


def _implied_trigger(run: Run) -> tuple[Trigger, Rules]:
    """Infer what started a run that 0.1.0 or 0.2.0 stored, and the rules by which that release ran it."""
    if run.rollback:
        urgent = bool(run.cause and run.system and run.system.inherited)
        rules = replace(ROLLBACK_RULES, drain=not urgent, probation=not urgent, await_system=bool(run.cause))
        return Trigger.UNDO if run.cause else Trigger.ROLLBACK, rules
    if run.retried:
        return Trigger.RETRY, Rules()
    if run.due:
        return Trigger.CONVERGE if run.settled else Trigger.TIME, AUTOMATIC_RULES
    return Trigger.EDIT, Rules()


def _implied_by_flags(run: Run) -> Json:
    """Derive the plan, phase and halt of a run stored by k0s-agent 0.1.0 or 0.2.0, which recorded only flags."""
    trigger, rules = _implied_trigger(run)
    going = RunPhase.HALTING if run.message else RunPhase.ROLLING if run.ready else RunPhase.PREPARING
    phase = RunPhase(run.result) if run.result else going
    return {
        "trigger": trigger,
        "rules": rules,
        "work": Work() if run.rollback else ALL_WORK,
        "phase": phase,
        "halt": Halt(run.reason, run.message) if phase in (RunPhase.HALTING, RunPhase.HALTED) else None,
    }
