"""Runs in the guest as `watcher.py PATTERN [LEG]`, and freezes the agent as it renames a file to that name.

The guest has one processor and this has real-time priority, so it runs before the agent's next call.
It prints `armed`, and later one line of JSON that says what the files hold, as the guest sees them.
"""

import ctypes
import fnmatch
import hashlib
import json
import os
import struct
import sys
from contextlib import suppress

BIN = "/usr/local/bin"
STAGING = f"{BIN}/.k0s-agent"
STATE = "/var/lib/k0s-agent"
JOURNAL = f"{STATE}/journal.json"
# Written to each disk and never synced, so a cut must lose it.
CANARY = "canary"
_FREEZE = "/sys/fs/cgroup/system.slice/k0s-agent.service/cgroup.freeze"
_IN_MOVED_TO, _IN_CREATE = 0x80, 0x100
_EVENT = struct.Struct("iIII")


def _write(path, text):
    with open(path, "w") as file:
        file.write(text)


def _leg():
    with suppress(FileNotFoundError), open(JOURNAL) as file:
        attempt = json.load(file).get("attempt")
        return attempt and "back/" * bool(attempt.get("failure")) + attempt.get("leg", "Check")
    return None


def _digests():
    """Of the files that a turn relies on. The others are on their way to such a name."""
    staged = os.listdir(STAGING) if os.path.isdir(STAGING) else []
    whole = [name for name in staged if not name.endswith((".partial", ".next", ".new"))]
    found = {}
    for path in (JOURNAL, f"{BIN}/k0s", *(f"{STAGING}/{name}" for name in whole)):
        with suppress(FileNotFoundError), open(path, "rb") as file:
            found[path] = hashlib.file_digest(file, "sha256").hexdigest()
    return found


def _renames():
    libc, folders = ctypes.CDLL(None), {}
    events = libc.inotify_init()

    def watch(folder):
        folders[libc.inotify_add_watch(events, folder.encode(), _IN_MOVED_TO | _IN_CREATE)] = folder

    for folder in (BIN, STAGING, STATE):
        watch(folder)
    print("armed", flush=True)
    while data := os.read(events, 1 << 16):
        while data:
            number, mask, _, size = _EVENT.unpack_from(data)
            name, data = data[_EVENT.size :][:size].rstrip(b"\0").decode(), data[_EVENT.size + size :]
            path = f"{folders.get(number)}/{name}"
            if path == STAGING:
                watch(path)
            elif mask & _IN_MOVED_TO:
                yield path


def main(pattern, leg=None):
    before = _digests()
    os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    for path in _renames():
        if not fnmatch.fnmatch(path, pattern):
            continue
        _write(_FREEZE, "1")
        files = _digests()
        if leg in (None, _leg()):
            for folder in (BIN, STATE):
                _write(f"{folder}/{CANARY}", "unsynced")
            print(json.dumps({"renamed": path, "replaced": before.get(path), "files": files}), flush=True)
            return
        before = files
        _write(_FREEZE, "0")


if __name__ == "__main__":
    main(*sys.argv[1:])
