"""The host's phase, what it waits for, and the status that says so."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta

from msgspec.structs import replace

from agent.api.errors import AgentError
from agent.api.host import (
    AgentInfo,
    DirectoryStatus,
    DrainHooks,
    EtcdStatus,
    Host,
    HostStatus,
    ImageList,
    ImageStatus,
    KeptStatus,
    Machine,
    Outcome,
    Program,
    State,
    StepStatus,
)
from agent.api.units import some
from agent.api.waits import Code, Wait
from agent.host.decide import orders
from agent.host.state.journal import Journal, run_of
from agent.host.state.switch import Hold

# How long a wait with no deadline of its own may last before it is overdue.
PATIENCE = 600
PATIENCE_FOR_A_TURN = 24 * 3600
# A deadline must fit in a date, whatever the order asks for.
_AGES = 1e9


@dataclass(frozen=True)
class Preparing:
    """How far the step in the Host's spec has come."""

    state: State
    wait: Wait | None
    report: StepStatus
    # False while no k0s runs to compare the step with.
    judged: bool = True
    # What the step's own Upgrade still lacks of its directories.
    missing: Wait | None = None


@dataclass(frozen=True)
class StatusInputs:
    now: datetime
    # Seconds since boot, which holds count in.
    uptime: float
    agent: AgentInfo
    # As it is on disk.
    journal: Journal
    # Why it cannot be read or written.
    journal_fault: AgentError | None = None
    hold: Hold | None = None
    # The wait that was last reported.
    last_wait: Wait | None = None
    machine: Machine | None = None
    version: str = ""
    # Why there is no k0s, or why it is not healthy.
    problem: AgentError | None = None
    etcd: EtcdStatus | None = None
    etcd_version: str = ""
    kept: KeptStatus | None = None
    # Why the cluster cannot be reached.
    link_wait: Wait | None = None
    preparing: Preparing | None = None
    directories: tuple[DirectoryStatus, ...] = ()
    # What any Upgrade lacks of its directories.
    missing: Wait | None = None
    drain_hooks: DrainHooks | None = None
    # Set while they run.
    drain_hold: Hold | None = None
    pins: dict[str, str] = field(default_factory=dict)
    image_list: ImageList | None = None
    images: ImageStatus | None = None
    programs: tuple[Program, ...] = ()


def may_prepare(host: Host, journal: Journal) -> bool:
    """A step that has failed here, or that a person has undone, is not got ready for again."""
    failed = orders.outcome_of_step(host, journal) in (Outcome.ROLLED_BACK, Outcome.FAILED)
    return not failed and journal.undone is None


def state(host: Host | None, seen: StatusInputs) -> tuple[State, Wait | None]:
    journal, preparing, last = seen.journal, seen.preparing, seen.last_wait
    if fault := seen.journal_fault:
        wait = Wait(Code.JOURNAL_FAULT, fault.cause, fault.remedy)
        return journal.state if journal.attempt else State.BLOCKED, wait
    if journal.attempt:
        if seen.hold:
            return journal.state, _as_wait(seen.hold, seen)
        return journal.state, last if last and last.code != Code.TURN else None
    ill = None
    if problem := seen.problem:
        ill = Wait(Code.K0S_DOWN if seen.machine else Code.NO_K0S, problem.cause, problem.remedy)
    if host and not journal.undone and orders.outcome_of_step(host, journal) is Outcome.FAILED:
        remedy = "Mend that, then run `agentctl retry`."
        return State.BLOCKED, Wait(Code.CHECK_FAILED, journal.message, remedy)
    if preparing is None or journal.rolled_back or journal.undone:
        return journal.state, ill or seen.link_wait or seen.missing
    if not preparing.judged:
        return State.BLOCKED, ill
    if preparing.missing and preparing.state in (State.IDLE, State.PREPARED):
        return State.BLOCKED, preparing.missing
    if seen.drain_hold and preparing.state is State.PREPARED:
        return State.PREPARED, _as_wait(seen.drain_hold, seen)
    if preparing.wait and preparing.state is State.PREPARED and seen.images and seen.images.missing:
        # Still Prepared, since the coordinator decides whether that holds the run.
        reason = f"its preflight has passed, but it lacks the image {some(seen.images.missing)}"
        return State.PREPARED, replace(preparing.wait, reason=reason)
    return preparing.state, preparing.wait or ill or seen.missing


def status(host: Host | None, seen: StatusInputs, accepting: bool) -> HostStatus:
    journal = seen.journal
    phase, wait = state(host, seen)
    patience = PATIENCE_FOR_A_TURN if wait and wait.code == Code.TURN else PATIENCE
    earlier = seen.last_wait or (host.status.wait if host else None)
    running = f"k0s {seen.version} is running" if seen.version else "k0s is not running"
    return HostStatus(
        phase=phase,
        message=journal.message if phase is State.ROLLED_BACK else wait.reason if wait else running,
        wait=wait and wait.dated(earlier, seen.now, patience),
        agent=seen.agent,
        machine=seen.machine,
        version=seen.version,
        healthy=bool(seen.version) and seen.problem is None,
        problem=seen.problem.cause if seen.problem else "",
        etcd=seen.etcd,
        step=_step_status(host, seen),
        order=orders.order_status(host, journal, accepting),
        journal=journal.order_id,
        directories=tuple(sorted(seen.directories, key=lambda each: each.upgrade)),
        kept=seen.kept,
        drain_hooks=seen.drain_hooks,
        etcd_version=seen.etcd_version,
        programs=seen.programs,
        pins=seen.pins,
        image_list=seen.image_list,
        images=seen.images,
    )


def _step_status(host: Host | None, seen: StatusInputs) -> StepStatus | None:
    attempt, undone = seen.journal.attempt, seen.journal.undone
    step = attempt.step if attempt and not attempt.local else host.spec.step if host else None
    if step and undone and undone.run in (None, run_of(step)):
        # It halts a run that has not ended, which would otherwise upgrade this host again at once.
        fault = "it was rolled back with `agentctl rollback --local`. `agentctl retry` upgrades it again."
        return StepStatus(step.hash, step.version, fault=fault)
    if seen.preparing:
        return seen.preparing.report
    return StepStatus(step.hash, step.version) if step else None


def _as_wait(hold: Hold, seen: StatusInputs) -> Wait:
    deadline = (seen.now + timedelta(seconds=min(hold.deadline - seen.uptime, _AGES))).replace(microsecond=0)
    last = seen.last_wait.deadline if seen.last_wait else None
    # The two clocks drift apart by a little, which is not worth a write.
    if last and abs((deadline - last).total_seconds()) < 2:
        deadline = last
    return Wait(hold.code, hold.reason, hold.remedy, deadline=deadline)
