"""Child processes: pid files, respawning, stopping, and the leftovers of a k0s that died."""

import _thread
import contextlib
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

from .common import Failure, background, log, stopping, write
from .layout import Layout
from .release import since

_PATIENCE = 5
_MARK = "_K0S_MANAGED"
# k0s passes on the output of every child under its name. Only these need that here, and the others say much.
_RELAYED = ("kube-scheduler", "kube-controller-manager")
_STOP_ORDER = (
    "kubelet",
    "containerd",
    "kube-controller-manager",
    "kube-scheduler",
    "k0s-control-api",
    "kube-apiserver",
    "etcd",
)


def stop_on_signals() -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        # In a thread of its own: the interrupted code may hold the event's lock.
        signal.signal(number, lambda *_: _thread.start_new_thread(stopping.set, ()))


def tool(name: str) -> str:
    if path := shutil.which(name):
        return path
    raise Failure(f"{name} is not on the PATH; the stand-in k0s bundles nothing")


def command(name: str, options: dict, raw_args=()) -> list[str]:
    return [tool(name), *(f"--{option}={value}" for option, value in options.items()), *raw_args]


class Child:
    """Runs from `with` until its end, and is respawned in between."""

    def __init__(self, layout: Layout, name: str, argv: list[str]) -> None:
        self._name, self._argv, self._home = name, argv, layout.data
        self._pid_file = layout.run / f"{name}.pid"
        self._retired = threading.Event()
        self._lock = threading.Lock()

    def __enter__(self) -> "Child":
        self._spawn()
        self._keeper = background(self._keep)
        return self

    def __exit__(self, *_) -> None:
        with self._lock:
            self._retired.set()
        while self._keeper.is_alive():
            self._process.terminate()
            self._keeper.join(_PATIENCE)
            if self._keeper.is_alive() and since("1.35"):
                log(f"Timed out while waiting for {self._name} to terminate", "error")
                break
        if not (self._keeper.is_alive() and since("1.36")):
            self._pid_file.unlink(missing_ok=True)
        log(f"Stopped {self._name}")

    def restart(self) -> None:
        self._process.terminate()

    def kill_for_good(self) -> None:
        with self._lock:
            self._retired.set()
        self._process.kill()

    def _spawn(self) -> None:
        self._process = subprocess.Popen(
            self._argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE if self._name in _RELAYED else None,
            stderr=subprocess.STDOUT,
            cwd=self._home,
            env=os.environ | {_MARK: "yes"},
            process_group=0,
        )
        if self._process.stdout:
            background(self._relay, self._process.stdout)
        write(self._pid_file, f"{self._process.pid}\n")
        log(f"Started {self._name}, pid {self._process.pid}")

    def _relay(self, output) -> None:
        with output:
            for line in output:
                message = json.dumps(line.decode(errors="replace").rstrip())
                sys.stdout.write(f"level=info msg={message} component={self._name} stream=stderr\n")

    def _keep(self) -> None:
        while True:
            code = self._process.wait()
            if not self._retired.is_set():
                log(f"{self._name} exited with {code}, respawning in {_PATIENCE}s", "warning")
            self._retired.wait(_PATIENCE)
            with self._lock:
                if self._retired.is_set():
                    return
                try:
                    self._spawn()
                except OSError as error:
                    log(f"Failed to start {self._name}: {error}", "warning")


def kill_leftovers(layout: Layout) -> None:
    for name in _STOP_ORDER:
        pid_file = layout.run / f"{name}.pid"
        with contextlib.suppress(OSError, ValueError):
            pid = int(pid_file.read_text())
            # The pid may since have gone to a stranger, which has no mark.
            if f"{_MARK}=yes".encode() in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
                log(f"Terminating leftover {name}, pid {pid}")
                _end(pid)
        pid_file.unlink(missing_ok=True)


def _end(pid: int) -> None:
    handle = os.pidfd_open(pid)
    try:
        for number in (signal.SIGTERM, signal.SIGKILL):
            signal.pidfd_send_signal(handle, number)
            if select.select([handle], [], [], _PATIENCE)[0]:
                return
    finally:
        os.close(handle)
