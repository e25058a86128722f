"""Removes the kubelet's CPU or memory manager checkpoint when a worker profile changes that manager's policy.

A kubelet exits at once if a checkpoint names a policy other than its own, and asks for a drain and the file's
removal.
"""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from agent.api.host import Step
from agent.api.meta import Data
from agent.api.profiles import profiles_in
from agent.host.state.journal import STOP_STATES, Attempt, Before, Checkpoint
from agent.host.state.observation import Running
from agent.host.work import nothing
from agent.host.work.ondisk import OnDisk
from agent.runtime.files import read_bounded, sync_folder

shortfall = nothing.shortfall


class _Manager(NamedTuple):
    file: str
    field: str
    flag: str
    default_policy: str


_MANAGERS = (
    _Manager("cpu_manager_state", "cpuManagerPolicy", "--cpu-manager-policy", "none"),
    _Manager("memory_manager_state", "memoryManagerPolicy", "--memory-manager-policy", "None"),
)


class _Stored(Data):
    policy_name: str


def in_effect(step: Step, running: Running, switched: bool) -> bool:
    """Always true: the `profile` module decides whether a restart is due."""
    return True


def keep(attempt: Attempt, before: Before) -> Before:
    install, step = attempt.install, attempt.step
    values = (step.profiles or profiles_in(step.config)).get(install.profile) or {}
    found = []
    for manager in _MANAGERS if install.role.runs_kubelet else ():
        if manager.field in values and manager.flag not in install.kubelet_args:
            path, value = install.kubelet_root / manager.file, values[manager.field]
            wanted = value if value and isinstance(value, str) else manager.default_policy
            if (stored := _policy_in(path)) != wanted:
                found.append(Checkpoint(str(path), stored, wanted))
    return replace(before, checkpoints=tuple(found))


def apply(attempt: Attempt, before: Before) -> None:
    for each in before.checkpoints:
        _remove_unless_for(each.new_policy, Path(each.path))


def on_disk(attempt: Attempt, before: Before) -> OnDisk:
    if attempt.state not in STOP_STATES:
        # Once k0s has been started, the kubelet owns these files.
        return OnDisk()
    return OnDisk(
        old=all(_suits(each.old_policy, Path(each.path)) for each in before.checkpoints),
        new=all(_suits(each.new_policy, Path(each.path)) for each in before.checkpoints),
    )


def undo(attempt: Attempt, before: Before) -> None:
    for each in before.checkpoints:
        _remove_unless_for(each.old_policy, Path(each.path))


def _policy_in(path: Path) -> str | None:
    with suppress(OSError, msgspec.DecodeError, UnicodeDecodeError):
        return msgspec.json.decode(read_bounded(path, 16 << 20), type=_Stored).policy_name
    return None


def _suits(policy: str | None, path: Path) -> bool:
    return not path.exists() or _policy_in(path) == policy


def _remove_unless_for(policy: str | None, path: Path) -> None:
    if not _suits(policy, path):
        path.unlink()
        sync_folder(path.parent)
