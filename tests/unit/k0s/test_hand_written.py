"""Services with names of their own, and commands that only a running k0s can tell."""

import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from agent.api.errors import AgentError
from agent.k0s import discovery
from agent.k0s.discovery import find_install, remember_command
from agent.k0s.init.service import ServiceState
from agent.k0s.init.tree import Tree
from agent.runtime import paths
from tests.lab.base import wait_for

UNITS, K0S = "etc/systemd/system", "/usr/local/bin/k0s"
OTHERS = {
    f"{UNITS}/k0s-agent.service": "[Service]\nExecStart=/usr/bin/k0s-agent run",
    f"{UNITS}/k0s-backup.service": f"[Service]\nExecStart={K0S} backup",
    f"{UNITS}/queue.service": "[Unit]\nAfter=k0s.service\n[Service]\nExecStart=/usr/bin/celery worker",
    f"{UNITS}/k0s-broken.service": b"\0",
}


def unit(command):
    return f"[Service]\nExecStart={command}\n"


@pytest.mark.parametrize(
    "files",
    [
        {f"{UNITS}/edge-node.service": unit(f"{K0S} worker")},
        {"lib/systemd/system/edge-node.service": unit("/opt/go"), "opt/go": f"#!/bin/sh\nexec {K0S} worker"},
        {
            f"{UNITS}/edge-node.service": unit(f"{K0S} worker"),
            f"{UNITS}/a.service": Path("edge-node.service"),
        },
        {
            f"{UNITS}/edge-node.service": unit(f"{K0S} worker"),
            f"{UNITS}/k0sworker.service": Path("/dev/null"),
        },
        {
            f"{UNITS}/edge-node.service": unit(f"{K0S} ${{ROLE}}"),
            f"{UNITS}/edge-.service.d/role.conf": "[Service]\nEnvironment=ROLE=worker",
        },
        {"etc/init.d/edge-node": f"#!/sbin/openrc-run\ncommand={K0S}\ncommand_args=worker"},
    ],
    ids=["unit", "wrapper", "alias", "usual-name-masked", "drop-in-by-prefix", "openrc"],
)
def test_a_service_is_found_by_what_it_runs(inspect, files):
    install = inspect(OTHERS | files)

    assert (install.service, install.binary, install.args) == ("edge-node", K0S, ("worker",))
    assert not install.warnings


def test_a_service_that_only_mentions_k0s_is_not_taken_for_it(inspect):
    with pytest.raises(AgentError, match="no other is seen to run k0s"):
        inspect(OTHERS)


def test_of_two_that_run_k0s_neither_is_guessed(inspect):
    with pytest.raises(AgentError, match="both installed, and neither is active or enabled"):
        inspect({f"{UNITS}/{name}.service": unit(f"{K0S} worker") for name in "ab"})


@pytest.fixture
def service(tmp_path, monkeypatch):
    """Takes tmp_path for the live host. Its k0s is a copy of the shell, and `worker` a script that waits."""
    monkeypatch.setattr(Tree, "live", True)
    monkeypatch.setattr(paths, "STATE_DIR", tmp_path)
    binary = shutil.copy("/bin/sh", tmp_path / "k0s")
    (tmp_path / "worker").write_text("read line")
    argv = [str(binary), "worker", "--kubelet-extra-args=--hostname-override=far", "--data-dir=data"]
    with subprocess.Popen(argv, cwd=tmp_path, stdin=subprocess.PIPE, env={"K0S_TOKEN": "hush"}) as k0s:
        wait_for("the exec", lambda: psutil.Process(k0s.pid).cmdline() == argv)
        found = SimpleNamespace(pid=k0s.pid, argv=argv, state=lambda: ServiceState(True, pid=found.pid))
        monkeypatch.setattr(discovery, "service_for", lambda *_: found)
        yield found


SCRIPT = (
    f'#!/bin/sh\naddress="$(vpnctl address)"\nexec {K0S} worker --kubelet-extra-args=--node-ip=${{address}}\n'
)
WRAPPED = {f"{UNITS}/k0sworker.service": unit("/opt/go"), "opt/go": SCRIPT}


@pytest.mark.parametrize(
    "files",
    [
        WRAPPED,
        {f"{UNITS}/edge.service": unit("/opt/go"), "opt/go": SCRIPT},
        WRAPPED | {"opt/go": '#!/bin/bash\neval "$(site env)"\nexec k0s worker'},
        WRAPPED | {"opt/go": "#!/usr/bin/python3\nimport site_launcher"},
        {f"{UNITS}/k0sworker.service": unit(f"/bin/nice {K0S} worker"), "bin/nice": b"\x7fELF"},
        {"etc/init.d/k0sworker": f'command={K0S}\ncommand_args="worker $(site flags)"'},
    ],
    ids=["flag", "own-name", "eval", "python", "nice", "openrc"],
)
def test_the_process_tells_what_the_files_cannot_and_it_is_known_while_k0s_is_down(
    inspect, service, tmp_path, files
):
    install = inspect(files)
    assert [install.binary, *install.args] == service.argv
    assert (install.node_name, install.data_dir) == ("far", f"{tmp_path}/data")
    assert "computes its command" in install.warnings[0]

    remember_command(install)
    service.pid = None

    assert find_install(tmp_path) == install
    kept = tmp_path / "command.json"
    assert kept.stat().st_mode & 0o777 == 0o600 and "hush" not in kept.read_text()


@pytest.mark.parametrize("kept", ["", "{", '{"service": 1}'])
def test_a_command_that_was_never_seen_is_not_guessed(inspect, service, kept):
    service.pid = None

    with pytest.raises(AgentError, match="cannot be followed") as raised:
        inspect(WRAPPED | {"command.json": kept})
    assert "start k0sworker" in raised.value.remedy


@pytest.mark.parametrize("command", ["/opt/gone.sh", "/opt/gone", "/bin/sh /opt/gone"])
def test_a_running_k0s_does_not_excuse_a_service_that_could_not_start_again(inspect, service, command):
    with pytest.raises(AgentError, match="/opt/gone"):
        inspect({f"{UNITS}/k0sworker.service": unit(command)})
