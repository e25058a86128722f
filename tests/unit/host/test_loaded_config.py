"""A worker is judged by the ConfigMap that its k0s loaded at start, though k0s may have saved a newer one since."""

import json
import os
import time
from types import SimpleNamespace

import pytest

from agent.api.host import Role, Step, Upkeep
from agent.host import work
from agent.host.files import loadedconfig
from agent.k0s.install import Install, Process
from agent.k0s.readers import PAUSE
from agent.k0s.workerconfig import NOT_SERVED_YET, derived, values_in
from agent.runtime import paths

K0S = Process(10, "boot", 1.0)
OLD, NEW = ({PAUSE: json.dumps({"image": "pause", "version": version})} for version in "12")


class Worker:
    def __init__(self, folder):
        self.file = folder / "worker-profile.yaml"
        self.install = Install(
            "systemd", "k0sworker", Role.WORKER, "k0s", ("worker",), str(folder), None, "w", "w"
        )

    def saves(self, data, after=0):
        self.file.write_text(json.dumps({"name": "default", "data": data}))
        os.utime(self.file, (time.time() + after,) * 2)

    def has(self, values, k0s=K0S):
        running = SimpleNamespace(install=self.install, process=k0s, version="", upkeep=Upkeep())
        return work.in_effect(Step("hash", "k0s", 1, profiles={"default": values}), running, switched=False)


def pause_of(data):
    return derived(values_in(data), [PAUSE])


@pytest.fixture
def worker(tmp_path, monkeypatch):
    for name in ("LOADED_CONFIG_FILE", "CONTAINERD_CONFIG", "DROP_INS_DIR"):
        monkeypatch.setattr(paths, name, tmp_path / name)
    monkeypatch.setattr(loadedconfig, "_latest", None)
    monkeypatch.setattr(loadedconfig, "child", lambda install, k0s, name: k0s)
    monkeypatch.setattr(loadedconfig, "start_time", lambda process: time.time())
    return Worker(tmp_path)


def test_a_newer_file_counts_only_after_k0s_restarts_even_if_the_agent_does(worker, monkeypatch):
    worker.saves(OLD)
    assert worker.has(pause_of(OLD)) and not worker.has(NOT_SERVED_YET)

    worker.saves(NEW)
    monkeypatch.setattr(loadedconfig, "_latest", None)

    assert not worker.has(pause_of(NEW))
    assert worker.has(pause_of(NEW), Process(11, "boot", 2.0))


def test_a_file_that_changed_before_the_agent_first_looked_proves_nothing(worker):
    worker.saves(NEW, after=3600)

    assert not worker.has(pause_of(NEW))


@pytest.mark.parametrize(
    ("line", "spared"), [('sandbox_image = "mine"', True), ('# sandbox = "mine"', False)]
)
def test_a_host_that_sets_its_own_pause_image_does_not_restart_for_k0s_s(worker, line, spared):
    paths.DROP_INS_DIR.mkdir()
    (paths.DROP_INS_DIR / "site.toml").write_text(f"[plugins]\n  {line}\n")
    worker.saves(OLD)

    assert worker.has(pause_of(NEW)) is spared
