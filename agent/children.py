"""Waiting for a program whose output goes to files in memory, with bounds on both its time and that output."""

import os
import select
import subprocess
import threading
import time
from contextlib import suppress
from typing import IO

from agent.api.errors import AgentError

MOST_OUTPUT = 16 << 20
_LOOK_EVERY = 0.05
# Held while k0s or one of its programs runs. Each takes some 80 MiB, even to print its version.
LARGE_PROGRAM = threading.Lock()
_REMEDY = "Run it by hand to see why."


def memory_file() -> IO[bytes]:
    """Unlike a pipe, a grandchild that keeps it open holds nobody up. Unlike a file, it needs no disk."""
    return open(os.memfd_create("k0s-agent"), "w+b")


def finish(process: subprocess.Popen[bytes], name: str, timeout: float, *outputs: IO[bytes]) -> int:
    """Its exit status. It is killed if it takes too long or prints too much."""
    deadline = time.monotonic() + timeout
    try:
        while True:
            _await_exit(process, _LOOK_EVERY)
            if sum(os.fstat(file.fileno()).st_size for file in outputs) > MOST_OUTPUT:
                raise AgentError(f"{name} printed more than {MOST_OUTPUT >> 20} MiB", _REMEDY)
            if process.returncode is not None:
                return process.returncode
            if time.monotonic() >= deadline:
                raise AgentError(f"{name} did not finish in {timeout:g} s", _REMEDY)
    finally:
        process.kill()
        process.wait()


def _await_exit(process: subprocess.Popen[bytes], timeout: float) -> None:
    """`Popen.wait` polls with a growing delay, which can double the time taken. A pidfd wakes at once."""
    # A kernel older than 5.3 has no pidfd.
    with suppress(OSError), open(os.pidfd_open(process.pid), "rb", buffering=0) as handle:
        exits = select.poll()
        exits.register(handle, select.POLLIN)
        exits.poll(timeout * 1000)
        timeout = 0
    with suppress(subprocess.TimeoutExpired):
        process.wait(timeout)
