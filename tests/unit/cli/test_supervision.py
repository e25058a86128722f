"""Notifications and logs, with and without systemd-python."""

import ctypes
import logging
import os
import re
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

from agent.runtime import paths, supervision
from agent.runtime.supervision import Supervisor, start_logging


def inherited():
    return subprocess.run(
        ["/bin/sh", "-c", 'printf %s "${NOTIFY_SOCKET-unset}"'], capture_output=True, text=True
    ).stdout


@pytest.mark.parametrize("abstract", [False, True])
def test_notifications_need_no_library(machine, monkeypatch, abstract):
    monkeypatch.setitem(sys.modules, "systemd.daemon", None)
    monkeypatch.setenv("NOTIFY_SOCKET", "@" * abstract + f"{machine}/notify")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind("\0" * abstract + f"{machine}/notify")
        listener.settimeout(5)

        supervisor = Supervisor()
        supervisor.ready()
        supervisor.status("waiting\nMAINPID=1")
        supervisor.status("waiting\nMAINPID=1")
        supervisor.alive()
        supervisor.stopping()

        received = [listener.recv(4096) for _ in range(4)]
    assert received == [b"READY=1", b"STATUS=waiting MAINPID=1", b"WATCHDOG=1", b"STOPPING=1"]
    assert inherited() == "unset"


def test_the_library_sees_the_address_and_children_do_not(monkeypatch):
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    sent = []
    library = SimpleNamespace(notify=lambda message: sent.append((message, getenv(b"NOTIFY_SOCKET"))))
    monkeypatch.setitem(sys.modules, "systemd.daemon", library)
    monkeypatch.setenv("NOTIFY_SOCKET", "@test")

    Supervisor().ready()

    assert (sent, inherited()) == ([("READY=1", b"@test")], "unset")


def test_a_missing_socket_is_logged_and_not_raised(machine, monkeypatch, caplog):
    monkeypatch.setenv("NOTIFY_SOCKET", f"{machine}/gone")

    Supervisor().alive()

    assert "cannot notify systemd" in caplog.text


@pytest.fixture
def own_logging(monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    level = logging.root.level
    yield
    logging.root.setLevel(level)


def test_stderr_gets_times_and_no_requests(own_logging, capfd, monkeypatch):
    monkeypatch.setenv("JOURNAL_STREAM", "0:0")

    start_logging()
    logging.getLogger("httpx").info("GET /api")
    logging.getLogger("agent").info("staging")

    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ INFO staging\n", capfd.readouterr().err)


def test_the_journal_is_used_when_stderr_is_its_stream(own_logging, capfd, monkeypatch):
    handler = logging.NullHandler()
    monkeypatch.setitem(sys.modules, "systemd.journal", SimpleNamespace(JournalHandler=lambda **_: handler))
    stream = os.fstat(sys.stderr.fileno())
    monkeypatch.setenv("JOURNAL_STREAM", f"{stream.st_dev}:{stream.st_ino}")

    start_logging()

    assert logging.root.handlers == [handler]


@pytest.mark.parametrize("ours", [True, False])
def test_the_log_that_openrc_keeps_is_bounded_and_no_other_file_is_touched(tmp_path, monkeypatch, ours):
    file = tmp_path / "agent.log"
    monkeypatch.setattr(paths, "LOG_FILE", file if ours else tmp_path / "other.log")
    monkeypatch.setattr(supervision, "LARGEST_LOG", 1000)
    with file.open("a") as stream:
        monkeypatch.setattr(sys, "stderr", stream)
        handler = supervision._stderr_handler()
        for number in range(100):
            handler.emit(logging.makeLogRecord({"msg": f"line {number}"}))

    kept = [path.read_text() for path in sorted(tmp_path.glob("agent.log*"), reverse=True)]
    numbers = [int(line.split()[-1]) for line in "".join(kept).splitlines()]
    assert numbers == list(range(100))[-len(numbers) :]
    assert (len(kept), max(map(len, kept)) < 1100) == ((2, True) if ours else (1, False))
