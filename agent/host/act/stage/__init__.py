"""Staging: get the new k0s onto the old one's file system, and prove that it is the one asked for."""

import signal
from pathlib import Path

import msgspec

from agent.api.errors import AgentError, BadInput
from agent.api.host import Source
from agent.api.masking import mask
from agent.api.meta import Data
from agent.config import Config
from agent.files import sha256_of, sync_folder
from agent.host.act import placement
from agent.host.act.stage.contents import check_architecture
from agent.host.act.stage.download import BINARY, Progress, arriving, fetch
from agent.host.act.stage.generations import images_folder
from agent.host.act.stage.proof import Proof
from agent.host.act.stage.remote import Remote
from agent.host.init import programs
from agent.host.k0s.commands import Components
from agent.host.k0s.identity import this_arch
from agent.host.k0s.install import Install
from agent.host.urls import check_allowed
from agent.releases.version import Version

# The first run of a binary reads it from a disk that may be slow and busy.
_FIRST_RUN_TIMEOUT = 60


class Staged(Data, frozen=True):
    path: str
    sha256: str
    size: int
    components: Components


class Bundle(Data, frozen=True):
    """An image archive that has been verified."""

    path: str
    sha256: str
    size: int
    # Digests by name.
    images: dict[str, str]


def bundle_file(install: Install, sha256: str, unsigned: bool = False) -> Path:
    """Beside k0s's images folder, since k0s would import a part of a file inside it.

    One that is trusted for its URL alone has a name of its own, so that it resumes nothing from another URL.
    """
    return (
        placement.staging_folder(images_folder(install.data_dir)) / f"{'unsigned-' * unsigned}bundle-{sha256}"
    )


def staged_file(binary: Path, sha256: str) -> Path:
    return placement.staging_folder(binary) / f"k0s-{sha256}"


def kept_file(binary: Path, sha256: str) -> Path:
    return placement.staging_folder(binary) / f"kept-{sha256}"


def stage(
    source: Source, version: str, binary: Path, config: Config, progress: Progress, run: str = ""
) -> Staged:
    """Download and verify the k0s that is to replace `binary`. Within one `run`, no mirror is asked twice.

    BadInput is a fault of the Upgrade, and leaves nothing behind. After any other AgentError a retry
    resumes the download.
    """
    check_allowed(source.url, config.allowed_urls)
    if problem := placement.cannot_replace(binary):
        raise problem
    remote, proof = (
        Remote(config.allowed_urls, config.downloads),
        Proof(source, run, placement.staging_folder(binary)),
    )
    sha256, signature = proof.obtain(config, remote)
    path = staged_file(binary, sha256)
    with arriving(path) as partial:
        placement.make_staging_folder(binary)
        if not path.exists() and (kept := kept_file(binary, sha256)).exists():
            # The host has gone back from this one.
            placement.add_name(kept, path)
        if path.is_file() and sha256_of(path, wary=True) == sha256:
            signature = proof.confirm(path, sha256, signature, config, remote)
        else:
            fetch(remote, source.url, sha256, partial, progress, BINARY)
            signature = proof.confirm(partial, sha256, signature, config, remote)
            check_architecture(partial, source.url, this_arch())
            placement.copy_access(binary, partial, default_mode=0o755)
            partial.replace(path)
            sync_folder(path.parent)
        components = _components(path, source.url, version)
        proof.save(sha256, signature)
        return Staged(str(path), sha256, path.stat().st_size, components)


def _components(path: Path, url: str, version: str) -> Components:
    """A file that runs and is not this k0s is the Upgrade's fault. If it cannot run, the host is at fault."""
    finished = programs.run(str(path), "version", "--json", timeout=_FIRST_RUN_TIMEOUT)
    if finished.status == -signal.SIGKILL:
        raise AgentError(
            f"`{path} version --json` was killed", "Check this host's memory and security policy."
        )
    not_k0s, remedy = f"{mask(url)} is not a working k0s: `version --json`", "Check the binary's URL."
    if finished.status:
        raise BadInput(f"{not_k0s} failed: {finished.complaint}", remedy)
    try:
        found = msgspec.json.decode(finished.out, type=Components)
    except (msgspec.DecodeError, RecursionError):
        raise BadInput(f"{not_k0s} did not print its version", remedy) from None
    if Version.of(found.k0s) != Version.parse(version):
        raise BadInput(
            f"{mask(url)} is k0s {found.k0s}, not {version}", "Correct the version, or the binary's URL."
        )
    return found
