"""What every part of the lab shares: its places, its error, and ways to run and to wait."""

import os
import platform
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parents[1]
CACHE = Path("/var/cache/k0s-agent-lab")
# Labs of different names run side by side, and share only the cache.
NAME = "-".join(["k0s-agent-lab", *re.findall(r"\w+", os.environ.get("LAB_NAME", ""))])
STATE = Path("/var/lib", NAME)

# Hosts see SHARE read-only at MOUNT, so what is fetched while they run appears at once.
SHARE = CACHE / "share"
MOUNT = Path("/opt/lab")

# Root on a lab host is this id on the machine.
ROOT_ID = 100000
ID_COUNT = 65536

ARCH = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class LabError(Exception):
    """The lab cannot do what was asked. The message says why."""


class CommandError(LabError, subprocess.CalledProcessError):
    """A command failed. Unlike its base class, it shows the output."""

    def __init__(self, result: subprocess.CompletedProcess[str]) -> None:
        subprocess.CalledProcessError.__init__(
            self, result.returncode, result.args, result.stdout, result.stderr
        )

    def __str__(self) -> str:
        output = f"{self.stdout or ''}{self.stderr or ''}".strip()[-4000:]
        return f"`{shlex.join(map(str, self.cmd))}` exited {self.returncode}:\n{output}"


def say(message: str) -> None:
    print(f"lab: {message}", file=sys.stderr, flush=True)


def on_host(path: Path) -> Path:
    """Where hosts see a path under SHARE."""
    return MOUNT / path.relative_to(SHARE)


def run(*command: object, input: str = "", cwd: Path | None = None, **env: str) -> str:
    """Run a program of this machine, and return its output."""
    path = f"{os.environ.get('PATH', '')}:{SYSTEM_PATH}"
    result = subprocess.run(
        [str(word) for word in command],
        input=input,
        cwd=cwd,
        env={**os.environ, "PATH": path, **env},
        capture_output=True,
        text=True,
        errors="replace",
        umask=0o022,
    )
    if result.returncode:
        raise CommandError(result)
    return result.stdout


def wait_for(what: str, probe: Callable[[], T | None], timeout: float = 60, every: float = 0.1) -> T:
    """Return the probe's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := probe()):
        if time.monotonic() > deadline:
            raise LabError(f"gave up after {timeout:g} s waiting for {what}")
        time.sleep(every)
    return value


def together(jobs: Iterable[Callable[[], T]], interrupted: Callable[[], None] = lambda: None) -> list[T]:
    """Run jobs at the same time. All have ended when this returns or raises."""
    jobs = list(jobs)
    with ThreadPoolExecutor(len(jobs) or 1) as pool:
        try:
            return [future.result() for future in [pool.submit(job) for job in jobs]]
        except BaseException:
            interrupted()
            raise
