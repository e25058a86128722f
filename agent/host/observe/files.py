"""Compares the disk with the Host's spec."""

from pathlib import Path

from agent.api.host import Host, Outcome, Source, Step
from agent.host.act.directories import in_place
from agent.host.act.placement import staging_folder
from agent.host.act.stage import Staged, staged_file
from agent.host.act.stage.generations import images_folder, placed_in
from agent.host.act.stage.proof import Proof
from agent.host.decide.orders import outcome_of_step
from agent.host.observe.blockers import reboot_blockers
from agent.host.state.journal import Journal, run_of
from agent.host.state.memory import Preparation, Staging
from agent.host.state.observation import Files, K0s
from agent.host.work import KINDS, reboot
from agent.k0s.install import Install
from agent.runtime.config import Config


def observe_files(host: Host, journal: Journal, k0s: K0s, ready: Preparation | None, config: Config) -> Files:
    if k0s.install is None:
        return Files()
    step, running, data_dir = host.spec.step, k0s.running, Path(k0s.install.data_dir)
    directories = {each: in_place(each, config, data_dir) for each in host.spec.directories}
    if step and ready and k0s.to_repair(step):
        return Files(in_effect=False, gone=gone(ready.staging), directories=directories)
    if not (step and running and ready):
        return Files(directories=directories)
    switched = outcome_of_step(host, journal) is Outcome.SUCCEEDED
    found = {kind: kind.in_effect(step, running, switched) for kind in KINDS}
    in_effect = None if None in found.values() else all(found.values())
    reboots = found[reboot] is False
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

    def sha256(source: Source, beside: Path) -> str:
        return Proof(source, run_of(step), staging_folder(beside)).known_sha256()

    binaries = filter(None, (step.binary, *(each.binary for each in step.spares)))
    found = [
        each for each in binaries if (digest := sha256(each, binary)) and staged_file(binary, digest).exists()
    ]
    placed = {each.sha256 for each in placed_in(images)} if step.bundles else set()
    return frozenset((*found, *(each for each in step.bundles if sha256(each, images) in placed)))
