"""Waits for a child process that writes to in-memory files, and limits both its run time and its output."""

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
# This lock is held while k0s or a program that it embeds runs, to save memory. Each of them takes about 80
# MiB, even to print its version.
LARGE_PROGRAM = threading.Lock()
_REMEDY = "Run it by hand to see why."


def memory_file() -> IO[bytes]:
    """Return an in-memory file for a child's output.

    Unlike a pipe, the file blocks no reader when a grandchild keeps it open. It also needs no disk space.
    """
    return open(os.memfd_create("k0s-agent"), "w+b")


def finish(process: subprocess.Popen[bytes], name: str, timeout: float, *outputs: IO[bytes]) -> int:
    """Wait for the process and return its exit status.

    Kill it and raise if it runs too long or prints too much.
    """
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
