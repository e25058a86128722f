import errno
import fcntl
import itertools
import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from agent.api.errors import AgentError
from agent.host.files import placement
from agent.host.files.placement import cannot_replace, prune
from agent.host.state.values import Kept
from tests.unit.place.both import install, keep, restore


def make_host(root):
    binary, config = root / "bin/k0s", root / "etc/k0s.yaml"
    for path, text, mode in ((binary, "old", 0o751), (config, "old config", 0o640)):
        path.parent.mkdir(parents=True)
        path.write_text(text)
        path.chmod(mode)
    staged = placement.make_staging_folder(binary) / "k0s-new"
    staged.write_text("new")
    return SimpleNamespace(binary=binary, config=config, staged=staged)


@pytest.fixture
def host(tmp_path):
    return make_host(tmp_path)


def switch(host):
    kept = keep(host.binary, host.binary, host.config)
    install(host.binary, host.staged, host.config, "new config")
    return kept


def contents(host):
    return host.binary.read_text(), host.config.read_text()


def in_own_mounts(script, code, folder):
    """What the Python code prints after the script, in a mount namespace that ends with it."""
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    imports = "from agent.host.files.placement import *\nfrom tests.unit.place.both import *"
    code = f"from pathlib import Path\n{imports}\n{code}"
    command = ["unshare", "--mount", "sh", "-ec", f'{script}; exec "$0" -c "$1"', sys.executable, code]
    env = {**os.environ, "PYTHONPATH": str(Path(placement.__file__).parents[3])}
    return subprocess.run(command, cwd=folder, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_install_and_restore_can_be_repeated_and_keep_modes_and_the_old_mtime(host):
    os.utime(host.binary, (1000, 1000))
    kept = msgspec.json.decode(msgspec.json.encode(keep(host.binary, host.binary, host.config)), type=Kept)
    for _ in range(2):
        for _ in range(2):
            install(host.binary, host.staged, host.config, "new config")
            assert contents(host) == ("new", "new config")
            assert [path.stat().st_mode & 0o777 for path in (host.binary, host.config)] == [0o751, 0o640]
        for _ in range(2):
            restore(host.binary, host.config, kept)
            assert contents(host) == ("old", "old config")
            assert [path.stat().st_mode & 0o777 for path in (host.binary, host.config)] == [0o751, 0o640]
            assert host.binary.stat().st_mtime == 1000


def test_a_running_binary_is_renamed_over(host):
    shutil.copy("/bin/sh", host.binary)
    with subprocess.Popen([host.binary], stdin=subprocess.PIPE) as running:
        kept = keep(host.binary, Path(f"/proc/{running.pid}/exe"), None)
        install(host.binary, host.staged, None, None)

        assert host.binary.read_text() == "new"
        assert running.poll() is None
        assert Path(kept.binary).samefile(f"/proc/{running.pid}/exe")


def test_what_runs_is_kept_when_the_path_holds_something_else(host):
    shutil.copy("/bin/sh", host.binary)
    with subprocess.Popen([host.binary], stdin=subprocess.PIPE) as running:
        host.binary.unlink()
        host.binary.write_text("someone else's")
        kept = keep(host.binary, Path(f"/proc/{running.pid}/exe"), None)
    install(host.binary, host.staged, None, None)
    restore(host.binary, None, kept)

    assert host.binary.read_bytes() == Path("/bin/sh").read_bytes()
    assert os.access(host.binary, os.X_OK)


def test_the_selinux_label_and_owner_are_carried_both_ways(host, as_root):
    label = b"system_u:object_r:container_runtime_exec_t:s0\0"
    os.chown(host.binary, 12, 34)
    try:
        os.setxattr(host.binary, "security.selinux", label)
    except OSError:
        pytest.skip("this file system takes no such label")

    def access():
        status = host.binary.stat()
        return (
            host.binary.read_text(),
            os.getxattr(host.binary, "security.selinux"),
            status.st_uid,
            status.st_gid,
        )

    kept = switch(host)
    assert access() == ("new", label, 12, 34)
    restore(host.binary, host.config, kept)
    assert access() == ("old", label, 12, 34)


def test_a_binary_in_the_nix_store_is_refused(tmp_path):
    (tmp_path / "k0s").symlink_to("/nix/store/abc-k0s/bin/k0s")

    for binary in (Path("/nix/store/abc-k0s/bin/k0s"), tmp_path / "k0s"):
        assert (
            cannot_replace(binary).cause == f"{binary} is in /nix/store, so the operating system manages it"
        )


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (
            "mount --bind 'my bin' 'my bin'; mount -o remount,bind,ro 'my bin'",
            "the operating system manages it",
        ),
        ("touch other; mount --bind other 'my bin/k0s'", "is a bind mount"),
        ("mount -t tmpfs -o noexec none 'my bin'; ln -s /bin/sh 'my bin/k0s'", "noexec"),
    ],
)
def test_a_mount_that_forbids_the_rename_is_refused(tmp_path, script, cause):
    (tmp_path / "my bin").mkdir()
    (tmp_path / "my bin/k0s").touch()

    assert cause in in_own_mounts(script, "print(cannot_replace(Path('my bin/k0s')))", tmp_path)


def test_an_immutable_binary_is_refused(host):
    set_flags = 0x40006602 | struct.calcsize("l") << 16
    assert cannot_replace(host.binary) is None
    with open(host.binary) as file:
        before = fcntl.ioctl(file, placement._FS_IOC_GETFLAGS, bytes(8))
        try:
            fcntl.ioctl(file, set_flags, struct.pack("i", struct.unpack_from("i", before)[0] | 0x10))
        except OSError:
            pytest.skip("cannot make a file immutable here")
        try:
            assert cannot_replace(host.binary).remedy == f"Run `chattr -ia {host.binary}`."
        finally:
            fcntl.ioctl(file, set_flags, before)


def test_restore_works_with_no_block_and_no_inode_left(tmp_path):
    code = """
import contextlib, itertools
binary, config = Path("disk/k0s"), Path("disk/k0s.yaml")
binary.write_text("old"), config.write_text("old config")
staged = make_staging_folder(binary) / "k0s-new"
staged.write_text("new")
kept = keep(binary, binary, config)
install(binary, staged, config, "new config")
with contextlib.suppress(OSError):
    Path("disk/big").write_bytes(bytes(2 << 20))
with contextlib.suppress(OSError):
    for name in itertools.count():
        Path(f"disk/{name}").touch()
restore(binary, config, kept)
print(binary.read_text(), config.read_text())
"""
    script = "mkdir disk; mount -t tmpfs -o size=1m,nr_inodes=40 none disk"

    assert in_own_mounts(script, code, tmp_path) == "old old config\n"


class PowerCut(BaseException):
    pass


def test_a_cut_at_any_step_leaves_whole_files_and_a_repeat_finishes(tmp_path, monkeypatch):
    steps_left = [-1]

    def cuttable(call):
        def step(*args, **kwargs):
            steps_left[0] -= 1
            if steps_left[0] == -1:
                raise PowerCut
            return call(*args, **kwargs)

        return step

    monkeypatch.setattr(os, "fsync", lambda _: None)
    for name in ("link", "replace", "unlink", "fsync", "fchmod"):
        monkeypatch.setattr(os, name, cuttable(getattr(os, name)))

    def persist(host, action, *args):
        try:
            return action(host.binary, *args)
        except PowerCut:
            assert host.binary.read_text() in ("old", "new")
            assert host.config.read_text() in ("old config", "new config")
            return action(host.binary, *args)

    for cut in itertools.count():
        host = make_host(tmp_path / str(cut))
        steps_left[0] = cut
        kept = persist(host, keep, host.binary, host.config)
        persist(host, install, host.staged, host.config, "new config")
        assert contents(host) == ("new", "new config")
        persist(host, restore, host.config, kept)
        assert contents(host) == ("old", "old config")
        if steps_left[0] >= 0:
            break
    assert cut > 30


def test_each_file_is_synced_before_its_rename_and_its_folder_after(host, disk_calls):
    install(host.binary, host.staged, host.config, "new config")

    assert disk_calls[:3] == [("fsync", "k0s-new"), ("rename", "k0s"), ("fsync", "bin")]
    assert disk_calls[-3:] == [("fsync", "k0s.yaml.next"), ("rename", "k0s.yaml"), ("fsync", "etc")]


def test_a_symlinked_binary_is_replaced_and_comes_back_as_a_symlink(host):
    target = host.binary.rename(host.binary.with_name("k0s-v1"))
    host.binary.symlink_to("k0s-v1")
    kept = switch(host)
    assert (host.binary.is_symlink(), host.binary.read_text(), target.read_text()) == (False, "new", "old")

    restore(host.binary, host.config, kept)
    assert host.binary.readlink() == Path("k0s-v1")


def test_a_symlinked_config_is_edited_behind_its_link(host):
    target = host.config.rename(host.config.with_name("site.yaml"))
    host.config.symlink_to(target)
    kept = switch(host)
    assert (host.config.is_symlink(), target.read_text()) == (True, "new config")

    restore(host.binary, host.config, kept)
    assert (host.config.is_symlink(), target.read_text()) == (True, "old config")


def test_a_config_that_had_no_file_has_none_after_a_rollback(host):
    shutil.rmtree(host.config.parent)
    kept = switch(host)
    assert (kept.config_sha256, host.config.read_text()) == ("", "new config")

    restore(host.binary, host.config, kept)
    assert not host.config.exists()


def test_a_config_that_was_not_changed_is_not_restored(host):
    kept = keep(host.binary, host.binary, None)
    restore(host.binary, host.config, kept)

    assert host.config.read_text() == "old config"


def test_a_kept_binary_that_was_changed_is_not_put_back(host):
    kept = switch(host)
    Path(kept.binary).write_text("damaged")

    with pytest.raises(AgentError, match="is gone or was changed"):
        restore(host.binary, host.config, kept)
    assert host.binary.read_text() == "new"


def test_two_versions_never_share_an_mtime(host):
    os.utime(host.binary, (1000.2, 1000.2))
    os.utime(host.staged, (1000.7, 1000.7))
    switch(host)

    assert host.binary.stat().st_mtime == 1001


def test_prune_keeps_the_named_files_and_what_a_rollback_needs(host):
    kept = switch(host)
    for name in ("k0s-other", "k0s-other.partial"):
        host.staged.with_name(name).touch()
    prune(host.binary, [str(host.staged)])
    assert sorted(os.listdir(host.staged.parent)) == ["k0s-new", "k0s.previous", "k0s.spare"]

    prune(host.binary, [])
    restore(host.binary, host.config, kept)
    assert contents(host) == ("old", "old config")


def test_prune_removes_an_empty_folder(host):
    for _ in range(2):
        prune(host.binary, [])

    assert os.listdir(host.binary.parent) == ["k0s"]


def test_a_staging_folder_that_others_can_write_to_is_refused(host):
    host.staged.parent.chmod(0o777)

    with pytest.raises(AgentError, match="only the agent can write to"):
        switch(host)


def test_the_reserve_takes_real_blocks_until_released(tmp_path):
    for size in (2 << 20, 1 << 20):
        placement.reserve(tmp_path, size)
        (file,) = tmp_path.iterdir()
        assert file.stat().st_blocks * 512 >= file.stat().st_size == size
    for _ in range(2):
        placement.release_reserve(tmp_path)

    assert os.listdir(tmp_path) == []


def test_a_reserve_that_does_not_fit_takes_nothing(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full)
    with pytest.raises(AgentError, match=r"cannot reserve 5 MiB .* No space left"):
        placement.reserve(tmp_path, 5 << 20)

    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("left", ["k0s.spare", "kept-1"])
def test_a_rollback_takes_any_kept_copy_with_the_right_checksum(host, left):
    kept, folder = switch(host), placement.staging_folder(host.binary)
    os.link(folder / "k0s.previous", folder / "kept-1")
    (folder / "kept-0").write_text("another")
    for name in {"k0s.previous", "k0s.spare", "kept-1"} - {left}:
        (folder / name).unlink()

    restore(host.binary, host.config, kept)
    assert contents(host) == ("old", "old config")
