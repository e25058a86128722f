"""Downloads a new k0s onto the same file system as the old one, and verifies it."""

import signal
from pathlib import Path

import msgspec

from agent.api.errors import AgentError, BadInput
from agent.api.host import Source
from agent.api.masking import mask
from agent.host.downloads.names import kept_file, staged_file
from agent.host.downloads.remote import Remote
from agent.host.downloads.transfer import BINARY, Progress, Verifier, arriving, check_architecture, fetch
from agent.host.downloads.urls import check_allowed
from agent.host.files import placement
from agent.host.state.values import Staged
from agent.k0s.install import Components
from agent.k0s.settings import this_arch
from agent.k0s.version import Version
from agent.runtime import programs
from agent.runtime.config import Config
from agent.runtime.files import sha256_of, sync_folder

# The first run of a binary reads it from a disk that may be slow and busy.
_FIRST_RUN_TIMEOUT = 60


def stage(
    source: Source, version: str, binary: Path, config: Config, progress: Progress, run: str = ""
) -> Staged:
    """Download and verify the k0s that will replace `binary`.

    The checksum and the file are saved, so repeating the call for the same `run` does not contact the mirror.
    BadInput means that the Upgrade is wrong, and the download is deleted. After any other AgentError, a retry
    resumes the download.
    """
    check_allowed(source.url, config.allowed_urls)
    if problem := placement.cannot_replace(binary):
        raise problem
    remote, proof = (
        Remote(config.allowed_urls, config.downloads),
        Verifier(source, run, placement.staging_folder(binary)),
    )
    sha256, signature = proof.obtain(config, remote)
    path = staged_file(binary, sha256)
    with arriving(path) as partial:
        placement.make_staging_folder(binary)
        if not path.exists() and (kept := kept_file(binary, sha256)).exists():
            # The host rolled back from this binary earlier and still has it, so reuse that file.
            placement.add_hard_link(kept, path)
        if path.is_file() and sha256_of(path, check_ctime=True) == sha256:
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
    """Run the staged binary, check that it is the requested k0s version, and return its component versions.

    A file that runs but is not that k0s raises BadInput, since the Upgrade is wrong. A file that cannot be
    run raises a plain AgentError, since the host is at fault.
    """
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
