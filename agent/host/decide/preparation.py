"""Prepares the host for a step: stages its files, then runs the preflight repeatedly.

Nothing here is journalled. Preparation changes nothing that k0s sees, except for adding complete image
bundles, so after a crash it simply starts again.
"""

from msgspec.structs import replace

from agent.api.errors import AgentError
from agent.api.host import REBOOT_BLOCKERS, Finding, HostSpec, Result, State, Step, StepStatus
from agent.api.units import some
from agent.api.waits import Code, Wait
from agent.host.decide import staging
from agent.host.decide.draft import Draft
from agent.host.state import tasks
from agent.host.state.decision import AFTER_THE_BLOCKERS, Preparation
from agent.host.state.observation import Child, Running
from agent.host.state.tasks import Preflight, Subject
from agent.k0s.version import Minor

CAPABILITIES = (
    "backup",
    "binary",
    "bundles",
    "config",
    "config-remove",
    "config-undo",
    "directories",
    "images",
    "kept",
    "profiles",
    "reboot",
    "release-list",
    "repair",
    "restart",
    "spares",
)

CHILD = "preflight"
# Seconds between preflights while no check fails.
RECHECK = 60
CHECK_TIMEOUT = 120
# Seconds between checks for package managers and shutdown inhibitors, while a reboot is due.
BLOCKERS_EVERY = 2


def advance(
    draft: Draft, was: Preparation, running: Running | None, spec: HostSpec, switched: bool
) -> Preparation:
    """Advance staging and the preflight by one pass. `switched` is true if the journal has this step as done."""
    # The step's hash does not cover its spares (binaries for later versions), so take the latest copy.
    step = spec.step if spec.step and spec.step.hash == was.step.hash else was.step
    satisfied = draft.seen.files.in_effect if running else None
    unchecked = Preparation(step, was.staging, satisfied, hook_failure=was.hook_failure)
    if running is None or satisfied is None or _unsupported(unchecked):
        draft.leave_running(staging.CHILD)
        return unchecked
    # Everything was staged before the restart, and nothing may be downloaded while the host holds its slot.
    needs = [] if satisfied and switched else staging.needs_of(_to_stage(step, running), running.version)
    files = staging.advance(draft, was.staging, step, running, needs)
    if files.missing:
        return replace(unchecked, staging=files)
    now = replace(was, step=step, staging=files, satisfied=satisfied)
    now = replace(now, reboot_blockers=draft.seen.files.reboot_blockers)
    if satisfied and (switched or not step.config):
        return replace(now, findings=was.findings if switched and was.findings else ())
    staged = files.staged(step.version) if step.version != running.version else None
    version, later = step.version if staged else "", tuple(each.version for each in step.spares)
    spares = ((files.staged(each.version), each.config) for each in step.spares)
    ahead = tuple((spare, config) for spare, config in spares if spare)
    reboot = draft.seen.config.reboot if draft.seen.files.reboot else None
    subject = Subject(running.install, version, staged, step.config, spec.endpoints, later, ahead, reboot)
    subject = replace(subject, backup=step.backs_up(running.version), repair=running.process is None)
    now = _check(draft, now, subject, (subject, running.process, spec.control_plane), spec)
    draft.within(min(now.due - draft.now, BLOCKERS_EVERY if reboot else RECHECK))
    return now


def _to_stage(step: Step, running: Running) -> Step:
    """The step, without its bundles if it is a repair.

    A repair needs only the old binary, and importing a bundle would need a working containerd.
    """
    return step if running.process else replace(step, bundles=())


def _check(draft: Draft, was: Preparation, subject: Subject, basis: object, spec: HostSpec) -> Preparation:
    """Start a preflight when one is due or its inputs (`basis`) have changed, and collect its result."""
    child = draft.seen.children.get(CHILD) if was.basis else None
    if child is None:
        if basis == was.basis and draft.now < was.due:
            return was
        draft.children[CHILD] = tasks.Check(subject, reserve=not was.satisfied)
        failures = was.failures if basis == was.basis else 0
        return replace(was, basis=basis, failures=failures, due=draft.now + CHECK_TIMEOUT)
    result = child.result
    if result is None and draft.now < was.due:
        draft.leave_running(CHILD)
        return was
    if not isinstance(result, Preflight):
        late = AgentError("the checks did not finish in time", "Run `agentctl check` here.")
        error = result if isinstance(result, AgentError) else late
        result = Preflight((Finding("service", Result.FAIL, error.cause, error.remedy),))
    # If no restart is needed, only the checks of the config matter.
    matters = (each for each in result.findings if each.name in ("config", "arguments"))
    findings = tuple(matters) if was.satisfied else result.findings
    results = {finding.result for finding in findings}
    # A deferred check cannot pass until the controllers are upgraded. Their upgrade changes `basis`, which
    # starts a new preflight, so there is no need to retry sooner.
    target, oldest = Minor.of(was.step.version), Minor.of(spec.control_plane)
    controllers_lag = target and oldest and oldest < target
    soon = Result.FAIL in results or (Result.DEFERRED in results and not controllers_lag)
    pause = 0 if basis != was.basis else staging.retry_after(was.failures) if soon else RECHECK
    return replace(was, findings=findings, failures=was.failures + 1 if soon else 0, due=draft.now + pause)


def _unsupported(preparation: Preparation) -> list[str]:
    return [need for need in preparation.step.needs if need not in CAPABILITIES]


def _failed(preparation: Preparation) -> list[Finding]:
    return [finding for finding in preparation.findings or () if finding.result is Result.FAIL]


def done(preparation: Preparation) -> bool:
    checked = preparation.findings is not None and not _failed(preparation)
    return bool(preparation.satisfied) and checked and not preparation.owes_hooks


def checks_to_come(preparation: Preparation) -> bool:
    return not (preparation.satisfied or preparation.staging.fault)


def report(preparation: Preparation) -> StepStatus:
    step = preparation.step
    staged = preparation.staging.staged(step.version)
    return StepStatus(
        hash=step.hash,
        version=step.version,
        done=done(preparation),
        sha256=staged.sha256 if staged else "",
        kubernetes=staged.components.kubernetes if staged else "",
        fault=preparation.staging.fault or preparation.hook_failure or "",
        checks=(*_blocked_reboot(preparation), *(preparation.findings or ())),
    )


def _blocked_reboot(preparation: Preparation) -> tuple[Finding, ...]:
    """A deferred finding if the reboot is blocked.

    It keeps this host from getting a slot and being drained, while other hosts go ahead.
    """
    if not preparation.reboot_blockers:
        return ()
    reason = f"the reboot waits, because {some(preparation.reboot_blockers)}"
    return (Finding(REBOOT_BLOCKERS, Result.DEFERRED, reason, AFTER_THE_BLOCKERS),)


def state(preparation: Preparation, download: Child | None) -> tuple[State, Wait | None]:
    """The phase and the wait to report for a preparation, on a host whose k0s is running."""
    if unsupported := _unsupported(preparation):
        reason = f"this agent cannot do {', '.join(unsupported)}"
        return State.BLOCKED, Wait(Code.UNSUPPORTED, reason, "Upgrade k0s-agent on this host.")
    if done(preparation):
        return State.IDLE, None
    if preparation.staging.missing:
        return staging.state(preparation.staging, download)
    if preparation.findings is None:
        return State.STAGING, Wait(Code.CHECKING, "running the preflight", "Run `agentctl check` here.")
    if failed := _failed(preparation):
        more = f" (and {', '.join(each.name for each in failed[1:])})" if failed[1:] else ""
        reason = f"{failed[0].name}: {failed[0].finding}{more}"
        return State.BLOCKED, Wait(Code.CHECK_FAILED, reason, failed[0].remedy)
    return _once_checked(preparation)


def _once_checked(preparation: Preparation) -> tuple[State, Wait]:
    if preparation.hook_failure:
        return State.BLOCKED, Wait(Code.CHECK_FAILED, preparation.hook_failure, "Fix the hook.")
    if preparation.satisfied and preparation.owes_hooks:
        return State.STAGING, Wait(Code.HOOK, "running the after-switch hooks again", "None needed.")
    for blocked in _blocked_reboot(preparation):
        return State.PREPARED, Wait(Code.REBOOT_BLOCKED, blocked.finding, blocked.remedy)
    reason = f"ready for {preparation.step.purpose}, and waiting for its turn"
    remedy = "None needed. `agentctl why` shows what the run waits for."
    return State.PREPARED, Wait(Code.TURN, reason, remedy)
