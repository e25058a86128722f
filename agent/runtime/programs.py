"""Runs a short-lived program with a deadline and a clean environment, and looks up processes in /proc."""

import os
import select
import shutil
import signal
import stat
import subprocess
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from agent.api.errors import AgentError
from agent.api.masking import last_lines
from agent.runtime.files import open_regular

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
MOST_OUTPUT = 16 << 20


# This lock is held while k0s or a program that it embeds runs, to save memory. Each of them takes about 80
# MiB, even to print its version.
LARGE_PROGRAM = threading.Lock()
# Pass this for an output that nobody reads.
DISCARD = subprocess.DEVNULL
_LOOK_EVERY = 0.05
_REMEDY = "Run it by hand to see why."
_LARGEST_OUTPUT = 1 << 20
_NOBODY = 65534
_FOR_OTHERS = stat.S_IROTH | stat.S_IXOTH


class TimedOut(AgentError):
    """A program was killed because it ran for too long."""


@dataclass(frozen=True)
class Finished:
    status: int
    out: str
    err: str

    @property
    def complaint(self) -> str:
        """Why the program failed, for an error message: its last lines with secrets masked, or else its exit status."""
        return " ".join(last_lines(self.err or self.out, 10)) or describe_exit(self.status)


class Stat(NamedTuple):
    # The program's name, cut to 15 characters.
    name: str
    parent: int
    # In seconds since boot, so that it identifies the process together with the pid. psutil gives start times
    # by the wall clock, which can jump.
    started: float


def describe_exit(status: int) -> str:
    """Describe an exit status. As in `subprocess`, a negative status is the number of a signal."""
    return f"killed by signal {-status}" if status < 0 else f"exit status {status}"


def clean_environment() -> dict[str, str]:
    """Return a minimal environment, so that no child inherits the agent's NOTIFY_SOCKET, RC_SVCNAME or proxies."""
    return {"PATH": os.environ.get("PATH") or SYSTEM_PATH, "LC_ALL": "C"}


def as_nobody(descriptor: int) -> dict[str, Any]:
    """Return the Popen options that execute an open file as the user nobody, if the agent runs as root.

    The file is executed through its descriptor, so that user needs no access to its directory.
    """
    nobody = {"user": _NOBODY, "group": _NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}
    return {"executable": f"/proc/self/fd/{descriptor}", "pass_fds": [descriptor], "cwd": "/", **nobody}


def _open_to_all(path: str, opened: ExitStack) -> int:
    """Open the program so that any user can execute it, and return the descriptor.

    If only the file's owner or group may run it, the descriptor is of a copy in memory.
    """
    file = opened.enter_context(open(path, "rb"))  # noqa: SIM115
    if os.fstat(file.fileno()).st_mode & _FOR_OTHERS == _FOR_OTHERS:
        return file.fileno()
    with memory_file() as copy:
        shutil.copyfileobj(file, copy)
        # Reopen the copy read-only, because a file that is open for writing cannot be executed.
        return opened.enter_context(open(f"/proc/self/fd/{copy.fileno()}", "rb")).fileno()


def run(
    *argv: str, timeout: float, stdin: str = "", scratch: Path | None = None, nobody: bool = False
) -> Finished:
    """Run a program with a clean environment, and return its exit status and the end of its output.

    `scratch` becomes its TMPDIR. With `nobody`, it runs as the user nobody if the agent is root.
    """
    env = clean_environment() | ({"TMPDIR": str(scratch)} if scratch else {})
    with memory_file() as source, memory_file() as out, memory_file() as err, ExitStack() as opened:
        source.write(stdin.encode())
        source.seek(0)
        try:
            user = as_nobody(_open_to_all(argv[0], opened)) if nobody else {}
            name = f"`{' '.join(argv)}`"
            status = execute(
                argv, name, timeout, (out, err), stdin=source, stdout=out, stderr=err, env=env, **user
            )
        except OSError as error:
            raise AgentError(
                f"Cannot run {argv[0]}: {error.strerror}",
                "Check that it is a program for this machine, on a file system that is not mounted noexec.",
            ) from None
        return Finished(status, tail(out, _LARGEST_OUTPUT), tail(err, _LARGEST_OUTPUT))


def execute(
    argv: Sequence[str | Path], name: str, timeout: float, outputs: Sequence[IO[bytes]] = (), **options: Any
) -> int:
    """Run a program to its end, and return its exit status. Every program that the daemon runs is started here.

    The program is killed if it runs for too long, or writes too much to the in-memory files `outputs`. Errors call
    it `name`. `options` are those of `subprocess.Popen`, and a program that cannot be started raises OSError.
    If the options give the program a process group of its own and it fails, the whole group is killed.
    """
    process = subprocess.Popen(argv, **{"stdin": subprocess.DEVNULL, **options})
    deadline = time.monotonic() + timeout
    try:
        while True:
            _await_exit(process, _LOOK_EVERY)
            if sum(os.fstat(file.fileno()).st_size for file in outputs) > MOST_OUTPUT:
                raise AgentError(f"{name} printed more than {MOST_OUTPUT >> 20} MiB", _REMEDY)
            if process.returncode is not None:
                return int(process.returncode)
            if time.monotonic() >= deadline:
                raise TimedOut(f"{name} did not finish in {timeout:g} s", _REMEDY)
    finally:
        if options.get("process_group") == 0 and process.returncode != 0:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.wait()


def _await_exit(process: subprocess.Popen[bytes], timeout: float) -> None:
    """Wait up to `timeout` seconds for the process to exit.

    This uses a pidfd, which wakes at once. `Popen.wait` polls with a growing delay, which can double the time
    that a short command takes.
    """
    # A kernel older than 5.3 has no pidfd.
    with suppress(OSError), open(os.pidfd_open(process.pid), "rb", buffering=0) as handle:
        exits = select.poll()
        exits.register(handle, select.POLLIN)
        exits.poll(timeout * 1000)
        timeout = 0
    with suppress(subprocess.TimeoutExpired):
        process.wait(timeout)


def memory_file() -> IO[bytes]:
    """Return an in-memory file for a child's output.

    Unlike a pipe, the file blocks no reader when a grandchild keeps it open. It also needs no disk space.
    """
    return open(os.memfd_create("k0s-agent"), "w+b")


def tail(file: IO[bytes], size: int) -> str:
    """Return the last `size` bytes of the file, without a partial first line.

    A partial line could hold part of a secret, which masking would not recognise.
    """
    start = max(0, file.seek(0, os.SEEK_END) - size)
    file.seek(start)
    text = file.read(size).decode(errors="replace")
    return text.partition("\n")[2] if start else text


def read_stat(pid: int) -> Stat | None:
    """Return the process's /proc entry, or None if the process does not exist or is a zombie."""
    try:
        text = Path(f"/proc/{pid}/stat").read_text(errors="replace")
    except OSError:
        return None
    # The name is in parentheses, and may itself contain spaces and parentheses.
    head, _, rest = text.rpartition(")")
    fields = rest.split()
    # A process shows as a zombie as soon as its main thread ends, although its other threads may still hold
    # its files open. So it counts as gone only when the thread count (field 17 here) is at most 1.
    if not fields or (fields[0] in "ZX" and int(fields[17]) <= 1):
        return None
    return Stat(head.partition("(")[2], int(fields[1]), int(fields[19]) / os.sysconf("SC_CLK_TCK"))


def read_pid_file(path: Path) -> int | None:
    try:
        with open_regular(path) as file:
            pid = int(file.read(32))
    except (OSError, ValueError):
        return None
    return pid if 0 < pid < 1 << 31 else None
