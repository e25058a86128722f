import logging
import os
import pwd
import select
import signal
from pathlib import Path

import pytest

from agent.api.directory import Directory
from agent.api.host import DirectorySet, DirectoryStatus
from agent.host import hooks
from agent.host.files.directories import in_place, provide
from agent.runtime.config import Config
from agent.runtime.programs import read_stat
from tests.lab.base import wait_for

pytestmark = pytest.mark.usefixtures("as_root")


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(hooks, "HOOKS_DIR", tmp_path / "hooks.d")
    monkeypatch.setattr(hooks, "HOOK_OUTPUT_DIR", tmp_path / "hook-output")
    (tmp_path / "srv").mkdir()
    return tmp_path / "srv"


@pytest.fixture
def config(root):
    return Config(allowed_directories=(str(root),))


def wanted(path, **fields):
    return DirectorySet("keys", "h1", (Directory(str(path), **fields),))


def access(path):
    status = path.stat()
    return status.st_mode & 0o7777, status.st_uid, status.st_gid


def hook(name, script, mode=0o755):
    path = hooks.HOOKS_DIR / name
    for folder in (hooks.HOOKS_DIR, path.parent):
        folder.mkdir(0o755, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(mode)
    return path


def test_a_directory_gets_its_mode_and_owner_and_its_parents_are_roots(root, config):
    directories = wanted(root / "a/b", mode="2770", owner="12:34")
    assert in_place(directories, config).finding == f"{root}/a/b does not exist"
    assert os.listdir(root) == []
    umask = os.umask(0o077)
    try:
        assert provide(directories, config) == DirectoryStatus("keys", "h1", ready=True)
    finally:
        os.umask(umask)

    assert (access(root / "a"), access(root / "a/b")) == ((0o755, 0, 0), (0o2770, 12, 34))


def test_a_wanted_parent_gets_its_own_mode_even_if_listed_last(root, config):
    both = (Directory(f"{root}/a/b"), Directory(f"{root}/a", mode="0700", owner="nobody"))

    assert provide(DirectorySet("keys", "h1", both), config).ready
    assert access(root / "a") == (0o700, pwd.getpwnam("nobody").pw_uid, 0)


@pytest.mark.parametrize(("found", "asked"), [(0o777, "0751"), (0o750, "0700"), (0o701, "0770")])
def test_a_directory_that_is_too_open_is_not_ready_and_no_hook_fills_it(root, config, found, asked):
    (root / "a").mkdir()
    (root / "a").chmod(found)
    hook("after-prepare/keys", f"touch {root}/a/key")

    for status in (each(wanted(root / "a", mode=asked), config) for each in (provide, in_place)):
        assert not status.ready and f"`chmod {asked} {root}/a`" in status.remedy
    assert (os.listdir(root / "a"), access(root / "a")) == ([], (found, 0, 0))


def test_an_open_directory_is_ready_if_the_upgrade_names_no_mode(root, config):
    (root / "a").mkdir()
    (root / "a").chmod(0o1777)

    assert provide(wanted(root / "a"), config).ready


def test_an_existing_directory_is_ready_and_left_as_it_is(root, config):
    (root / "a").mkdir(0o700)
    status = provide(wanted(root / "a", mode="0750", owner="12"), config)

    assert status.ready
    assert status.finding == f"{root}/a has mode 0700, not 0750; {root}/a is owned by 0:0, not 12"
    assert access(root / "a") == (0o700, 0, 0)


@pytest.mark.parametrize(
    ("owner", "named"),
    [("no-such", "user 'no-such'"), ("root:no-such", "group 'no-such'"), ("4294967295", "user")],
)
def test_an_unknown_owner_makes_nothing(root, config, owner, named):
    status = provide(wanted(root / "a/b", owner=owner), config)

    assert (status.ready, os.listdir(root)) == (False, [])
    assert status.finding.startswith(f"this host has no {named}")


@pytest.mark.parametrize("path", ["link", "link/a"])
@pytest.mark.parametrize("judge", [in_place, provide])
def test_no_symlink_is_followed(root, config, path, judge):
    (root.parent / "outside").mkdir()
    (root / "link").symlink_to(root.parent / "outside")
    status = judge(wanted(root / path), config)

    assert (status.ready, os.listdir(root.parent / "outside")) == (False, [])
    assert status.finding.startswith(f"{root}/link is a symlink")


def test_a_file_in_the_way_is_named(root, config):
    (root / "a").touch()

    assert provide(wanted(root / "a/b"), config).finding == f"{root}/a is not a directory"


@pytest.mark.parametrize(
    ("path", "finding"),
    [
        ("-other/a", "is not under this host's allowed directories"),
        ("/../a", "is not a plain absolute path"),
        ("/a\nb", "is not a plain absolute path"),
        ("/k0s/pki/a", "belongs to k0s"),
        ("/k0s/manifests", "belongs to k0s"),
        ("/bin/.k0s-agent", "belongs to the agent"),
    ],
)
def test_a_path_that_is_not_allowed_makes_nothing_and_runs_no_hook(root, config, path, finding):
    hook("before-prepare/10", f"touch {root}/ran")
    status = provide(wanted(f"{root}{path}"), config, root / "k0s")

    assert finding in status.finding
    assert (status.ready, os.listdir(root)) == (False, [])


@pytest.mark.parametrize("path", ["/etc/k0s-agent/hooks.d", "/var/lib/k0s-agent", "/var/lib/k0s/pki"])
def test_no_prefix_opens_the_reserved_paths(path):
    status = in_place(wanted(path), Config(allowed_directories=("/",)), Path("/srv/k0s"))

    assert status.finding.startswith(f"{path} is not allowed")


def test_a_crash_never_leaves_a_directory_with_the_wrong_owner(root, config, monkeypatch):
    class PowerCut(BaseException):
        pass

    def cut(*_, **__):
        raise PowerCut

    def lost(name, dir_fd):
        raise FileNotFoundError

    with monkeypatch.context() as patch, pytest.raises(PowerCut):
        patch.setattr(os, "fchown", cut)
        patch.setattr(os, "rmdir", lost)
        provide(wanted(root / "a", owner="12"), config)
    assert [name[:11] for name in os.listdir(root)] == [".k0s-agent-"]

    assert provide(wanted(root / "a", owner="12"), config).ready
    assert (os.listdir(root), access(root / "a")) == (["a"], (0o755, 12, 0))


@pytest.mark.parametrize("has_renameat2", [True, False])
def test_a_directory_that_appears_meanwhile_is_not_replaced(root, config, monkeypatch, has_renameat2):
    if not has_renameat2:
        monkeypatch.setattr("ctypes.CDLL", lambda _: None)
    monkeypatch.setattr(os, "fsync", lambda _: (root / "a").mkdir(0o700, exist_ok=True))

    assert provide(wanted(root / "a/b"), config).ready
    assert (os.listdir(root), access(root / "a")) == (["a"], (0o700, 0, 0))


def test_must_contain_holds_a_host_back_until_a_hook_supplies_the_files(root, config):
    directories = wanted(root / "a", must_contain=("ca.crt", "sub/key"))
    status = provide(directories, config)
    assert (status.ready, status.finding) == (False, f"{root}/a lacks ca.crt, sub/key")

    hook("after-prepare/keys", 'cd "$K0S_AGENT_DIRECTORIES" && mkdir sub && touch ca.crt sub/key')
    assert provide(directories, config).ready
    assert in_place(directories, config).ready


def test_hooks_run_in_name_order_around_the_directories(root, config):
    for name in ("after-prepare/1", "before-prepare/2", "before-prepare/10", "before-prepare/3~"):
        hook(name, f'echo "${{0##*/}} $K0S_AGENT_HOOK $K0S_AGENT_UPGRADE" $(ls {root}) >> {root}/../log')
    hook("before-prepare/README", "exit 1", mode=0o644)

    assert provide(wanted(root / "a"), config).ready
    assert (root.parent / "log").read_text().splitlines() == [
        "10 before-prepare keys",
        "2 before-prepare keys",
        "1 after-prepare keys a",
    ]


@pytest.mark.parametrize("ending", ["exit 3", "sleep 600"])
def test_a_failed_hooks_output_stays_in_a_file_that_only_root_can_read(root, caplog, ending):
    path = hook("before-prepare/keys", f"echo one; echo hunter2 >&2; {ending}")
    with caplog.at_level(logging.DEBUG):
        status = provide(wanted(root / "a"), Config(allowed_directories=(str(root),), hook_timeout="2s"))

    saved = hooks.HOOK_OUTPUT_DIR / "before-prepare/keys"
    assert not status.ready and str(path) in status.finding and f"`cat {saved}`" in status.finding
    assert "hunter2" not in str(status) + caplog.text
    assert (saved.read_text(), access(saved)) == ("one\nhunter2\n", (0o600, 0, 0))


def test_a_silent_hook_is_not_blamed_with_the_output_of_an_earlier_run(root, config):
    for script in ("echo earlier; exit 1", "exit 1"):
        hook("before-prepare/keys", script)
        status = provide(wanted(root / "a"), config)

    assert status.finding.endswith("(it printed nothing)")
    assert not (hooks.HOOK_OUTPUT_DIR / "before-prepare/keys").exists()


def test_a_hook_succeeds_even_if_its_output_cannot_be_saved(root, config):
    hooks.HOOK_OUTPUT_DIR.touch()
    hook("before-prepare/keys", "echo done")

    assert provide(wanted(root / "a"), config).ready


@pytest.mark.parametrize(
    "loosen",
    [
        lambda path: path.chmod(0o775),
        lambda path: os.chown(path, 12, 0),
        lambda path: path.parent.chmod(0o777),
    ],
)
def test_a_hook_that_others_can_change_is_not_run(root, config, loosen):
    loosen(hook("before-prepare/keys", f"touch {root}/ran"))

    assert "users other than root can change" in provide(wanted(root / "a"), config).finding
    assert os.listdir(root) == []


def test_a_timeout_kills_the_hooks_children_too(root):
    os.mkfifo(root / "pipe")
    hook("before-prepare/slow", f"(echo started; sleep 600) > {root}/pipe & wait")
    with open(os.open(root / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as pipe:
        status = provide(wanted(root / "a"), Config(allowed_directories=(str(root),), hook_timeout="1s"))

        assert "did not finish in 1s" in status.finding
        assert pipe.read(100) == b"started\n"
        # The pipe ends when its last writer is dead.
        assert select.select([pipe], [], [], 30)[0]
        assert pipe.read(100) == b""


@pytest.mark.parametrize(("status", "lives"), [(1, False), (0, True)])
def test_what_a_hook_started_outlives_it_only_if_it_succeeds(root, config, status, lives):
    hook("after-prepare/keys", f"sleep 600 >/dev/null 2>&1 & echo $! > {root}/../pid; exit {status}")
    provide(wanted(root / "a"), config)

    pid = int((root.parent / "pid").read_text())
    try:
        assert wait_for("its fate", lambda: (read_stat(pid) is not None) == lives)
    finally:
        if read_stat(pid):
            os.kill(pid, signal.SIGKILL)
