"""Freezes a host's agent at a chosen step, from outside: the agent has no hooks for tests.

A watcher follows the agent's files with inotify, and sends SIGSTOP. It reads the step again once every thread
has stopped, so a step that it reports is the one on disk. It is a process of its own, at real-time priority,
since some steps last a millisecond.
"""

import contextlib
import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

STATE_DIR = "var/lib/k0s-agent"
BIN_DIR = "usr/local/bin"
_IN_MOVED_TO, _IN_CREATE = 0x80, 0x100


class Trap:
    """A context manager. It springs once, at the first of `steps` that the agent enters."""

    def __init__(self, host, steps, root=None):
        # The overlay's upper layer, which outlasts a power cut. It does not show what the host has mounted.
        self.root = Path(root or host.directory / "upper")
        self.step = self.pid = None
        self.passed = set()
        command = [sys.executable, "-IS", __file__, self.root, host.cgroup, *steps]
        self._watcher = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, process_group=0
        )
        assert self._watcher.stdout.readline() == b"armed\n"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._watcher.stdin.close()
        self._watcher.wait()
        self._watcher.stdout.close()

    def sprung(self, timeout):
        """The step at which the agent is frozen, or None if it has come to none in that time."""
        output = self._watcher.stdout
        while not self.step and select.select([output], [], [], timeout)[0]:
            line = output.readline().decode().split()
            assert line, "the trap's watcher has died"
            self.passed.add(line[0])
            if line[1:]:
                self.step, self.pid = line[0], int(line[1])
        return self.step

    def let_go(self):
        os.kill(self.pid, signal.SIGCONT)


def read_step(root):
    """The step that the files under `root` show, by its name in steps.py."""
    journal = _json(root / STATE_DIR / "journal.json")
    if attempt := journal.get("attempt"):
        return _leg(root, attempt)
    status = _json(root / STATE_DIR / "report.json").get("status", {})
    outcome, order = journal.get("outcome") or {}, status.get("order") or {}
    if outcome.get("id", 0) >= order.get("id", 0) and outcome != order:
        # Only the journal knows yet how it ended.
        return {"Succeeded": "Idle", "RolledBack": "RolledBack"}.get(outcome["outcome"])
    if order.get("outcome") == "Accepted":
        return "Prepared+accepted"
    phase = status.get("phase")
    if phase == "Staging":
        partial = (root / BIN_DIR / ".k0s-agent").glob("*.partial")
        return phase if any(path.stat().st_size for path in partial) else None
    return None if phase in ("Idle", "RolledBack") else phase


def _leg(root, attempt):
    leg, back = attempt.get("leg", "Check"), bool(attempt.get("failure"))
    if leg == "Stranded":
        return leg
    if leg == "Stop" and attempt.get("staged"):
        is_old = (root / BIN_DIR / "k0s").samefile(root / attempt["before"]["kept"]["binary"].lstrip("/"))
        leg += "+swapped" * (is_old == back)
    if leg in ("Stop", "Start", "Verify") and attempt["step"].get("restart") and not back:
        return f"{leg}+restart"
    if leg == "Verify" and attempt.get("rebooted") and not back:
        return "Verify+rebooted"
    if leg == "Restore":
        stamp = attempt["backup"].rpartition("k0s_backup_")[2].removesuffix(".tar.gz")
        # k0s's data directory lies beside the overlay.
        leg += "+swapped" * (root.parent / f"data/etcd.replaced-{stamp}/member").exists()
    return f"back/{leg}" if back else leg


def _json(path):
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}


def find_agent(cgroup):
    """The daemon's pid on this machine."""
    found = {}
    for listing in cgroup.rglob("cgroup.procs"):
        for pid in listing.read_text().split():
            if _is_agent(pid):
                found[int(pid)] = int(_stat(f"/proc/{pid}/stat")[1])
    # Between fork and exec its child looks the same.
    return next((pid for pid, parent in found.items() if parent not in found), None)


def _is_agent(pid):
    with contextlib.suppress(OSError):
        words = Path(f"/proc/{pid}/cmdline").read_bytes()
        return b"python" in words.partition(b"\0")[0] and words.endswith(b"k0s-agent\0run\0")
    return False


def _stat(path):
    return Path(path).read_text().rpartition(") ")[2].split()


def freeze(pid):
    os.kill(pid, signal.SIGSTOP)
    # A thread in vfork or in fsync stops late, but takes no further step.
    for _ in range(200):
        with contextlib.suppress(FileNotFoundError):
            if all(_stat(task / "stat")[0] in "TD" for task in Path(f"/proc/{pid}/task").iterdir()):
                return
        time.sleep(0.005)


def _watch(root, cgroup, steps):
    libc = ctypes.CDLL(None, use_errno=True)
    events = libc.inotify_init()
    for folder in (STATE_DIR, BIN_DIR):
        # A file is created well before it is renamed, which leaves time to look for the agent.
        if libc.inotify_add_watch(events, bytes(root / folder), _IN_CREATE | _IN_MOVED_TO) < 0:
            sys.exit(f"cannot watch {root / folder}: {os.strerror(ctypes.get_errno())}")
    with contextlib.suppress(PermissionError):
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    print("armed", flush=True)
    agent = last = None
    while sys.stdin not in select.select([events, sys.stdin], [], [])[0]:
        os.read(events, 1 << 16)
        # The host may lose its power, or a file be renamed, under any of these reads.
        with contextlib.suppress(OSError):
            agent = agent if _is_agent(agent) else find_agent(cgroup)
            step = read_step(root)
            if agent and step in steps:
                freeze(agent)
                if (step := read_step(root)) in steps:
                    print(step, agent, flush=True)
                    return
                os.kill(agent, signal.SIGCONT)
            if step and step != last:
                print(last := step, flush=True)


if __name__ == "__main__":
    _watch(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
