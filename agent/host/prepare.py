"""Getting ready for a step: get its supplies, then run the preflight, and keep running it.

Nothing here is journalled. k0s sees nothing of it but whole image bundles, so after a crash it starts again.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from agent.api.errors import AgentError
from agent.api.host import Finding, HostSpec, Result, State, Step, StepStatus
from agent.api.waits import Code, Wait
from agent.config import Config
from agent.host.act.configfile import file_change, patched_text
from agent.host.act.jobs import Job
from agent.host.act.stage import Staged
from agent.host.k0s.process import Process
from agent.host.observe.clock import uptime
from agent.host.state import tasks
from agent.host.state.preflight import Preflight, Subject
from agent.host.supplies import FIRST_RETRY, LONGEST_RETRY, Running, Supplies, needs_of
from agent.releases.version import Minor

__all__ = ["CAPABILITIES", "Preparation", "Running"]

CAPABILITIES = ("binary", "bundles", "config", "directories", "images", "kept", "spares")

# Seconds between preflights while all is well.
RECHECK = 60
CHECK_TIMEOUT = 120


@dataclass
class Preparation:
    """For one step."""

    step: Step
    config: Config
    wake: Callable[[], None]
    staged: Staged | None = None
    findings: tuple[Finding, ...] | None = None
    # Whether the running k0s is what the step asks for. None while none runs.
    satisfied: bool | None = None
    _supplies: Supplies = field(init=False)
    _checking: Job[Preflight] | None = None
    _due: float = 0.0
    _retry: float = FIRST_RETRY
    # What the findings were made on. When it changes, they are made again at once.
    _basis: object = field(default=None)

    def __post_init__(self) -> None:
        self._supplies = Supplies(self.config, self.wake)

    def advance(self, running: Running | None, spec: HostSpec, switched: bool) -> float:
        """`switched`: the journal has this step as carried out. Gives the time until the next look."""
        if spec.step and spec.step.hash == self.step.hash:
            # The hash does not cover the spares.
            self.step = spec.step
        self.satisfied = _satisfied(self.step, running, switched) if running else None
        if running is None or self._lacking:
            self.recheck()
            return RECHECK
        new_binary = self.step.version not in ("", running.version)
        # All was at hand before the switch, and nothing is downloaded inside its slot.
        needs = [] if self.satisfied and switched else needs_of(self.step, running.version)
        delay = self._supplies.advance(self.step, running, needs)
        if new_binary:
            self.staged = self._supplies.staged(self.step.version)
        if not self._supplies.complete:
            self.recheck()
            return RECHECK if delay is None else delay
        if self.satisfied and (switched or not self.step.config):
            self.close()
            self.findings = self.findings if switched and self.findings else ()
            return RECHECK
        staged = self.staged if new_binary else None
        version, later = self.step.version if staged else "", tuple(each.version for each in self.step.spares)
        spares = ((self._supplies.staged(each.version), each.config) for each in self.step.spares)
        ahead = tuple((spare, config) for spare, config in spares if spare)
        subject = Subject(running.install, version, staged, self.step.config, spec.endpoints, later, ahead)
        self._check(subject, running.process, spec)
        return max(self._due - uptime(), 0)

    def recheck(self) -> None:
        """Forget the findings: the host is not Prepared until there are new ones."""
        if self._checking:
            self._checking.kill()
        self.findings = self._checking = self._basis = None

    def close(self) -> None:
        self._supplies.close()
        if self._checking:
            self._checking.kill()
        self._checking = None

    @property
    def _lacking(self) -> list[str]:
        return [need for need in self.step.needs if need not in CAPABILITIES]

    def _check(self, subject: Subject, process: Process, spec: HostSpec) -> None:
        if self._checking is None:
            basis = (subject, process, spec.control_plane)
            if basis != self._basis or uptime() >= self._due:
                self._retry = self._retry if basis == self._basis else FIRST_RETRY
                self._basis, self._due = basis, uptime() + CHECK_TIMEOUT
                self._checking = Job(tasks.Check(subject, reserve=not self.satisfied), Preflight, self.wake)
            return
        result = self._checking.result()
        if result is None and uptime() >= self._due:
            self._checking.kill()
            result = AgentError("the checks did not finish in time", "Run `agentctl check` here.")
        if result is None:
            return
        if isinstance(result, AgentError):
            result = Preflight((Finding("service", Result.FAIL, result.cause, result.remedy),))
        # With no restart to come, only the config itself is in question.
        in_question = (each for each in result.findings if each.name in ("config", "arguments"))
        self.findings = tuple(in_question) if self.satisfied else result.findings
        self._checking = None
        results = {finding.result for finding in self.findings}
        # Until the controllers have moved, a deferred check cannot pass, and their move starts a new one.
        target, oldest = Minor.of(self.step.version), Minor.of(spec.control_plane)
        overdue = Result.DEFERRED in results and not (target and oldest and oldest < target)
        self._schedule(soon=Result.FAIL in results or overdue)
        if self._basis != (subject, process, spec.control_plane):
            self._due = 0.0

    def _schedule(self, soon: bool) -> None:
        self._due = uptime() + (self._retry if soon else RECHECK)
        self._retry = min(self._retry * 2, LONGEST_RETRY) if soon else FIRST_RETRY

    @property
    def supplied(self) -> bool:
        """Whether all that the step names is on the host."""
        return self.satisfied is not None and self._supplies.complete

    @property
    def binaries(self) -> dict[str, str]:
        """By version: those that are staged for this step and the later ones."""
        versions = (self.step.version, *(each.version for each in self.step.spares))
        return {each: staged.path for each in versions if (staged := self._supplies.staged(each))}

    @property
    def checks(self) -> bool:
        """Whether preflights are to come."""
        return not (self.satisfied or self._supplies.fault)

    @property
    def done(self) -> bool:
        return bool(self.satisfied) and self.findings is not None and not self._failed

    @property
    def _failed(self) -> list[Finding]:
        return [finding for finding in self.findings or () if finding.result is Result.FAIL]

    def status(self) -> StepStatus:
        return StepStatus(
            hash=self.step.hash,
            version=self.step.version,
            done=self.done,
            sha256=self.staged.sha256 if self.staged else "",
            kubernetes=self.staged.components.kubernetes if self.staged else "",
            fault=self._supplies.fault,
            checks=self.findings or (),
        )

    def state(self) -> tuple[State, Wait | None]:
        """For a host whose k0s runs."""
        if self._lacking:
            reason = f"this agent cannot do {', '.join(self._lacking)}"
            return State.BLOCKED, Wait(Code.UNSUPPORTED, reason, "Upgrade k0s-agent on this host.")
        if self.done:
            return State.IDLE, None
        if not self._supplies.complete:
            return self._supplies.state()
        if self.findings is None:
            return State.STAGING, Wait(Code.CHECKING, "running the preflight", "Run `agentctl check` here.")
        if failed := self._failed:
            more = f" (and {', '.join(each.name for each in failed[1:])})" if failed[1:] else ""
            return State.BLOCKED, Wait(
                Code.CHECK_FAILED, f"{failed[0].name}: {failed[0].finding}{more}", failed[0].remedy
            )
        reason = f"ready for {self.step.version or 'the new config'}, and waiting for its turn"
        return State.PREPARED, Wait(
            Code.TURN, reason, "None needed. `agentctl why` shows what the run waits for."
        )


def _satisfied(step: Step, running: Running, switched: bool) -> bool:
    if step.version not in ("", running.version):
        return False
    install = running.install
    change = file_change(install, step.config or {})
    if switched or not change or not install.config_file:
        return True
    path = Path(install.config_file)
    try:
        # k0s reads the file only when it starts.
        return patched_text(path, change) is None and path.stat().st_mtime < running.process.started_at()
    except (AgentError, OSError):
        return False
