"""Compares the host's binaries, bundles, directories and k0s.yaml with what the Host's spec asks for."""

import os
from pathlib import Path

from msgspec.structs import replace

from agent.api.configpatch import edits, path_of
from agent.api.errors import AgentError
from agent.api.host import ConfigStatus, Host, Outcome, Source, Step, WantedConfig
from agent.api.meta import Json
from agent.host import work
from agent.host.decide.orders import outcome_of_step
from agent.host.downloads.names import SavedProofs, images_folder, placed_in, staged_file
from agent.host.files import k0sconfig
from agent.host.files.directories import in_place
from agent.host.files.k0sconfig import file_change
from agent.host.files.placement import staging_folder
from agent.host.reboots import reboot_blockers
from agent.host.state.decision import Preparation, Staging
from agent.host.state.journal import Journal, run_of
from agent.host.state.observation import Files, K0s
from agent.host.state.values import Staged
from agent.k0s.install import Install
from agent.k0s.settings import startup_config
from agent.runtime.config import Config

_MOST_FIELDS = 64


def observe_files(host: Host, journal: Journal, k0s: K0s, ready: Preparation | None, config: Config) -> Files:
    """Compare this host's files and its running k0s with what the Host's spec asks for."""
    if k0s.install is None:
        return Files()
    step, running, data_dir = host.spec.step, k0s.running, Path(k0s.install.data_dir)
    directories = {each: in_place(each, config, data_dir) for each in host.spec.directories}
    if step and ready and k0s.to_repair(step):
        return Files(in_effect=False, gone=gone(ready.staging), directories=directories)
    if not (step and running and ready):
        return Files(directories=directories)
    switched = outcome_of_step(host, journal) is Outcome.SUCCEEDED
    in_effect = work.in_effect(step, running, switched)
    reboots = bool(work.reboot_is_due(step, running, switched))
    # An upgrade through several versions reboots only with the last one.
    blockers = reboot_blockers() if reboots and not step.spares else ()
    return Files(
        in_effect, downloaded(step, k0s.install), gone(ready.staging), directories, reboots, blockers
    )


def gone(staging: Staging) -> frozenset[str]:
    """The paths of staged binaries that have since been removed from the disk."""
    paths = (each.path for each in staging.met.values() if isinstance(each, Staged))
    return frozenset(path for path in paths if not Path(path).exists())


def downloaded(step: Step, install: Install) -> frozenset[Source]:
    """The step's binaries and bundles that are on disk already."""
    binary, images = Path(install.binary), images_folder(install.data_dir)

    def sha256(source: Source, beside: Path) -> str | None:
        return SavedProofs(source, run_of(step), staging_folder(beside)).known_sha256()

    binaries = filter(None, (step.binary, *(each.binary for each in step.spares)))
    found = [
        each for each in binaries if (digest := sha256(each, binary)) and staged_file(binary, digest).exists()
    ]
    placed = {each.sha256 for each in placed_in(images)} if step.bundles else set()
    return frozenset((*found, *(each for each in step.bundles if sha256(each, images) in placed)))


def with_old_values(host: Host) -> Host:
    """The Host, with the saved old values filled into a step that undoes a config change.

    Such a step names only the series of changes to undo. With the values, it can be treated like any other step.
    """
    step = host.spec.step
    if step is None or step.undo_config is None:
        return host
    step = replace(step, config=k0sconfig.undo_of(step.upgrade, step.undo_config))
    return replace(host, spec=replace(host.spec, step=step))


class ConfigComparison:
    """Caches the comparison, and reads the files again only when one of them or the Host's spec has changed."""

    def __init__(self) -> None:
        self._basis: object = None
        self._found: tuple[ConfigStatus, ...] = ()

    def statuses(self, host: Host | None, install: Install | None) -> tuple[ConfigStatus, ...]:
        """For each Upgrade that has a `spec.config`, the fields in which this host's k0s.yaml differs from that."""
        if host is None or install is None:
            return host.status.configs if host else ()
        wanted = host.spec.configs
        if not (wanted and install.config_file):
            return ()
        files = (Path(install.config_file), *(k0sconfig.old_values_file(each.upgrade) for each in wanted))
        basis = (wanted, install, [_identity(each) for each in files])
        if basis != self._basis:
            self._basis, self._found = basis, _compared(wanted, install)
        return self._found


def _identity(path: Path) -> tuple[int, int, int] | None:
    """A value that changes whenever the file is edited or replaced. None if the file is missing."""
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_ctime_ns


def _compared(wanted: tuple[WantedConfig, ...], install: Install) -> tuple[ConfigStatus, ...]:
    """For each Upgrade, list the fields of k0s.yaml that it has yet to change, and those that it has changed."""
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
        if old := k0sconfig.load_old_values(each.upgrade):
            status = replace(status, series=old.series, changed=altered_by(old.undo))
        statuses.append(status)
    return tuple(statuses)
