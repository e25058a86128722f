"""Getting ready for a step: stage the binary, then run the preflight, and keep running it.

Nothing here is journalled. It changes nothing that k0s sees, so after a crash it simply starts again.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from agent.api.errors import AgentError, BadInput
from agent.api.host import Finding, HostSpec, Result, State, Step, StepStatus
from agent.api.waits import Code, Wait
from agent.config import Config
from agent.host import tasks
from agent.host.clock import uptime
from agent.host.configfile import file_change, patched_text
from agent.host.jobs import Job
from agent.host.k0s.install import Install
from agent.host.k0s.process import Process
from agent.host.stage import Staged
from agent.host.subject import Preflight, Subject
from agent.releases.version import Minor

CAPABILITIES = ("binary", "config", "directories")

# Seconds between preflights while all is well, and the first and the longest wait before a retry.
RECHECK = 60
FIRST_RETRY = 1
LONGEST_RETRY = 15
CHECK_TIMEOUT = 120


@dataclass(frozen=True)
class Running:
    install: Install
    process: Process
    version: str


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
    # Why staging failed. A `BadInput` is not tried again.
    error: AgentError | None = None
    _staging: Job[Staged] | None = None
    _checking: Job[Preflight] | None = None
    _due: float = 0.0
    _retry: float = FIRST_RETRY
    # What the findings were made on. When it changes, they are made again at once.
    _basis: object = field(default=None)

    def advance(self, running: Running | None, spec: HostSpec, switched: bool) -> float:
        """`switched`: the journal has this step as carried out. Gives the time until the next look."""
        self.satisfied = _satisfied(self.step, running, switched) if running else None
        if running is None or self._lacking:
            self.recheck()
            return RECHECK
        new_binary = self.step.version not in ("", running.version)
        if self.satisfied and (switched or not self.step.config):
            self.close()
            self.findings = self.findings if switched and self.findings else ()
            return RECHECK
        if new_binary and self.staged and not Path(self.staged.path).exists():
            self.staged, self._due = None, 0.0
            self.recheck()
        if new_binary and self.staged is None:
            self._stage(running.install)
        if self.staged or not new_binary:
            staged = self.staged if new_binary else None
            subject = Subject(
                running.install, self.step.version if staged else "", staged, self.step.config, spec.endpoints
            )
            self._check(subject, running.process, spec)
        # A download's progress is shown each second.
        return 1 if self._staging else max(self._due - uptime(), 0) if not self._stuck else RECHECK

    def recheck(self) -> None:
        """Forget the findings: the host is not Prepared until there are new ones."""
        if self._checking:
            self._checking.kill()
        self.findings = self._checking = self._basis = None

    def close(self) -> None:
        for job in (self._staging, self._checking):
            if job:
                job.kill()
        self._staging = self._checking = None

    @property
    def _lacking(self) -> list[str]:
        return [need for need in self.step.needs if need not in CAPABILITIES]

    @property
    def _stuck(self) -> bool:
        return isinstance(self.error, BadInput)

    def _stage(self, install: Install) -> None:
        if self._staging and (result := self._staging.result()) is not None:
            self._staging = None
            self.staged, self.error = (None, result) if isinstance(result, AgentError) else (result, None)
            self._schedule(soon=self.error is not None)
        elif self.step.binary is None:
            self.error = BadInput(
                f"the step names no binary for {self.step.version}", "Add one to spec.binaries."
            )
        elif not self._staging and not self._stuck and uptime() >= self._due:
            task = tasks.Stage(self.step.binary, self.step.version, install.binary, self.config)
            self._staging = Job(task, Staged, self.wake)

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
        self.findings = tuple(each for each in result.findings if not self.satisfied or each.name == "config")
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
            fault=str(self.error) if self._stuck else "",
            checks=self.findings or (),
        )

    def state(self) -> tuple[State, Wait | None]:
        """For a host whose k0s runs."""
        if self._lacking:
            reason = f"this agent cannot do {', '.join(self._lacking)}"
            return State.BLOCKED, Wait(Code.UNSUPPORTED, reason, "Upgrade k0s-agent on this host.")
        if self.done:
            return State.IDLE, None
        if self.error and not (self._staging and self._staging.progress[0]):
            again = "Correct the Upgrade." if self._stuck else "It is tried again by itself."
            return State.BLOCKED, Wait(Code.STAGING_FAILED, self.error.cause, self.error.remedy or again)
        if self._staging:
            done, total = self._staging.progress
            # In tenths, since each change is a write to the API.
            share = f": {done * 10 // total * 10}% of {total >> 20} MiB" if total else ""
            remedy = "If it is slow, put the binary on a nearer mirror."
            return State.STAGING, Wait(Code.DOWNLOADING, f"downloading {self.step.version}{share}", remedy)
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
