"""Jobs, with real children. The task is a backup, by a shell script that stands for k0s."""

import contextlib
import hashlib
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import msgspec
import psutil
import pytest

from agent.api.errors import AgentError, BadInput
from agent.api.host import Source
from agent.host import children
from agent.host.children import RunningTask
from agent.host.decide.jobs import Job
from agent.host.downloads.names import staged_file
from agent.host.state import tasks
from agent.host.state.values import Staged
from agent.runtime.config import Config
from agent.runtime.files import sha256_of
from tests.unit.host.kit import INSTALL

PATIENCE = 60
DAEMON = """
import sys, msgspec
from agent.host import children
from agent.host.state import tasks
children.RunningTask(msgspec.json.decode(sys.argv[1], type=tasks.Task), str, lambda: None)
sys.stdin.read()
"""


@pytest.fixture
def backup(tmp_path, monkeypatch):
    """Gives the task for a k0s that runs this script. Children keep their backups under tmp_path."""
    (tmp_path / "sitecustomize.py").write_text(
        "import pathlib, agent.runtime.paths\n"
        f"agent.runtime.paths.BACKUPS_DIR = pathlib.Path({str(tmp_path / 'backups')!r})\n"
    )
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))

    def backup(script):
        binary = tmp_path / "k0s"
        binary.write_text(f"#!/bin/sh\ncd {tmp_path}\n{script}\n")
        binary.chmod(0o755)
        return tasks.TakeBackup(msgspec.structs.replace(INSTALL, binary=str(binary)))

    return backup


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def result_of(task, kind):
    woken = threading.Event()
    job = RunningTask(task, kind, woken.set)
    assert woken.wait(PATIENCE)
    return job.result()


def hanging(backup):
    return backup("echo $$ > pid.new; mv pid.new pid; exec sleep 120")


def child_and_grandchild(folder):
    until((folder / "pid").exists)
    grandchild = psutil.Process(int((folder / "pid").read_text()))
    return grandchild.parent(), grandchild


def dead(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_a_result_wakes_the_loop_and_is_not_disturbed_by_what_k0s_prints(backup, tmp_path):
    task = backup(
        "echo chatter; touch etcd-snapshot.db; tar czf backups/k0s_backup_1.tar.gz etcd-snapshot.db"
    )
    assert result_of(task, str) == str(tmp_path / "backups/k0s_backup_1.tar.gz")


def test_an_error_keeps_its_cause_and_remedy(backup):
    error = result_of(backup("echo 'no etcd' >&2; exit 1"), str)
    assert type(error) is AgentError
    assert error.cause.startswith("`k0s backup` failed") and "no etcd" in error.cause
    assert error.remedy.startswith("Check that k0s runs")


@pytest.mark.usefixtures("backup")
def test_bad_input_stays_bad_input(tmp_path):
    source = Source(f"file://{tmp_path}/k0s", "a" * 64)
    config = Config(allowed_urls=(f"file://{tmp_path}/mirror/",))
    error = result_of(tasks.Stage(source, "v1.34.3+k0s.0", str(tmp_path / "k0s"), config), Staged)
    assert type(error) is BadInput


def test_a_child_that_cannot_be_started_is_an_error_at_once(backup, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/nonexistent/python")
    assert (
        RunningTask(backup(""), str, lambda: None).result().cause.startswith("cannot start a child process")
    )


def test_a_kill_takes_the_whole_tree(backup, tmp_path):
    job = RunningTask(hanging(backup), str, lambda: None)
    try:
        family = child_and_grandchild(tmp_path)
        assert job.result() is None
    finally:
        job.kill()
    until(lambda: all(map(dead, family)))
    assert type(until(job.result)) is AgentError
    job.kill()


def test_a_child_that_dies_is_an_error(backup):
    assert result_of(backup("kill -9 $PPID"), str).cause == "a child process ended with status -9"


def test_the_whole_tree_dies_with_the_daemon(backup, tmp_path):
    task = msgspec.json.encode(hanging(backup)).decode()
    with subprocess.Popen([sys.executable, "-c", DAEMON, task], stdin=subprocess.PIPE) as daemon:
        try:
            family = child_and_grandchild(tmp_path)
        finally:
            daemon.kill()
    until(lambda: all(map(dead, family)))


@pytest.fixture
def stage(backup, tmp_path):
    """Stages a k0s that is in place already, with a child standing by. Gives the result, and that child."""
    script = f"""#!/bin/sh\necho $PPID > {tmp_path}/pid\necho '{{"k0s": "v1.34.3+k0s.0"}}'\n""".encode()
    source = Source(f"file://{tmp_path}/absent", hashlib.sha256(script).hexdigest())
    path = staged_file(tmp_path / "k0s", source.sha256)
    path.parent.mkdir(0o755)
    path.write_bytes(script)
    path.chmod(0o755)
    os.utime(path, (1, 1))

    def stage(version="v1.34.3+k0s.0"):
        result = result_of(tasks.Stage(source, version, str(tmp_path / "k0s"), Config()), Staged)
        return result, int((tmp_path / "pid").read_text())

    children.standby.want(True)
    yield stage
    children.standby.want(False)


def test_a_child_stands_by_for_the_next_task_until_it_is_not_wanted(stage):
    (first, child), again = stage(), stage()
    assert isinstance(first, Staged) and again == (first, child)
    children.standby.want(False)
    until(lambda: not psutil.pid_exists(child))
    assert not psutil.pid_exists(stage()[1])


def test_a_child_that_died_standing_by_is_replaced(stage):
    first, child = stage()
    process = psutil.Process(child)
    process.kill()
    until(lambda: os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT))
    assert stage()[0] == first


def test_a_child_is_not_kept_after_an_error_nor_for_ever(stage, monkeypatch):
    monkeypatch.setattr(children, "MOST_TASKS", 2)
    (_, child), (_, same) = stage(), stage()
    assert child == same and not psutil.pid_exists(child)
    error, child = stage("v1.35.0+k0s.0")
    assert type(error) is BadInput and not psutil.pid_exists(child)


def test_other_work_gets_a_child_of_its_own(stage, backup, tmp_path):
    _, child = stage()
    result_of(backup("echo $PPID > pid; touch backups/k0s_backup_1.tar.gz"), str)
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))
    assert stage()[1] == child


def test_the_daemon_need_not_hash_what_a_child_has(stage, monkeypatch):
    staged, _ = stage()
    monkeypatch.delattr(hashlib, "file_digest")
    assert sha256_of(staged.path) == staged.sha256


def test_a_background_job_gives_its_result_once_and_runs_again_only_when_it_is_due(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(children.__file__).parents[2]))
    binary, woken = tmp_path / "k0s", threading.Event()
    binary.write_text("""#!/bin/sh\necho '{"k0s": "v1.34.3+k0s.0"}'""")
    binary.chmod(0o755)
    job, task = children.BackgroundJob(Job("read", period=3600), woken.set), tasks.ReadComponents(str(binary))

    found = job.poll(task)
    assert (found, job.running, woken.wait(PATIENCE)) == (None, True, True)
    assert job.poll(None).k0s == "v1.34.3+k0s.0"
    assert (job.poll(task), job.running) == (None, False)

    job.reset()
    assert (job.poll(task), job.running) == (None, True)
    job.reset()
