import os
from pathlib import Path

import pytest


@pytest.fixture
def disk_calls(monkeypatch):
    """Each fsync and rename from now on, with the name of the file that was synced or replaced."""
    calls = []
    fsync, replace = os.fsync, os.replace

    def record_fsync(descriptor):
        calls.append(("fsync", Path(os.readlink(f"/proc/self/fd/{descriptor}")).name))
        fsync(descriptor)

    def record_replace(source, target):
        calls.append(("rename", Path(target).name))
        replace(source, target)

    monkeypatch.setattr(os, "fsync", record_fsync)
    monkeypatch.setattr(os, "replace", record_replace)
    return calls


@pytest.fixture
def as_root():
    if os.geteuid() != 0:
        pytest.skip("needs root, to set owners")
