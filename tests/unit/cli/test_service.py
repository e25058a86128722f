"""`k0s-agent`: the installer, the service files, and the CRDs. No real init system is ever called."""

import configparser
import os
import stat
import subprocess
import sys

import pytest

from agent import __version__
from agent.api.schema import crds
from agent.cli.service import main
from agent.runtime.documents import load_documents

UNIT, SCRIPT = "etc/systemd/system/k0s-agent.service", "etc/init.d/k0s-agent"


def executable(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


@pytest.fixture(autouse=True)
def real(tmp_path, monkeypatch):
    """The executable, run through a symlink on a PATH that holds only recording stand-ins."""
    for name in ("systemctl", "rc-update", "rc-service"):
        executable(tmp_path / "bin" / name, f'echo {name} "$@" >> {tmp_path}/calls')
    real = executable(tmp_path / "venv/bin/k0s-agent")
    (tmp_path / "bin/k0s-agent").symlink_to(real)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(sys, "argv", ["k0s-agent"])
    return real


@pytest.mark.parametrize(
    ("sign", "path", "line", "mode", "calls"),
    [
        (
            "run/systemd/system",
            UNIT,
            "ExecStart={} run",
            0o644,
            ["systemctl daemon-reload", "systemctl enable k0s-agent", "systemctl restart k0s-agent"],
        ),
        (
            "run/openrc",
            SCRIPT,
            "command={}",
            0o755,
            ["rc-update add k0s-agent default", "rc-service k0s-agent restart"],
        ),
    ],
)
def test_install_serves_the_init_system_that_runs(machine, tmp_path, real, sign, path, line, mode, calls):
    (machine / sign).mkdir(parents=True)

    assert main(["install"]) == 0
    assert line.format(real) in (machine / path).read_text().splitlines()
    assert stat.S_IMODE((machine / path).stat().st_mode) == mode
    assert (tmp_path / "calls").read_text().splitlines() == calls


def test_under_a_root_it_only_writes_the_file(tmp_path):
    assert main(["install", "--root", str(tmp_path), "--init", "openrc"]) == 0
    assert subprocess.run(["/bin/sh", "-n", tmp_path / SCRIPT]).returncode == 0
    assert not (tmp_path / "calls").exists()


def test_with_no_init_system_it_says_so(capsys):
    assert main(["install"]) == 1
    assert "neither systemd nor OpenRC" in capsys.readouterr().err


def test_a_failed_start_points_to_the_log(tmp_path, capsys):
    executable(tmp_path / "bin/systemctl", '[ "$1" != restart ]')

    assert main(["install", "--init", "systemd"]) == 1
    assert "`systemctl restart k0s-agent` exited with 1. See `journalctl" in capsys.readouterr().err


def test_a_path_that_a_service_file_would_expand_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(executable(tmp_path / "100% mine/k0s-agent"))])

    assert main(["install", "--root", str(tmp_path), "--init", "systemd"]) == 2
    assert not (tmp_path / UNIT).exists()


def test_the_unit_always_restarts_needs_no_k0s_and_shares_the_hosts_mounts(pytestconfig):
    unit = configparser.ConfigParser(interpolation=None)
    unit.optionxform = str
    unit.read(pytestconfig.rootpath / "systemd/k0s-agent.service")

    assert (unit["Service"]["Restart"], unit["Unit"]["StartLimitIntervalSec"]) == ("always", "0")
    assert not {"Requires", "BindsTo", "PartOf", "Wants"} & set(unit["Unit"])
    assert not [
        key for key in unit["Service"] if key.startswith(("Protect", "Private")) or key.endswith("Paths")
    ]


def test_crds_prints_each_as_a_document(capsys):
    assert main(["crds"]) == 0
    assert load_documents(capsys.readouterr().out, "stdout") == crds()


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"k0s-agent {__version__}\n"


def test_a_missing_config_file_is_bad_input(tmp_path, capsys):
    assert main(["run", "--config", os.fspath(tmp_path / "missing.yaml")]) == 2
    assert "missing.yaml" in capsys.readouterr().err
