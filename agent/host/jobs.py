"""Runs a task in a child process, which can be killed, and which takes its memory with it."""

import contextlib
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

import msgspec
import psutil

from agent.api.errors import AgentError, BadInput
from agent.host.tasks import Task

T = TypeVar("T")


class Line(msgspec.Struct, omit_defaults=True):
    """What a child prints: progress any number of times, then a result or an error."""

    progress: tuple[int, int] | None = None
    result: msgspec.Raw = msgspec.Raw(b"null")
    error: tuple[str, str] | None = None
    bad_input: bool = False


def kill_tree(pid: int) -> None:
    """Descendants too: a hook or a k0s command has a process group of its own."""
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (*root.children(recursive=True), root):
            with contextlib.suppress(psutil.Error):
                process.kill()


class Job(Generic[T]):
    def __init__(self, task: Task, result: type[T], wake: Callable[[], None]) -> None:
        # So far, and in all.
        self.progress = (0, 0)
        self._result: T | AgentError | None = None
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        try:
            # -P keeps the working directory off the module path.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "agent.host.child"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
        except OSError as error:
            self._result = AgentError(f"cannot start a child process: {error.strerror}", "Free some memory.")
            return
        threading.Thread(target=self._follow, args=(self._process, task, result, wake), daemon=True).start()

    def result(self) -> T | AgentError | None:
        """None while it runs."""
        return self._result

    def kill(self) -> None:
        with self._lock:
            if self._process:
                kill_tree(self._process.pid)

    def _follow(
        self, process: subprocess.Popen[bytes], task: Task, kind: type[T], wake: Callable[[], None]
    ) -> None:
        assert process.stdin and process.stdout
        result: T | AgentError | None = None
        with contextlib.suppress(OSError, msgspec.DecodeError):
            # The pipe stays open: the child takes its closing for the daemon's death.
            process.stdin.write(msgspec.json.encode(task) + b"\n")
            process.stdin.flush()
            while result is None and (text := process.stdout.readline()):
                line = msgspec.json.decode(text, type=Line)
                if line.progress:
                    self.progress = line.progress
                elif line.error:
                    result = (BadInput if line.bad_input else AgentError)(*line.error)
                else:
                    result = msgspec.json.decode(line.result, type=kind)
        # It is killed before it is reaped, while the id cannot be anyone else's.
        self.kill()
        with self._lock:
            self._process = None
        with contextlib.suppress(OSError), process:
            pass
        died = AgentError(f"a child process ended with status {process.returncode}", "See the agent's log.")
        self._result = died if result is None else result
        wake()
