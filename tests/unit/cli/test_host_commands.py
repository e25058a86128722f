"""`inspect` and `check`."""

import hashlib
import json
from pathlib import Path

import pytest

from agent.api.host import Finding, Result
from agent.cli.host import check
from agent.host.state.tasks import Preflight
from agent.k0s.discovery import find_install

NEW = "v1.34.3+k0s.0"


def install_k0s(root, command):
    unit = root / "etc/systemd/system" / f"k0s{command.split()[1]}.service"
    unit.parent.mkdir(parents=True)
    unit.write_text(f"[Service]\nExecStart={command}\n")
    (root / "etc/hostname").write_text("Ctl-1\n")


def test_inspect_has_the_keys_of_the_contract(agentctl, tmp_path):
    install_k0s(tmp_path, "/opt/bin/k0s controller -c /srv/k0s.yaml --data-dir /srv/k0s --enable-worker=true")

    assert agentctl("inspect", "--root", tmp_path, "-o", "json").json() == {
        "init": "systemd",
        "service": "k0scontroller",
        "role": "controller+worker",
        "binary": "/opt/bin/k0s",
        "args": ["controller", "-c", "/srv/k0s.yaml", "--data-dir", "/srv/k0s", "--enable-worker=true"],
        "dataDir": "/srv/k0s",
        "configFile": "/srv/k0s.yaml",
        "nodeName": "ctl-1",
        "hostname": "Ctl-1",
        "name": "ctl-1",
        "warnings": [],
    }


@pytest.mark.parametrize("output", ["text", "json"])
def test_inspect_masks_a_positional_token(agentctl, tmp_path, output):
    install_k0s(tmp_path, "/opt/bin/k0s worker --profile edge hunter2")

    out = agentctl("inspect", "--root", tmp_path, "-o", output).out

    assert "edge" in out and "hunter2" not in out


def test_inspect_says_when_there_is_no_k0s_or_no_root(agentctl, tmp_path):
    assert "k0scontroller" in agentctl("inspect", "--root", tmp_path).err
    assert agentctl("inspect", "--root", tmp_path / "missing").status == 2


@pytest.mark.parametrize(("result", "status"), [("Pass", 0), ("Warn", 0), ("Deferred", 0), ("Fail", 1)])
def test_only_a_failed_check_fails(agentctl, tmp_path, monkeypatch, result, status):
    install_k0s(tmp_path, f"{tmp_path}/k0s worker")
    asked = []
    found = Preflight((Finding("disk", Result(result), "10 MiB free", "Free some space."),))
    monkeypatch.setattr(check, "find_install", lambda: find_install(tmp_path))
    monkeypatch.setattr(check, "preflight", lambda subject: asked.append(subject) or found)

    done = agentctl("check", "--version", NEW[1:])

    assert (done.status, asked[0].version, asked[0].staged) == (status, NEW, None)
    assert done.out.splitlines()[:2] == [f"{result:<8}  disk  10 MiB free", f"{'':<16}Free some space."]
    assert agentctl("check", "-o", "json").json()["ok"] is (status == 0)


def stage(folder, version, name="k0s-{}"):
    said = json.dumps({"k0s": version, "kubernetes": "1.34.3"})
    text = f"#!/bin/sh\n: > {folder}/ran\necho '{said}'\n"
    path = folder / ".k0s-agent" / name.format(hashlib.sha256(text.encode()).hexdigest())
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


def test_check_finds_the_staged_binary_of_that_version(tmp_path):
    stage(tmp_path, "v1.34.2+k0s.0")
    wanted = stage(tmp_path, NEW)

    assert Path(check.find_staged(tmp_path / "k0s", NEW).path) == wanted
    assert check.find_staged(tmp_path / "k0s", "v1.35.0+k0s.0") is None


@pytest.mark.parametrize("name", ["k0s-{}.partial", "k0s-" + "0" * 64, "k0s.previous"])
def test_check_never_runs_a_file_that_was_not_verified(tmp_path, name):
    stage(tmp_path, NEW, name)

    assert check.find_staged(tmp_path / "k0s", NEW) is None
    assert not (tmp_path / "ran").exists()
