"""Staging: get the new k0s onto the old one's file system, and prove that it is the one asked for."""

import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from agent.api.errors import AgentError, BadInput
from agent.api.host import Source
from agent.api.meta import Data
from agent.config import Config
from agent.files import sha256_of, sync_folder
from agent.host.init.programs import run
from agent.host.k0s.commands import Components
from agent.host.k0s.identity import this_arch
from agent.host.placement import cannot_replace, copy_access, make_staging_folder, staging_folder
from agent.host.stage.checksums import expected_sha256
from agent.host.stage.contents import check_architecture
from agent.host.stage.download import fetch
from agent.host.stage.remote import Remote
from agent.host.stage.urls import check_allowed, shown
from agent.releases.version import Version

# The first run of a binary reads it from a disk that may be slow and busy.
_FIRST_RUN_TIMEOUT = 60


class Staged(Data, frozen=True):
    path: str
    sha256: str
    size: int
    components: Components


def stage(
    source: Source, version: str, binary: Path, config: Config, progress: Callable[[int, int], None]
) -> Staged:
    """Download and verify the k0s that is to replace `binary`.

    `progress` is told the bytes so far and in all, or 0 if the server does not say. BadInput is a fault
    of the Upgrade, and leaves nothing behind. After any other AgentError a retry resumes the download.
    """
    check_allowed(source.url, config.allowed_urls)
    if problem := cannot_replace(binary):
        raise problem
    remote = Remote(config.allowed_urls)
    sha256 = expected_sha256(source, remote)
    folder = staging_folder(binary)
    path, partial = folder / f"k0s-{sha256}", folder / f"k0s-{sha256}.partial"
    try:
        if config.trusted_keys:
            # Imported late to keep cryptography out of the daemon, which needs only `Staged` from here.
            from agent.host.stage.signature import check_signature

            # It signs the digest, so it can be judged before the download.
            check_signature(source.url, sha256, [Path(key) for key in config.trusted_keys], remote)
        make_staging_folder(binary)
        if not (path.is_file() and sha256_of(path) == sha256):
            fetch(remote, source.url, sha256, partial, progress)
            check_architecture(partial, source.url, this_arch())
            copy_access(binary, partial, default_mode=0o755)
            partial.replace(path)
            sync_folder(folder)
        return Staged(str(path), sha256, path.stat().st_size, _components(path, source.url, version))
    except BadInput:
        _discard(path, partial)
        raise
    except OSError as error:
        # On a full disk, k0s needs the room more than a later download does.
        _discard(partial)
        raise AgentError(
            f"cannot stage k0s in {folder}: {error.strerror}", "Check that file system and its free space."
        ) from error
    finally:
        with suppress(OSError):
            if partial.stat().st_size == 0:
                partial.unlink()
        with suppress(OSError):
            folder.rmdir()


def _components(path: Path, url: str, version: str) -> Components:
    """A file that runs and is not this k0s is the Upgrade's fault. If it cannot run, the host is at fault."""
    finished = run(str(path), "version", "--json", timeout=_FIRST_RUN_TIMEOUT)
    if finished.status == -signal.SIGKILL:
        raise AgentError(
            f"`{path} version --json` was killed", "Check this host's memory and security policy."
        )
    not_k0s, remedy = f"{shown(url)} is not a working k0s: `version --json`", "Check the binary's URL."
    if finished.status:
        raise BadInput(f"{not_k0s} failed: {finished.complaint}", remedy)
    try:
        found = msgspec.json.decode(finished.out, type=Components)
    except msgspec.DecodeError:
        raise BadInput(f"{not_k0s} did not print its version", remedy) from None
    if Version.of(found.k0s) != Version.parse(version):
        raise BadInput(
            f"{shown(url)} is k0s {found.k0s}, not {version}", "Correct the version, or the binary's URL."
        )
    return found


def _discard(*paths: Path) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()
