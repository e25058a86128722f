"""Jobs, with real children. The task is a backup, by a shell script that stands for k0s."""

import contextlib
import os
import subprocess
import sys
import threading
import time

import msgspec
import psutil
import pytest

from agent.api.errors import AgentError, BadInput
from agent.api.host import Source
from agent.config import Config
from agent.host import tasks
from agent.host.jobs import Job
from agent.host.stage import Staged
from tests.unit.host.kit import INSTALL

PATIENCE = 60
DAEMON = """
import sys, msgspec
from agent.host import jobs, tasks
jobs.Job(msgspec.json.decode(sys.argv[1], type=tasks.Task), str, lambda: None)
sys.stdin.read()
"""


@pytest.fixture
def backup(tmp_path, monkeypatch):
    """Gives the task for a k0s that runs this script. Children keep their backups under tmp_path."""
    (tmp_path / "sitecustomize.py").write_text(
        f"import pathlib, agent.paths\nagent.paths.BACKUPS_DIR = pathlib.Path({str(tmp_path / 'backups')!r})\n"
    )
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))

    def backup(script):
        binary = tmp_path / "k0s"
        binary.write_text(f"#!/bin/sh\ncd {tmp_path}\n{script}\n")
        binary.chmod(0o755)
        return tasks.Snapshot(msgspec.structs.replace(INSTALL, binary=str(binary)))

    return backup


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def result_of(task, kind):
    woken = threading.Event()
    job = Job(task, kind, woken.set)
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
    task = backup("echo chatter; touch backups/k0s_backup_1.tar.gz")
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
    assert Job(backup(""), str, lambda: None).result().cause.startswith("cannot start a child process")


def test_a_kill_takes_the_whole_tree(backup, tmp_path):
    job = Job(hanging(backup), str, lambda: None)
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
