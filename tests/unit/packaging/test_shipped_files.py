"""The examples, the workflows and the scripts: they parse, and name what the build makes."""

import re
import subprocess
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from agent import __version__

CHECKOUT = Path(__file__).parents[3]
PACKAGING = CHECKOUT / "packaging"
SCRIPTS = sorted([*PACKAGING.glob("*/*.sh"), *PACKAGING.glob("alpine/*"), *CHECKOUT.glob("agent/**/*.sh")])


def load(path):
    return YAML(typ="safe", pure=True).load(path)


def assert_is_shell(text):
    assert subprocess.run(["sh", "-n"], input=text, text=True).returncode == 0


@pytest.mark.parametrize("path", SCRIPTS, ids=lambda path: path.name)
def test_scripts_parse_and_never_name_k0ss_service(path):
    assert_is_shell(path.read_text())
    assert not re.search("k0s(controller|worker)", path.read_text())


@pytest.mark.parametrize("path", [*sorted(PACKAGING.glob("examples/*")), PACKAGING / "alpine/APKBUILD"])
def test_they_name_this_version(path):
    assert set(re.findall(r"(?:version[=:] ?|pkgver=|k0s-agent[ -])(\d+\.\d+\.\w+)", path.read_text())) == {
        __version__
    }


def test_cloud_init():
    path = PACKAGING / "examples/cloud-init.yaml"

    assert path.read_text().startswith("#cloud-config\n")
    (script,) = load(path)["runcmd"]
    assert_is_shell(script)


def test_ansible_needs_no_collection():
    (play,) = load(PACKAGING / "examples/ansible.yaml")

    modules = [key for task in play["tasks"] for key in task if key not in ("name", "when")]
    assert modules == [f"ansible.builtin.{name}" for name in ("file", "copy", "apt", "dnf", "service")]


def test_k0sctl_uses_a_hook_and_no_files_and_nothing_that_k0sctl_would_expand():
    path = PACKAGING / "examples/k0sctl.yaml"

    assert "$" not in path.read_text()
    for host in load(path)["spec"]["hosts"]:
        assert "files" not in host
        (script,) = host["hooks"]["apply"]["after"]
        assert_is_shell(script)


def test_a_release_is_published_only_after_ci_run_has_passed():
    ci, release = (load(CHECKOUT / f".github/workflows/{name}.yaml")["jobs"] for name in ("ci", "release"))

    assert {"run": ".ci/run"} in ci["test"]["steps"]
    assert release["test"] == {"uses": "./.github/workflows/ci.yaml"}
    assert release["publish"]["needs"] == ["test", "build"]
