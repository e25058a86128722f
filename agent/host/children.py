"""Runs tasks in child processes, so that a task can be killed and its memory is freed when it ends."""

import contextlib
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import msgspec
import psutil

from agent.api.errors import AgentError, BadInput
from agent.api.host import DirectoryStatus, ImageStatus, SystemImages
from agent.host.clock import uptime
from agent.host.decide.jobs import Job
from agent.host.state import tasks
from agent.host.state.decision import JobState
from agent.host.state.journal import Before, PostponedReboot
from agent.host.state.observation import Child
from agent.host.state.tasks import SHARE_A_CHILD, Preflight, RollbackPlan, Task
from agent.host.state.values import Staged, StagedBundle
from agent.k0s.install import Components
from agent.runtime.files import Digest, learn_digests

T = TypeVar("T")

# A reused child is replaced after this many tasks, so that a memory leak cannot keep growing while a run is
# paused.
MOST_TASKS = 60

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
    tasks.ReadComponents: Components,
    tasks.ReadExpiries: tasks.Expiries,
}


class Line(msgspec.Struct, omit_defaults=True):
    """One line of a child's output. A task prints any number of progress lines, then a result or an error."""

    progress: tuple[int, int] | None = None
    result: msgspec.Raw = msgspec.Raw(b"null")
    error: tuple[str, str] | None = None
    bad_input: bool = False
    # Sent with a result: the digests of the files that the child hashed, so that the daemon need not hash them.
    digests: tuple[Digest, ...] = ()


def kill_tree(pid: int) -> None:
    """Kill a process and all its descendants. killpg would miss a hook, which has its own process group."""
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (*root.children(recursive=True), root):
            with contextlib.suppress(psutil.Error):
                process.kill()


class _Child(subprocess.Popen[bytes]):
    """A Python process that performs one task after another."""

    def __init__(self) -> None:
        # -P keeps the working directory off the module path.
        command = [sys.executable, "-P", "-m", "agent.host.taskrunner"]
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        self.tasks_done = 0

    def end(self) -> None:
        # Kill the child only before it is reaped, since after that its pid could belong to another process.
        if self.returncode is None:
            kill_tree(self.pid)
        with contextlib.suppress(OSError), self:
            pass


class Standby:
    """Keeps one idle child process between tasks, with its loaded modules and cached digests.

    Starting a child and hashing two binaries takes longer than all the preflight checks. The final checks run
    while the host holds a slot (its permission to be down), when any delay holds up the rollout.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._wanted = False
        self._child: _Child | None = None

    def want(self, wanted: bool) -> None:
        """Say whether an idle child should be kept. If not, end the one that is kept."""
        self._wanted = wanted
        if not wanted and (child := self.take()):
            threading.Thread(target=child.end, daemon=True).start()

    def take(self) -> _Child | None:
        """Hand over the idle child, or None if there is none or it has died."""
        with self._lock:
            child, self._child = self._child, None
        if child and child.poll() is not None:
            child.end()
            return None
        return child

    def offer(self, child: _Child) -> bool:
        """Keep the child for the next task if one is wanted, and return whether it was kept."""
        with self._lock:
            if self._wanted and self._child is None and child.tasks_done < MOST_TASKS:
                self._child = child
            return self._child is child


standby = Standby()


class RunningTask(Generic[T]):
    """One run of a task in a child process. A thread follows the child, and calls `wake` when it has ended."""

    def __init__(self, task: Task, result: type[T], wake: Callable[[], None]) -> None:
        # The bytes downloaded so far, and the total.
        self.progress = (0, 0)
        self._result: T | AgentError | None = None
        self._lock = threading.Lock()
        self._shares = isinstance(task, SHARE_A_CHILD)
        self._killed = False
        self._process: _Child | None = None
        try:
            self._process = (standby.take() if self._shares else None) or _Child()
        except OSError as error:
            self._result = AgentError(f"cannot start a child process: {error.strerror}", "Free some memory.")
            return
        threading.Thread(target=self._follow, args=(self._process, task, result, wake), daemon=True).start()

    def result(self) -> T | AgentError | None:
        """Return the task's result or error, or None while the task is running."""
        return self._result

    def kill(self) -> None:
        with self._lock:
            self._killed = True
            if self._process:
                kill_tree(self._process.pid)

    def _follow(self, child: _Child, task: Task, kind: type[T], wake: Callable[[], None]) -> None:
        """Wait for the task's result, then keep the child for another task or end it, and wake the host's loop."""
        result = self._converse(child, task, kind)
        with self._lock:
            self._process = None
        child.tasks_done += 1
        fit = self._shares and not self._killed and result is not None and not isinstance(result, AgentError)
        if not (fit and standby.offer(child)):
            child.end()
        died = AgentError(f"a child process ended with status {child.returncode}", "See the agent's log.")
        self._result = died if result is None else result
        wake()

    def _converse(self, child: _Child, task: Task, kind: type[T]) -> T | AgentError | None:
        """Send the task to the child, and read its output up to the result or error. None if the child dies first."""
        assert child.stdin and child.stdout
        with contextlib.suppress(OSError, msgspec.DecodeError):
            # Keep stdin open, because the child treats EOF as the daemon's death.
            child.stdin.write(msgspec.json.encode(task) + b"\n")
            child.stdin.flush()
            while text := child.stdout.readline():
                line = msgspec.json.decode(text, type=Line)
                if line.progress:
                    self.progress = line.progress
                elif line.error:
                    return (BadInput if line.bad_input else AgentError)(*line.error)
                else:
                    learn_digests(line.digests)
                    return msgspec.json.decode(line.result, type=kind)
        return None


def result_of(task: Task, kind: type[T], timeout: float, what: str = "it") -> T:
    """Run a task in a child process, and return its result. This blocks for up to `timeout` seconds."""
    ended = threading.Event()
    running = RunningTask(task, kind, ended.set)
    if running.result() is None:
        ended.wait(timeout)
    result = running.result()
    if result is None:
        running.kill()
        raise AgentError(f"{what} did not finish in {timeout:g} s")
    if isinstance(result, AgentError):
        raise result
    return result


class Children:
    """Starts and kills child processes, so that only those that the latest decision asks for are running."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._running: dict[str, tuple[tasks.Task, RunningTask[Any]]] = {}

    def observe(self) -> dict[str, Child]:
        """The task, result and progress of each child process, by name."""
        return {
            name: Child(task, running.result(), running.progress)
            for name, (task, running) in self._running.items()
        }

    def kill_all_but(self, wanted: Mapping[str, tasks.Task]) -> None:
        """Kill and forget every child that is not in `wanted` with the same name and the same task."""
        for name, (task, running) in list(self._running.items()):
            if wanted.get(name) != task:
                running.kill()
                del self._running[name]

    def start(self, wanted: Mapping[str, tasks.Task]) -> None:
        for name, task in wanted.items():
            if name not in self._running:
                self._running[name] = (task, RunningTask(task, _RESULTS[type(task)], self._wake))


class BackgroundJob:
    """Runs a periodic task in a child process, for callers that are outside the pure `decide` function."""

    def __init__(self, job: Job, wake: Callable[[], None]) -> None:
        self._job, self._state, self._children = job, JobState(), Children(wake)

    @property
    def running(self) -> bool:
        return self._state.deadline is not None

    def poll(self, task: tasks.Task | None) -> object:
        """Start the task if the job is due, and return a run's result or error once, when the run has ended.

        A run that has begun goes on to its end, even if `task` has changed or is None.
        """
        children = self._children.observe()
        task = children[self._job.name].task if children else task
        if task is None:
            return None
        self._state, todo, result = self._job.poll(self._state, task, children, uptime())
        self._children.kill_all_but(todo.children)
        self._children.start(todo.children)
        return result

    def reset(self) -> None:
        """Kill the current run, if there is one, and make the job due at once."""
        self._children.kill_all_but({})
        self._state = JobState()
