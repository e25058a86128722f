"""Changing fields of a controller's k0s.yaml."""

import hashlib
from pathlib import Path

from msgspec.structs import replace

from agent.api.errors import AgentError
from agent.api.host import Step
from agent.host.files import k0sconfig, placement
from agent.host.files.k0sconfig import file_change, patched_text
from agent.host.state.journal import Attempt, Before
from agent.host.state.observation import Running
from agent.host.work import nothing
from agent.host.work.ondisk import OnDisk, compare
from agent.k0s.settings import startup_config

shortfall = nothing.shortfall


def in_effect(step: Step, running: Running, switched: bool) -> bool:
    change, file = file_change(running.install, step.config or {}), running.install.config_file
    if step.undo_config and step.config is None and not switched:
        # The old values to restore are lost. `keep` reports that error.
        return False
    if switched or not change or not file:
        return True
    try:
        # k0s reads the file only when it starts.
        read_since = running.process is not None and Path(file).stat().st_mtime < running.process.started_at()
        return read_since and patched_text(Path(file), change) is None
    except (AgentError, OSError):
        return False


def keep(attempt: Attempt, before: Before) -> Before:
    step, install = attempt.step, attempt.install
    if step.undo_config:
        k0sconfig.require_old_values(step.upgrade, step.undo_config)
    change, file = file_change(install, step.config or {}), install.config_file
    if not change or not file or (text := patched_text(Path(file), change)) is None:
        return before
    if step.config_series:
        current = startup_config(install) if Path(file).exists() else {}
        k0sconfig.save_old_values(step.upgrade, step.config_series, current, change)
    return replace(before, config_text=text, kept=placement.keep_config(Path(file), before.kept))


def apply(attempt: Attempt, before: Before) -> None:
    if (file := attempt.install.config_file) and before.config_text is not None:
        placement.install_config(Path(file), before.config_text)


def on_disk(attempt: Attempt, before: Before) -> OnDisk:
    if (file := attempt.install.config_file) and before.config_text is not None:
        return compare(
            file, before.kept.config_sha256, hashlib.sha256(before.config_text.encode()).hexdigest()
        )
    return OnDisk()


def undo(attempt: Attempt, before: Before) -> None:
    if (file := attempt.install.config_file) and before.config_text is not None:
        placement.restore_config(Path(file), before.kept)
