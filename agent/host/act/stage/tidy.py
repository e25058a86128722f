"""Removes staged files and image bundles that are no longer needed."""

from contextlib import suppress
from pathlib import Path

from agent.api.host import Step
from agent.host.act import placement
from agent.host.act.stage import bundle_file, kept, staged_file
from agent.host.act.stage.download import partial_file
from agent.host.act.stage.generations import images_folder, obsolete, placed_in
from agent.host.act.stage.proof import Proof
from agent.host.decide.staging import binaries_ahead
from agent.host.state.journal import run_of
from agent.k0s.install import Install


def tidy(install: Install, step: Step | None, running: str) -> None:
    """Remove all staged files except those that the host's current step names or that a rollback needs.

    `running` is the running k0s version, and is empty while k0s is down.
    """
    binary, images = Path(install.binary), images_folder(install.data_dir)
    wanted: list[tuple[Proof, bool]] = []
    if step:
        run = run_of(step)
        sources = (source for _, source in binaries_ahead(step, running))
        wanted += [(Proof(each, run, placement.staging_folder(binary)), True) for each in sources]
        wanted += [(Proof(each, run, placement.staging_folder(images)), False) for each in step.bundles]
    digests = [proof.known_sha256() for proof, _ in wanted]
    # Until every checksum is known, any staged file could turn out to be a wanted one, so remove nothing.
    if not all(digests):
        return
    with suppress(OSError):
        keep = kept.files_to_keep(binary, running)
        for (proof, is_binary), sha256 in zip(wanted, digests, strict=True):
            bundles = [bundle_file(install, sha256, unsigned) for unsigned in (False, True)]
            paths = [staged_file(binary, sha256)] if is_binary else bundles
            keep |= {*paths, *map(partial_file, paths), proof.sum_file, proof.signature_file(sha256)}
        for beside in (binary, images):
            placement.prune(beside, {str(path) for path in keep})
        if running:
            earlier = filter(None, (kept.before(binary, running), *kept.older(binary, running)))
            for each in obsolete(placed_in(images), (running, *(each.components.k0s for each in earlier))):
                if each.sha256 not in digests:
                    (images / each.name).unlink()
