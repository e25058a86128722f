"""The cuts can fail: with an fsync taken out of the agent, they harm the file that it was there for."""

import fnmatch
import shutil

import pytest

from tests.lab import agent_build
from tests.lab.base import CHECKOUT
from tests.vm.cuts import STEPS, cut_at
from tests.vm.watcher import BIN, JOURNAL, STAGING

PLACEMENT = "agent/host/files/placement.py"
FSYNC = "os.fsync(descriptor)"

# The calls to take out, each by its file and function; the step to cut at; and the file that is then harmed.
CASES = {
    # Either of the two is enough.
    "of-the-download": (
        [("agent/host/downloads/transfer.py", "fetch", FSYNC), (PLACEMENT, "copy_access", FSYNC)],
        "previous-binary",
        f"{STAGING}/k0s-*",
    ),
    "of-the-binary's-folder": (
        [(PLACEMENT, "_rename", "sync_folder(target.parent)")],
        "journal-start",
        f"{BIN}/k0s",
    ),
    "of-the-journal": ([("agent/runtime/files.py", "write_durably", FSYNC)], "previous-binary", JOURNAL),
}


def agent_without(calls, tree):
    for name in (*agent_build.SOURCES, "README.md", "requirements-dev.txt"):
        (shutil.copytree if (CHECKOUT / name).is_dir() else shutil.copy)(CHECKOUT / name, tree / name)
    for file, function, call in calls:
        head, start, rest = (tree / file).read_text().partition(f"\ndef {function}(")
        assert call in rest.partition("\n\n\n")[0], f"{function} in {file} no longer has {call}"
        (tree / file).write_text(head + start + rest.replace(call, "pass", 1))
    return agent_build.venv(tree)


@pytest.mark.parametrize("name", CASES)
def test_without_the_fsync(rig, name, tmp_path, record_property):
    calls, step, victim = CASES[name]
    rig.prepare(agent_without(calls, tmp_path))

    cut = cut_at(rig.outside, rig.host, STEPS[step], rig.spec())

    record_property("harmed", sorted(cut.harmed))
    assert fnmatch.filter(cut.harmed, victim), cut
