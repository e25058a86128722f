"""The systemd unit, directories under a user's races, and text from the cluster in logs and hooks."""

import configparser
import logging
import os

import pytest

from agent.api.directory import Directory
from agent.api.host import DirectorySet
from agent.api.masking import mask
from agent.host import hooks
from agent.host.files.directories import provide
from agent.runtime import supervision
from agent.runtime.config import Config

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="it makes root's directories and hooks")


def test_the_service_keeps_its_confinement(pytestconfig):
    unit = configparser.ConfigParser(interpolation=None)
    unit.optionxform = str
    unit.read(pytestconfig.rootpath / "systemd/k0s-agent.service")
    service = {key: set(value.replace("\\", "").split()) for key, value in unit["Service"].items()}

    assert {name.removeprefix("CAP_") for name in service["CapabilityBoundingSet"]} == {
        *("CHOWN", "DAC_OVERRIDE", "DAC_READ_SEARCH", "FOWNER", "FSETID", "SETFCAP", "SYS_RESOURCE"),
        *("SYS_PTRACE", "KILL", "NET_BIND_SERVICE", "SYS_ADMIN", "NET_ADMIN", "NET_RAW", "SETUID", "SETGID"),
        "AUDIT_WRITE",
    }
    denied = "~@clock @cpu-emulation @debug @module @obsolete @raw-io @reboot @swap"
    assert (unit["Service"]["SystemCallFilter"], service["SystemCallErrorNumber"]) == (denied, {"EPERM"})
    assert service["RestrictAddressFamilies"] == {"AF_UNIX", "AF_INET", "AF_INET6", "AF_NETLINK"}
    assert [service[key] for key in ("RestrictNamespaces", "RestrictRealtime", "LockPersonality")] == [
        {"yes"}
    ] * 3
    assert not {"NoNewPrivileges", "RestrictSUIDSGID", "MemoryDenyWriteExecute"} & service.keys()


@pytest.fixture
def allowed(tmp_path, monkeypatch):
    monkeypatch.setattr(hooks, "HOOKS_DIR", tmp_path / "hooks.d")
    monkeypatch.setattr(hooks, "HOOK_OUTPUT_DIR", tmp_path / "hook-output")
    (tmp_path / "srv").mkdir()
    return tmp_path / "srv"


def make(allowed, path, upgrade="k0s", **fields):
    wanted = DirectorySet(upgrade, "hash", (Directory(str(path), **fields),))
    return provide(wanted, Config(allowed_directories=(str(allowed),)))


class Racer:
    """Acts once, just before the agent's nth call to the file system."""

    def __init__(self, monkeypatch, nth, act):
        self.left, self._act = nth, act
        for name in ("open", "lstat", "mkdir", "rmdir", "listdir", "fchown", "fchmod", "fsync", "rename"):
            monkeypatch.setattr(os, name, self._before(getattr(os, name)))

    def _before(self, call):
        def raced(*args, **options):
            self.left -= 1
            if self.left == -1:
                self._act()
            return call(*args, **options)

        return raced


@as_root
@pytest.mark.parametrize("swapped", ["theirs", "theirs/*", "theirs/a/*"])
def test_a_symlink_swapped_in_at_any_moment_leads_nowhere(allowed, tmp_path, swapped):
    outside = tmp_path / "outside"
    (outside / "a").mkdir(parents=True)

    def state():
        found = (outside, *outside.rglob("*"))
        return [(path, path.stat().st_mode, path.stat().st_uid) for path in found]

    before, swaps = state(), []
    for nth in range(1000):
        home = allowed / str(nth)
        (home / "theirs").mkdir(parents=True)

        def swap(home=home):
            for path in list(home.glob(swapped)):
                path.rename(home / "moved")
                path.symlink_to(outside)
                swaps.append(path)

        with pytest.MonkeyPatch.context() as patch:
            racer = Racer(patch, nth, swap)
            make(allowed, home / "theirs/a/b", mode="0777", owner="1234")
        assert state() == before
        if racer.left >= 0:
            break
    assert racer.left >= 0 and len(swaps) > 5


@as_root
def test_shell_syntax_reaches_a_hook_as_text(allowed, tmp_path):
    hook = hooks.HOOKS_DIR / "before-prepare/note"
    for folder in (hooks.HOOKS_DIR, hook.parent):
        folder.mkdir(0o755)
    hook.write_text(
        f'#!/bin/sh\nprintf %s "$#|$K0S_AGENT_UPGRADE|$K0S_AGENT_DIRECTORIES" > {tmp_path}/seen\n'
    )
    hook.chmod(0o755)
    name = "$(echo a) `echo b`; 'c' \"d\" *"

    assert make(allowed, allowed / name, upgrade=name).ready
    assert (tmp_path / "seen").read_text() == f"0|{name}|{allowed / name}"
    assert os.listdir(allowed) == [name]
    # It would pass for two directories in the hook's list.
    assert "not a plain absolute path" in make(allowed, allowed / "a\n/etc").finding


def test_text_neither_forges_a_log_line_nor_steers_a_terminal(capsys, monkeypatch):
    root = logging.getLogger()
    monkeypatch.setattr(root, "handlers", [])
    monkeypatch.setattr(root, "level", root.level)
    supervision.start_logging()
    text = "é\n2030-01-01T00:00:00Z INFO forged\r\x1b[2J\u202e"

    root.warning("w1: %s", text)
    root.error("failed", exc_info=ValueError(text))

    first, second, *trace = capsys.readouterr().err.splitlines()
    assert first.endswith(r"WARNING w1: é\n2030-01-01T00:00:00Z INFO forged\r\x1b[2J\u202e")
    assert second.endswith("ERROR failed")
    assert trace and all(line.startswith("  ") and line.isprintable() for line in trace)


@pytest.mark.parametrize("name", ["X-Amz-Signature", "X-Goog-Credential", "Signature", "sig", "jwt", "token"])
def test_what_signs_a_url_is_masked(name):
    assert mask(f"GET https://mirror/k0s?a=1&{name}=s3cr%2Bt&b=2") == "GET https://mirror/k0s?***"
