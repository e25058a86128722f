"""Keeps the directories that the Host lists in place, whether or not a run is under way."""

from collections.abc import Callable
from pathlib import Path

from agent.api.errors import AgentError
from agent.api.host import DirectorySet, DirectoryStatus
from agent.api.waits import Code, Wait
from agent.config import Config
from agent.host.act.directories import in_place
from agent.host.act.jobs import Job
from agent.host.observe.clock import uptime
from agent.host.state import tasks

# Seconds between looks, and between runs of the hooks while something is missing.
WHILE_READY = 30
WHILE_MISSING = 2
PROVIDE_AGAIN = 30


class Keeper:
    def __init__(self, config: Config, wake: Callable[[], None]) -> None:
        self.statuses: dict[DirectorySet, DirectoryStatus] = {}
        self._config = config
        self._wake = wake
        self._job: tuple[DirectorySet, Job[DirectoryStatus]] | None = None
        self._provided: dict[DirectorySet, tuple[float, DirectoryStatus]] = {}
        self._due = 0.0

    def keep(self, wanted: list[DirectorySet], data_dir: str) -> float:
        """Gives the time until the next look."""
        self.statuses = {each: status for each, status in self.statuses.items() if each in wanted}
        self._provided = {each: last for each, last in self._provided.items() if each in wanted}
        self._collect(wanted)
        if uptime() >= self._due or len(self.statuses) < len(wanted):
            for each in wanted:
                self._look(each, data_dir)
            ready = all(each in self.statuses and self.statuses[each].ready for each in wanted)
            self._due = uptime() + (WHILE_READY if ready else WHILE_MISSING)
        return self._due - uptime()

    def missing(self, upgrade: str | None = None) -> Wait | None:
        """The first fault among that Upgrade's directories, or among all."""
        faults = (
            each for each in self.statuses.values() if not each.ready and upgrade in (None, each.upgrade)
        )
        return next((Wait(Code.DIRECTORIES, each.finding, each.remedy) for each in faults), None)

    def close(self) -> None:
        if self._job:
            self._job[1].kill()
        self._job = None

    def _collect(self, wanted: list[DirectorySet]) -> None:
        if self._job is None:
            return
        each, job = self._job
        if each not in wanted:
            self.close()
        elif (result := job.result()) is not None:
            if isinstance(result, AgentError):
                result = DirectoryStatus(each.upgrade, each.hash, False, result.cause, result.remedy)
            self.statuses[each], self._provided[each] = result, (uptime(), result)
            self._job, self._due = None, 0.0

    def _look(self, each: DirectorySet, data_dir: str) -> None:
        if self._job and self._job[0] == each:
            return
        found = in_place(each, self._config, Path(data_dir))
        at, provided = self._provided.get(each, (float("-inf"), None))
        failed = provided is not None and not provided.ready
        if found.ready and not failed:
            self.statuses[each] = found
            return
        # What a failed attempt found stands until one succeeds: only it knows of a hook that failed.
        again = WHILE_MISSING if found.ready else PROVIDE_AGAIN
        if self._job is None and (not failed or uptime() - at >= again):
            self._job = (each, Job(tasks.Provide(each, data_dir, self._config), DirectoryStatus, self._wake))
