"""The agent installs outside the checkout, from a wheel and from a git URL. This uses pip's index."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from agent import __version__

UPGRADE = """\
apiVersion: k0s-agent.dev/v1alpha1
kind: Upgrade
metadata: {name: k0s}
spec: {version: 1.34.3+k0s.0}
"""
SOURCES = (
    "pyproject.toml",
    "README.md",
    "LICENSE",
    ".gitignore",
    "agent",
    "systemd",
    "openrc",
    "packaging/crds",
)
EVERY_MODULE = """
import agent, importlib, pkgutil
for module in pkgutil.walk_packages(agent.__path__, "agent."):
    importlib.import_module(module.name)
print(agent.__path__[0])
"""
COMMANDS_THAT_CANNOT_LOAD = """
import agent.cli, importlib, pkgutil
for module in pkgutil.walk_packages(agent.cli.__path__, "agent.cli."):
    try:
        importlib.import_module(module.name)
    except ModuleNotFoundError:
        print(module.name)
"""


def run(*words, cwd, input=None):
    env = {key: value for key, value in os.environ.items() if not key.startswith(("PYTHON", "GIT_"))}
    done = subprocess.run(words, cwd=cwd, env=env, input=input, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(checkout, folder):
    # By way of the source distribution, so that it is tested too.
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder / "dist", checkout, cwd=folder)
    return next((folder / "dist").glob("*.whl")).as_uri()


def git_url(checkout, folder):
    """A repository of the work tree as it is, committed or not."""
    repository = folder / "repository"
    repository.mkdir()
    for name in SOURCES:
        copy = shutil.copytree if (checkout / name).is_dir() else shutil.copy
        copy(checkout / name, repository / name)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false")
    for words in (("init",), ("add", "."), (*author, "commit", "-m", "Everything")):
        run("git", *words, cwd=repository)
    # Older pips refuse a URL with no host in a requirement that has extras.
    return f"git+file://localhost{repository}"


@pytest.fixture(scope="module", params=[wheel, git_url])
def venv(request, pytestconfig, tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    source = request.param(pytestconfig.rootpath, folder)
    run(sys.executable, "-m", "venv", folder / "venv", cwd=folder)
    run(folder / "venv/bin/pip", "install", "--no-compile", f"k0s-agent[daemon] @ {source}", cwd=folder)
    return (folder / "venv").resolve()


@pytest.mark.parametrize("command", ["agentctl", "k0s-agent"])
def test_both_commands_run_from_another_folder(venv, tmp_path, command):
    assert run(venv / "bin" / command, "--version", cwd=tmp_path) == f"{command} {__version__}\n"


def test_every_module_imports_with_the_declared_dependencies_alone(venv, tmp_path):
    assert run(venv / "bin/python", "-c", EVERY_MODULE, cwd=tmp_path).startswith(str(venv))


def test_validate_works(venv, tmp_path):
    printed = run(venv / "bin/agentctl", "validate", "-", "-o", "json", cwd=tmp_path, input=UPGRADE)

    assert json.loads(printed)["spec"]["version"] == "v1.34.3+k0s.0"


def test_the_crds_are_included(venv, tmp_path):
    printed = run(venv / "bin/k0s-agent", "crds", cwd=tmp_path)
    shipped = sorted(venv.glob("lib/*/site-packages/agent/data/crds/*.yaml"))

    assert [path.stem for path in shipped] == ["freezes", "hosts", "upgrades"]
    for path in shipped:
        assert f"name: {path.stem}.k0s-agent.dev" in path.read_text()
        assert f"name: {path.stem}.k0s-agent.dev" in printed


@pytest.mark.parametrize(
    ("init", "path"),
    [("systemd", "etc/systemd/system/k0s-agent.service"), ("openrc", "etc/init.d/k0s-agent")],
)
def test_the_service_files_are_included(venv, tmp_path, init, path):
    run(venv / "bin/k0s-agent", "install", "--root", tmp_path, "--init", init, cwd=tmp_path)

    assert f"={venv}/bin/k0s-agent" in (tmp_path / path).read_text()


def test_the_script_for_hosts_is_included(venv):
    assert list(venv.glob("lib/*/site-packages/agent/cli/install/host.sh"))


def test_a_workstation_gets_every_cluster_command_and_cannot_become_a_host(pytestconfig, tmp_path):
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    run("venv/bin/pip", "install", "--no-compile", wheel(pytestconfig.rootpath, tmp_path), cwd=tmp_path)

    assert run("venv/bin/python", "-c", COMMANDS_THAT_CANNOT_LOAD, cwd=tmp_path) == "agent.cli.host.check\n"
    for command in (["agentctl", "check"], ["k0s-agent", "install", "--root=.", "--init=systemd"]):
        done = subprocess.run([f"venv/bin/{command[0]}", *command[1:]], cwd=tmp_path, capture_output=True)
        assert done.returncode == 1 and b"cryptography" in done.stderr and b"[daemon]" in done.stderr
    assert not (tmp_path / "etc").exists()
