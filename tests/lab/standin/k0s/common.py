"""Errors, logging, waiting and file writing, shared by every part."""

import json
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

stopping = threading.Event()
debug = threading.Event()


class Failure(Exception):
    """Ends the command with `Error: ...` and exit status 1."""


class Stopped(BaseException):
    """SIGTERM arrived during a wait. Not an Exception, so that no retry loop swallows it."""


def log(message: str, level: str = "info") -> None:
    if level != "debug" or debug.is_set():
        now = time.strftime("%Y-%m-%d %H:%M:%S")
        # k0s's services log to standard output, so that only the final error lands in OpenRC's .err file.
        stream = sys.stdout if sys.argv[1:2] in (["controller"], ["worker"]) else sys.stderr
        stream.write(f'time="{now}" level={level} msg={json.dumps(message)}\n')


def timestamp(offset: float = 0) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + offset))


def pause(seconds: float) -> None:
    if stopping.wait(seconds):
        raise Stopped


def wait_for(what: str, attempt: Callable, timeout: float = 120, interval: float = 0.05):
    """Repeat `attempt` until it returns something true, and return that."""
    started = time.monotonic()
    while True:
        problem = "timed out"
        try:
            if result := attempt():
                return result
        except (OSError, Failure) as error:
            problem = str(error)
        waited = time.monotonic() - started
        if waited > timeout:
            raise Failure(f"{what}: {problem}")
        # Quick at first, but a wait that drags on must not take the other hosts' CPU.
        pause(max(interval, min(waited / 50, 1)))


def background(task: Callable, *args) -> threading.Thread:
    def run() -> None:
        try:
            task(*args)
        except Stopped:
            return

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread


def write(path: Path, content: str | bytes, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    partial.touch(mode)
    partial.write_bytes(content.encode() if isinstance(content, str) else content)
    partial.chmod(mode)
    partial.replace(path)


def fingerprint(paths) -> list:
    """Changes when one of the files is added, removed or rewritten."""
    return [[str(path), (stat := path.stat()).st_mtime_ns, stat.st_size] for path in sorted(paths)]


def merged(base: dict, over: dict) -> dict:
    """`over` on top of `base`: maps merge, null keeps the base, and anything else replaces it."""
    result = dict(base)
    for key, value in over.items():
        if isinstance(value, dict):
            below = base.get(key)
            result[key] = merged(below if isinstance(below, dict) else {}, value)
        elif value is not None:
            result[key] = value
    return result


def require_root() -> None:
    if os.geteuid() != 0:
        raise Failure("this command must be run as root")


def require_lab_host() -> None:
    """A kubelet or a service run as the machine's real root could take the machine down."""
    require_root()
    if "k0s-agent-lab.vm=1" in Path("/proc/cmdline").read_text().split():
        return
    if Path("/proc/self/uid_map").read_text().split()[:2] == ["0", "0"]:
        raise Failure("the stand-in k0s refuses to run as the machine's real root; use a lab host")
