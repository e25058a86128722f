"""Starts and kills child processes, so that only those that the latest decision asks for are running."""

from collections.abc import Callable, Mapping
from typing import Any

from agent.api.host import DirectoryStatus, ImageStatus
from agent.api.run import SystemImages
from agent.host.act.jobs import Job
from agent.host.state import tasks
from agent.host.state.journal import Before, PostponedReboot
from agent.host.state.observation import Child
from agent.host.state.preflight import Preflight
from agent.host.state.switch import RollbackPlan
from agent.host.state.values import Staged, StagedBundle

# The result type of each task.
_RESULTS: dict[type, Any] = {
    **dict.fromkeys((tasks.Stage, tasks.StageKept), Staged),
    **dict.fromkeys((tasks.TakeBackup, tasks.Hooks, tasks.RestoreBackup), str),
    tasks.Reboot: str | PostponedReboot,
    tasks.FetchBundle: StagedBundle,
    tasks.ImportBundles: bool,
    tasks.ListImages: SystemImages,
    tasks.GetImages: ImageStatus,
    tasks.CreateDirectories: DirectoryStatus,
    tasks.Check: Preflight,
    tasks.LastCheck: Before,
    tasks.PlanRollback: RollbackPlan,
}


class Children:
    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._jobs: dict[str, tuple[tasks.Task, Job[Any]]] = {}

    def observe(self) -> dict[str, Child]:
        return {name: Child(task, job.result(), job.progress) for name, (task, job) in self._jobs.items()}

    def kill_all_but(self, wanted: Mapping[str, tasks.Task]) -> None:
        for name, (task, job) in list(self._jobs.items()):
            if wanted.get(name) != task:
                job.kill()
                del self._jobs[name]

    def start(self, wanted: Mapping[str, tasks.Task]) -> None:
        for name, task in wanted.items():
            if name not in self._jobs:
                self._jobs[name] = (task, Job(task, _RESULTS[type(task)], self._wake))
