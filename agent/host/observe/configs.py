"""Compares a controller's k0s.yaml with what each Upgrade asks for, and with the values that the Upgrade
replaced.
"""

import os
from pathlib import Path

from msgspec.structs import replace

from agent.api.configpatch import edits, path_of
from agent.api.errors import AgentError
from agent.api.host import ConfigStatus, Host, WantedConfig
from agent.api.meta import Json
from agent.host.act.configfile import file_change, oldvalues
from agent.k0s.install import Install
from agent.k0s.settings import startup_config

_MOST_FIELDS = 64


def with_old_values(host: Host) -> Host:
    """The Host, with the saved old values filled into a step that undoes a config change.

    Such a step names only the series of changes to undo. With the values, it can be treated like any other step.
    """
    step = host.spec.step
    if step is None or step.undo_config is None:
        return host
    step = replace(step, config=oldvalues.undo_of(step.upgrade, step.undo_config))
    return replace(host, spec=replace(host.spec, step=step))


class ConfigComparison:
    """Caches the comparison, and reads the files again only when one of them or the Host's spec has changed."""

    def __init__(self) -> None:
        self._basis: object = None
        self._found: tuple[ConfigStatus, ...] = ()

    def statuses(self, host: Host | None, install: Install | None) -> tuple[ConfigStatus, ...]:
        if host is None or install is None:
            return host.status.configs if host else ()
        wanted = host.spec.configs
        if not (wanted and install.config_file):
            return ()
        files = (Path(install.config_file), *(oldvalues.file_of(each.upgrade) for each in wanted))
        basis = (wanted, install, [_identity(each) for each in files])
        if basis != self._basis:
            self._basis, self._found = basis, _compared(wanted, install)
        return self._found


def _identity(path: Path) -> tuple[int, int, int] | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_ctime_ns


def _compared(wanted: tuple[WantedConfig, ...], install: Install) -> tuple[ConfigStatus, ...]:
    try:
        spec = startup_config(install)
    except AgentError:
        # Treat an unreadable file as having none of the fields. The host's health check reports the error.
        spec = {}

    def altered_by(change: Json) -> tuple[str, ...]:
        return tuple(path_of(each.field) for each in edits(spec, file_change(install, change)))[:_MOST_FIELDS]

    statuses = []
    for each in wanted:
        status = ConfigStatus(each.upgrade, each.hash, altered_by(each.change))
        if old := oldvalues.load(each.upgrade):
            status = replace(status, series=old.series, changed=altered_by(old.undo))
        statuses.append(status)
    return tuple(statuses)
