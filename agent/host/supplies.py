"""Getting what a step needs onto the host, one thing at a time: binaries, bundles, and then their import."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

from agent.api.errors import AgentError, BadInput
from agent.api.host import Source, State, Step
from agent.api.waits import Code, Wait
from agent.config import Config
from agent.host.act.jobs import Job
from agent.host.act.placement import staging_folder
from agent.host.act.stage import Bundle, Staged, staged_file
from agent.host.act.stage.generations import images_folder, placed_in
from agent.host.act.stage.kept import is_older
from agent.host.act.stage.proof import Proof, run_of
from agent.host.act.stage.tidy import binaries_ahead, tidy
from agent.host.act.stage.urls import shown
from agent.host.k0s.install import Install
from agent.host.k0s.process import Process
from agent.host.observe.clock import uptime
from agent.host.state import tasks

# The first and the longest wait before a retry, in seconds.
FIRST_RETRY = 1
LONGEST_RETRY = 15


@dataclass(frozen=True)
class Running:
    install: Install
    process: Process
    version: str


class Kind(Enum):
    BINARY = auto()
    KEPT = auto()
    BUNDLE = auto()
    IMPORT = auto()


class Need(NamedTuple):
    kind: Kind
    version: str = ""
    source: Source | None = None


def needs_of(step: Step, running: str) -> list[Need]:
    """Every download comes before the import, so that a bad one leaves containerd as it was."""
    needs = [Need(Kind.BINARY, version, source) for version, source in binaries_ahead(step, running)]
    if is_older(step.version, running):
        needs.insert(0, Need(Kind.KEPT, step.version, step.binary))
    elif step.version not in ("", running) and step.binary is None:
        needs.insert(0, Need(Kind.BINARY, step.version))
    needs += [Need(Kind.BUNDLE, source=each) for each in step.bundles]
    return [*needs, Need(Kind.IMPORT)] if step.bundles else needs


class Supplies:
    def __init__(self, config: Config, wake: Callable[[], None]) -> None:
        # Why the first of the missing needs was not met. A `BadInput` is not tried again.
        self.error: AgentError | None = None
        self._config = config
        self._wake = wake
        self._met: dict[Need, object] = {}
        self._missing: list[Need] = []
        self._job: Job[Any] | None = None
        self._downloads = False
        self._due = 0.0
        self._retry = FIRST_RETRY

    @property
    def complete(self) -> bool:
        return not self._missing

    @property
    def fault(self) -> str:
        return str(self.error) if isinstance(self.error, BadInput) else ""

    def staged(self, version: str) -> Staged | None:
        found = (result for need, result in self._met.items() if need.version == version)
        return next((each for each in found if isinstance(each, Staged)), None)

    def advance(self, step: Step, running: Running, needs: list[Need]) -> float | None:
        """Gives the time until the next look, or None if no look would change anything."""
        was_complete, current = self.complete, self._missing[:1]
        if self._job and (result := self._job.result()) is not None:
            self._job = None
            self._note(current[0], result)
        for need in needs:
            if isinstance(found := self._met.get(need), Staged) and not Path(found.path).exists():
                del self._met[need]
        self._missing = [need for need in needs if need not in self._met]
        if self._missing[:1] != current:
            self.close()
            self.error, self._due, self._retry = None, 0.0, FIRST_RETRY
            self._downloads = any(_to_download(need, step, running.install) for need in self._missing)
        if self.complete != was_complete:
            # Before, to make room. After, since only then is every checksum known.
            tidy(running.install, step, running.version)
        if self._missing and not self._job and not self.fault and uptime() >= self._due:
            self._start(self._missing[0], step, running)
        if self.complete or self.fault:
            return None
        # A download's progress is shown each second.
        return 1 if self._job else max(self._due - uptime(), 0)

    def close(self) -> None:
        if self._job:
            self._job.kill()
        self._job = None

    def _note(self, need: Need, result: object) -> None:
        if not isinstance(result, AgentError):
            self._met[need], self.error = result, None
            return
        self.error, self._due = result, uptime() + self._retry
        self._retry = min(self._retry * 2, LONGEST_RETRY)

    def _start(self, need: Need, step: Step, running: Running) -> None:
        install, source, run = running.install, need.source, run_of(step)
        task: tasks.Task
        result: type = Staged
        if need.kind is Kind.KEPT:
            task = tasks.StageKept(
                install.binary, running.version, need.version, source.sha256 if source else ""
            )
        elif need.kind is Kind.IMPORT:
            bundles = tuple(each for each in self._met.values() if isinstance(each, Bundle))
            exe = str(running.process.exe)
            task, result = tasks.ImportBundles(bundles, step.version, install, exe, running.version), bool
        elif source is None:
            self.error = BadInput(f"the step names no binary for {need.version}", "Add one to spec.binaries.")
            return
        elif need.kind is Kind.BUNDLE:
            task, result = tasks.FetchBundle(source, install, self._config, run), Bundle
        else:
            task = tasks.Stage(source, need.version, install.binary, self._config, run)
        self._job = Job(task, result, self._wake)

    def state(self) -> tuple[State, Wait]:
        """While it is not complete."""
        need, (done, total) = self._missing[0], self._job.progress if self._job else (0, 0)
        if self.error and not done:
            again = "Correct the Upgrade." if self.fault else "It is tried again by itself."
            return State.BLOCKED, Wait(Code.STAGING_FAILED, self.error.cause, self.error.remedy or again)
        if need.kind is Kind.IMPORT:
            remedy = "If it lasts, see the lines about OCI bundles in k0s's log."
            return State.STAGING, Wait(Code.IMPORTING, "waiting for containerd to import the bundles", remedy)
        what = (
            need.version or f"the bundle {shown(need.source.url if need.source else '').rpartition('/')[2]}"
        )
        # The coordinator counts downloads by their code, so it holds from the first of them to the last.
        if not (self._downloads or done):
            return State.STAGING, Wait(Code.CHECKING, f"verifying {what}", "None needed.")
        # In tenths, since each change is a write to the API.
        share = f": {done * 10 // total * 10}% of {total >> 20} MiB" if total else ""
        remedy = "If it is slow, put the file on a nearer mirror."
        return State.STAGING, Wait(Code.DOWNLOADING, f"downloading {what}{share}", remedy)


def _to_download(need: Need, step: Step, install: Install) -> bool:
    if need.source is None or need.kind is Kind.KEPT:
        return False
    binary, images = Path(install.binary), images_folder(install.data_dir)
    folder = staging_folder(images if need.kind is Kind.BUNDLE else binary)
    sha256 = Proof(need.source, run_of(step), folder).known_sha256()
    if need.kind is Kind.BUNDLE:
        return all(each.sha256 != sha256 for each in placed_in(images))
    return not (sha256 and staged_file(binary, sha256).exists())
