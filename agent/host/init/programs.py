"""Runs a short-lived program, with a deadline and a clean environment."""

import os
import shutil
import stat
import subprocess
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from agent.api.errors import AgentError
from agent.api.masking import last_lines
from agent.children import finish, memory_file

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_LARGEST_OUTPUT = 1 << 20
_NOBODY = 65534
_FOR_OTHERS = stat.S_IROTH | stat.S_IXOTH


@dataclass(frozen=True)
class Finished:
    status: int
    out: str
    err: str

    @property
    def complaint(self) -> str:
        return " ".join(last_lines(self.err or self.out, 10)) or describe_exit(self.status)


def describe_exit(status: int) -> str:
    """Negative for a signal, as in `subprocess`."""
    return f"killed by signal {-status}" if status < 0 else f"exit status {status}"


def clean_environment() -> dict[str, str]:
    """The agent's own NOTIFY_SOCKET, RC_SVCNAME and proxies must not reach what it starts."""
    return {"PATH": os.environ.get("PATH") or SYSTEM_PATH, "LC_ALL": "C"}


def as_nobody(descriptor: int) -> dict[str, Any]:
    """Options of Popen that run an open file with no rights, wherever the file is."""
    nobody = {"user": _NOBODY, "group": _NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}
    return {"executable": f"/proc/self/fd/{descriptor}", "pass_fds": [descriptor], "cwd": "/", **nobody}


def _open_to_all(path: str, opened: ExitStack) -> int:
    """A descriptor of the program, or of a copy in memory if only its owner or group may run it."""
    file = opened.enter_context(open(path, "rb"))  # noqa: SIM115
    if os.fstat(file.fileno()).st_mode & _FOR_OTHERS == _FOR_OTHERS:
        return file.fileno()
    with memory_file() as copy:
        shutil.copyfileobj(file, copy)
        # A file that is open for writing cannot be run.
        return opened.enter_context(open(f"/proc/self/fd/{copy.fileno()}", "rb")).fileno()


def run(
    *argv: str, timeout: float, stdin: str = "", scratch: Path | None = None, nobody: bool = False
) -> Finished:
    env = clean_environment() | ({"TMPDIR": str(scratch)} if scratch else {})
    with memory_file() as source, memory_file() as out, memory_file() as err, ExitStack() as opened:
        source.write(stdin.encode())
        source.seek(0)
        try:
            user = as_nobody(_open_to_all(argv[0], opened)) if nobody else {}
            process = subprocess.Popen(argv, stdin=source, stdout=out, stderr=err, env=env, **user)
        except OSError as error:
            raise AgentError(
                f"Cannot run {argv[0]}: {error.strerror}",
                "Check that it is a program for this machine, on a file system that is not mounted noexec.",
            ) from None
        status = finish(process, f"`{' '.join(argv)}`", timeout, out, err)
        return Finished(status, tail(out, _LARGEST_OUTPUT), tail(err, _LARGEST_OUTPUT))


def tail(file: IO[bytes], size: int) -> str:
    """The whole lines within the last `size` bytes. Half a line could hold half a secret, unrecognised."""
    start = max(0, file.seek(0, os.SEEK_END) - size)
    file.seek(start)
    text = file.read(size).decode(errors="replace")
    return text.partition("\n")[2] if start else text
