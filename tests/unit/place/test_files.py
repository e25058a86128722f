import hashlib
import os
import sys
from pathlib import Path

import pytest

from agent.runtime.files import sha256_of, write_durably


def test_a_write_syncs_the_data_then_renames_then_syncs_the_folder(tmp_path, disk_calls):
    write_durably(tmp_path / "journal", b"new", 0o640)

    assert [call for call, _ in disk_calls] == ["fsync", "rename", "fsync"]
    assert disk_calls[1:] == [("rename", "journal"), ("fsync", tmp_path.name)]
    assert (tmp_path / "journal").read_bytes() == b"new"
    assert (tmp_path / "journal").stat().st_mode & 0o777 == 0o640


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    write_durably(tmp_path / "journal", b"old")

    def fail(_):
        raise OSError("disk error")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="disk error"):
        write_durably(tmp_path / "journal", b"new")

    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"journal": b"old"}


def test_a_hash_follows_quick_changes_of_the_same_size(tmp_path):
    for data in (b"one", b"two", b"six"):
        (tmp_path / "file").write_bytes(data)
        assert sha256_of(tmp_path / "file") == hashlib.sha256(data).hexdigest()


def test_a_settled_file_is_read_once(tmp_path, monkeypatch):
    (tmp_path / "file").write_bytes(b"settled")
    os.utime(tmp_path / "file", (1234, 1234))
    first = sha256_of(tmp_path / "file")
    monkeypatch.delattr(hashlib, "file_digest")

    assert sha256_of(tmp_path / "file") == first


def test_a_running_program_is_hashed_through_proc():
    assert sha256_of(Path("/proc/self/exe")) == hashlib.sha256(Path(sys.executable).read_bytes()).hexdigest()


@pytest.mark.parametrize("settled_after", [0, 2.0], ids=["an old ctime", "a young ctime"])
def test_a_wary_hash_sees_a_change_whose_mtime_was_set_back(tmp_path, monkeypatch, settled_after):
    monkeypatch.setattr("agent.runtime.files.SETTLED_AFTER", settled_after)
    path, changed = tmp_path / "file", None
    for data in (b"one", b"two"):
        while path.write_bytes(data) and settled_after == 0 and path.stat().st_ctime_ns == changed:
            pass
        os.utime(path, (1, 1))
        changed = path.stat().st_ctime_ns
        assert sha256_of(path, check_ctime=True) == hashlib.sha256(data).hexdigest()
