"""Builds the Host's status, including its phase and what the host is waiting for."""

from datetime import timedelta
from typing import NamedTuple

from msgspec.structs import replace

from agent import __version__
from agent.api.host import TURNS_TOLD, AgentInfo, HostStatus, Outcome, State, StepStatus
from agent.api.units import some
from agent.api.waits import Code, Wait
from agent.host.decide import directories, orders, preparation, staging
from agent.host.decide.draft import Draft
from agent.host.state.decision import TimedWait
from agent.host.state.journal import run_of
from agent.host.state.observation import ProgramDown

# How long a wait with no deadline of its own may last before it is overdue.
PATIENCE = 600
PATIENCE_FOR_A_TURN = 24 * 3600
# The most seconds that a deadline may lie ahead, so that it fits in a datetime whatever the order asks for.
_LONGEST_DEADLINE = 1e9


class Preparing(NamedTuple):
    """How far the host has prepared the step in the Host's spec."""

    state: State
    wait: Wait | None
    report: StepStatus
    # False while too little is known of k0s to compare the step with it.
    judged: bool = True
    # The wait for a missing directory of the step's own Upgrade.
    missing: Wait | None = None


def progress(draft: Draft) -> Preparing | None:
    if (now := draft.memory.preparation) is None:
        return None
    phase, wait = preparation.state(now, draft.seen.children.get(staging.CHILD))
    missing = directories.missing(draft.memory, now.step.upgrade)
    return Preparing(phase, wait, preparation.report(now), now.satisfied is not None, missing)


def phase_of(draft: Draft, preparing: Preparing | None) -> tuple[State, Wait | None]:
    seen, memory, journal, host = draft.seen, draft.memory, draft.recorded, draft.seen.cluster.host
    if fault := seen.unreadable or seen.unwritable:
        wait = Wait(Code.JOURNAL_FAULT, fault.cause, fault.remedy)
        return journal.phase if journal.attempt else State.BLOCKED, wait
    if journal.attempt:
        if memory.attempt.wait:
            return journal.phase, _as_wait(memory.attempt.wait, draft)
        return journal.phase, memory.wait if memory.wait and memory.wait.code != Code.TURN else None
    if fault := seen.config_fault:
        remedy = f"{fault.remedy} Then restart k0s-agent.".lstrip()
        return State.ROLLED_BACK if journal.rolled_back else State.BLOCKED, Wait(
            Code.CHECK_FAILED, fault.cause, remedy
        )
    ill, images = None, memory.images.status
    if problem := draft.k0s.problem:
        code = Code.VERIFYING if draft.k0s.starting else Code.K0S_DOWN if draft.k0s.machine else Code.NO_K0S
        ill = Wait(code, problem.cause, problem.remedy)
    if host and not journal.undone and orders.outcome_of_step(host, journal) is Outcome.FAILED:
        remedy = "Fix that, then run `agentctl retry`."
        return State.BLOCKED, Wait(Code.CHECK_FAILED, journal.message, remedy)
    if preparing is None or journal.rolled_back or journal.undone:
        return journal.phase, ill or seen.cluster.wait or directories.missing(memory)
    if not preparing.judged:
        reading = Wait(
            Code.CHECKING, "reading its certificates, and its signals for a reboot", "See the agent's log."
        )
        return (State.STAGING, reading) if draft.k0s.running and not ill else (State.BLOCKED, ill)
    if preparing.missing and preparing.state in (State.IDLE, State.PREPARED):
        return State.BLOCKED, preparing.missing
    if memory.drain_wait and preparing.state is State.PREPARED:
        return State.PREPARED, _as_wait(memory.drain_wait, draft)
    halted = host is not None and host.spec.halted == preparing.report.hash
    if halted and memory.preparation and preparing.state is State.PREPARED:
        reason = f"ready for {memory.preparation.step.purpose}, but its run has halted"
        return State.PREPARED, Wait(Code.TURN, reason, "`agentctl why` says why, and how to go on.")
    if preparing.wait and preparing.state is State.PREPARED and images and images.missing:
        # The phase stays Prepared, since the coordinator decides whether a missing image holds up the run.
        reason = f"its preflight has passed, but it lacks the image {some(images.missing)}"
        return State.PREPARED, replace(preparing.wait, reason=reason)
    return preparing.state, preparing.wait or ill or directories.missing(memory)


def status_of(draft: Draft, preparing: Preparing | None, accepting: bool) -> HostStatus:
    memory, journal, host, k0s = draft.memory, draft.recorded, draft.seen.cluster.host, draft.k0s
    phase, wait = phase_of(draft, preparing)
    patience = PATIENCE_FOR_A_TURN if wait and wait.code == Code.TURN else PATIENCE
    earlier = memory.wait or (host.status.wait if host else None)
    running = f"k0s {k0s.version} is running" if k0s.version else "k0s is not running"
    return HostStatus(
        phase=phase,
        message=journal.message if phase is State.ROLLED_BACK else wait.reason if wait else running,
        wait=wait and wait.dated(earlier, draft.seen.now, patience),
        agent=AgentInfo(__version__, preparation.CAPABILITIES),
        machine=k0s.machine,
        version=k0s.version,
        healthy=bool(k0s.version) and k0s.problem is None,
        problem=k0s.problem.cause if k0s.problem else "",
        etcd=k0s.etcd,
        step=_step_status(draft, preparing),
        order=orders.order_status(host, journal, accepting),
        journal=journal.order_id,
        directories=tuple(sorted(directories.statuses(memory), key=lambda each: each.upgrade)),
        kept=k0s.kept,
        drain_hooks=memory.drain_hooks,
        etcd_version=k0s.etcd_version,
        programs=k0s.programs,
        pins=k0s.pins,
        image_list=memory.images.listed,
        images=memory.images.status,
        upkeep=k0s.upkeep,
        also_kept=k0s.also_kept,
        turns=journal.turns[-TURNS_TOLD:],
        starting=k0s.starting,
        only_program_down=isinstance(k0s.problem, ProgramDown),
        configs=draft.seen.configs,
        late_crash=None if journal.attempt else journal.late_crash,
    )


def _step_status(draft: Draft, preparing: Preparing | None) -> StepStatus | None:
    attempt, undone, host = draft.recorded.attempt, draft.recorded.undone, draft.seen.cluster.host
    step = attempt.step if attempt and not attempt.local else host.spec.step if host else None
    if step and undone and undone.run in (None, run_of(step)):
        # Reporting a fault halts an unfinished run, which would otherwise upgrade this host again at once.
        fault = "it was rolled back with `agentctl rollback --local`. `agentctl retry` upgrades it again."
        return StepStatus(step.hash, step.version, fault=fault)
    if preparing:
        return preparing.report
    return StepStatus(step.hash, step.version) if step else None


def _as_wait(hold: TimedWait, draft: Draft) -> Wait:
    """The Wait for a Hold, with its deadline converted from uptime to wall-clock time."""
    left = timedelta(seconds=min(hold.deadline - draft.now, _LONGEST_DEADLINE))
    deadline, last = (draft.seen.now + left).replace(microsecond=0), draft.memory.wait
    # The two clocks drift apart slightly, which is not worth a write to the API.
    if last and last.deadline and abs((deadline - last.deadline).total_seconds()) < 2:
        deadline = last.deadline
    return Wait(hold.code, hold.reason, hold.remedy, deadline=deadline)
