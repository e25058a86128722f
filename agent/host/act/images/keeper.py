"""Lists and gets the images in children, and does so again for as long as they are asked for."""

from collections.abc import Callable
from typing import Generic, TypeVar

from agent.api.errors import AgentError
from agent.api.host import ImageList, ImageSet, ImageStatus, Step
from agent.api.upgrade import SystemImages
from agent.host.act.jobs import Job
from agent.host.k0s.install import Install
from agent.host.observe.clock import uptime
from agent.host.state import tasks

T = TypeVar("T")

# Seconds between looks. The kubelet may collect an image that no pod uses, and a person may change the config.
WHILE_WELL = 60
WHILE_ILL = 10


class ImageKeeper:
    def __init__(self, wake: Callable[[], None]) -> None:
        self.listed: ImageList | None = None
        self.status: ImageStatus | None = None
        self._listing = _Repeated(SystemImages, wake, lambda _: True)
        self._getting = _Repeated(ImageStatus, wake, lambda status: not status.missing)

    def list(self, step: Step | None, install: Install, binaries: dict[str, str]) -> float:
        """`binaries`: by version, and empty while there is nothing to ask. Gives the time until the next look."""
        task = tasks.ListImages(install, binaries, step.version, step.config) if step and binaries else None
        delay = self._listing.advance(task)
        result = self._listing.result
        if step is None or result is None:
            self.listed = None
        elif isinstance(result, AgentError):
            self.listed = ImageList(step.hash, problem=result.cause)
        else:
            self.listed = ImageList(step.hash, result)
        return delay

    def get(self, wanted: ImageSet | None, install: Install) -> float:
        delay = self._getting.advance(tasks.GetImages(wanted, install) if wanted else None)
        result = self._getting.result
        if isinstance(result, AgentError):
            result = ImageStatus(wanted.hash, wanted.names, result.cause) if wanted else None
        self.status = result
        return delay

    def close(self) -> None:
        self._listing.stop()
        self._getting.stop()


class _Repeated(Generic[T]):
    def __init__(self, kind: type[T], wake: Callable[[], None], is_well: Callable[[T], bool]) -> None:
        # The latest for the task in hand.
        self.result: T | AgentError | None = None
        self._kind, self._wake, self._is_well = kind, wake, is_well
        self._task: tasks.Task | None = None
        self._job: Job[T] | None = None
        self._due = 0.0

    def advance(self, task: tasks.Task | None) -> float:
        if task != self._task:
            self.stop()
            self._task, self.result, self._due = task, None, 0.0
        if self._job and (result := self._job.result()) is not None:
            well = not isinstance(result, AgentError) and self._is_well(result)
            self._job, self.result, self._due = None, result, uptime() + (WHILE_WELL if well else WHILE_ILL)
        if task and self._job is None and uptime() >= self._due:
            self._job = Job(task, self._kind, self._wake)
        return self._due - uptime() if task and self._job is None else WHILE_WELL

    def stop(self) -> None:
        if self._job:
            self._job.kill()
        self._job = None
