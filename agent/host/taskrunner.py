"""The child process of `agent.host.children`. It reads a task, performs it, prints the result, and repeats."""

import os
import queue
import sys
import threading
import time
from pathlib import Path

import httpcore
import msgspec

from agent.api.errors import AgentError, BadInput
from agent.host.children import Line, kill_tree
from agent.host.downloads.kept import stage_kept
from agent.host.downloads.staging import stage
from agent.host.downloads.urls import check_list_trusted
from agent.host.files.directories import provide
from agent.host.hooks import run_hooks
from agent.host.state import tasks
from agent.k0s.commands import components
from agent.k0s.discovery import find_install
from agent.runtime import paths
from agent.runtime.files import known_digests
from agent.runtime.supervision import start_logging

_Download = (
    tasks.Stage
    | tasks.StageKept
    | tasks.FetchBundle
    | tasks.ImportBundles
    | tasks.ListImages
    | tasks.GetImages
    | tasks.ReadReleases
    | tasks.ReadProven
)

_told_at = 0.0


def perform(task: tasks.Task) -> object:
    """Carry out one task in this child process, and return its result."""
    # Modules that are slow to load are imported only by the tasks that need them.
    if isinstance(task, _Download):
        return _download(task)
    match task:
        case tasks.CreateDirectories():
            return provide(task.wanted, task.config, Path(task.data_dir))
        case tasks.Check():
            from agent.host.checks.beforeswitch import check

            return check(task.subject, task.reserve)
        case tasks.CheckStep():
            from agent.host.checks.requested import check_step

            return check_step(task)
        case tasks.LastCheck():
            from agent.host.checks.beforeswitch import last_check

            return last_check(task.attempt, task.endpoints)
        case tasks.TakeBackup():
            from agent.host.files.datastore import back_up

            return str(back_up(task.install, paths.BACKUPS_DIR, task.migrates))
        case tasks.Notify():
            from agent.host.notify import send

            return send(task.url, task.notification, task.config.downloads)
        case tasks.Reboot():
            from agent.host.checks.reboot import reboot_if_safe

            return reboot_if_safe(task.attempt, task.endpoints)
        case tasks.ReadExpiries():
            from agent.host.health.certificates import expiries, issued, signed_by_custom_ca

            found = issued(task.install)
            return tasks.Expiries(expiries(task.install), found, signed_by_custom_ca(task.install, found))
        case tasks.Hooks():
            run_hooks(task.point, task.env, task.timeout)
            return task.point
        case tasks.RestoreBackup():
            from agent.host.files.datastore import restore

            return str(restore(task.install, Path(task.backup)))
        case tasks.PlanRollback():
            from agent.host.checks.beforeswitch import way_back

            return way_back(task.install or find_install(), task.last_good)
        case tasks.ReadComponents():
            return components(Path(task.binary))
        case tasks.ReadNetwork():
            from agent.host.health import network

            return network.read_network()


def _download(task: _Download) -> object:
    """Carry out a task that brings a binary, images or a list of releases onto the host."""
    match task:
        case tasks.Stage():
            check_list_trusted(task.release_list, task.config)
            return stage(task.source, task.version, Path(task.binary), task.config, _tell_progress, task.run)
        case tasks.StageKept():
            return stage_kept(Path(task.binary), task.running, task.version, task.sha256)
        case tasks.FetchBundle():
            from agent.host.downloads.bundles import fetch_bundle

            check_list_trusted(task.release_list, task.config, task.source.url)
            return fetch_bundle(task.source, task.install, task.config, _tell_progress, task.run)
        case tasks.ImportBundles():
            from agent.host.downloads.bundles import import_bundles

            return import_bundles(task.bundles, task.version, task.install, Path(task.k0s), task.running)
        case tasks.ListImages():
            from agent.host.downloads.images import list_images

            return list_images(task.install, task.binaries, task.target, task.config)
        case tasks.GetImages():
            from agent.host.downloads.images import endpoint_of, get_images

            return get_images(task.wanted, endpoint_of(task.install))
        case tasks.ReadReleases():
            from agent.host.downloads.releaselist import read_releases

            return read_releases(task.url, task.config)
        case tasks.ReadProven():
            from agent.host.downloads.releaselist import read_proven

            return read_proven(task.url, task.config)


def _tell_progress(done: int, total: int) -> None:
    """Report a download's progress to the daemon, at most twice a second."""
    global _told_at
    if time.monotonic() - _told_at >= 0.5:
        _told_at = time.monotonic()
        _say(Line(progress=(done, total)))


def _say(line: Line) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(line) + b"\n")
    sys.stdout.buffer.flush()


def _listen(asked: queue.SimpleQueue[bytes]) -> None:
    """Queue the tasks that arrive on stdin. EOF means that the daemon has died, so exit at once, even mid-task."""
    # Reading sys.stdin itself would hold its lock in this thread, and that would obstruct Python's shutdown.
    with open(sys.stdin.fileno(), "rb", closefd=False) as pipe:
        for line in pipe:
            asked.put(line)
    kill_tree(os.getpid())


def _answer(task: tasks.Task) -> Line:
    """Perform a task, and return the line that tells the daemon its result or its error."""
    try:
        result = msgspec.json.encode(perform(task))
    except AgentError as error:
        return Line(error=(error.cause, error.remedy), bad_input=isinstance(error, BadInput))
    except OSError as error:
        return Line(error=(str(error), "Check that file and its disk."))
    return Line(result=msgspec.Raw(result), digests=known_digests())


def main() -> None:
    start_logging()
    # Each read of a download passes through several layers of Python, so fewer, larger reads are much cheaper.
    httpcore.HTTP11Connection.READ_NUM_BYTES = 512 << 10
    asked: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(asked,), daemon=True).start()
    while True:
        task: tasks.Task = msgspec.json.decode(asked.get(), type=tasks.Task)
        _say(_answer(task))
        if isinstance(task, tasks.Check):
            from agent.host.checks.beforeswitch import warm_up

            threading.Thread(target=warm_up, args=(task.subject,), daemon=True).start()


if __name__ == "__main__":
    main()
