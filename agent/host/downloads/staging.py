"""Downloads a new k0s onto the same file system as the old one and verifies it, and names all staged files.

The image bundles that a host receives together, in one step of a run, form a numbered generation. Their file
names are the only state. k0s imports the files in name order at each start, so if two generations use one tag
for different images, the later generation wins.
"""

import re
import signal
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from agent.api.errors import AgentError, BadInput
from agent.api.host import Source
from agent.api.masking import mask
from agent.host.downloads.remote import Remote
from agent.host.downloads.transfer import BINARY, Progress, Verifier, arriving, check_architecture, fetch
from agent.host.downloads.urls import check_allowed
from agent.host.files import placement
from agent.host.state.values import Staged
from agent.k0s.install import Components, Install
from agent.k0s.settings import this_arch
from agent.k0s.version import Version
from agent.runtime import programs
from agent.runtime.config import Config
from agent.runtime.files import sha256_of, sync_folder

# The first run of a binary reads it from a disk that may be slow and busy.
_FIRST_RUN_TIMEOUT = 60
_NAME = re.compile(r"k0s-agent-([0-9]{6})-(?:(v.+)-)?([0-9a-f]{64})\.tar")


class Placed(NamedTuple):
    """An image bundle that the agent has put into k0s's images folder, as its file name describes it."""

    generation: int
    # The k0s version that the bundle came with, or None if it came with none.
    version: str | None
    sha256: str

    @property
    def name(self) -> str:
        parts = ("k0s-agent", f"{self.generation:06}", self.version, self.sha256)
        return f"{'-'.join(filter(None, parts))}.tar"


def bundle_file(install: Install, sha256: str, unsigned: bool = False) -> Path:
    """Return the path at which an image bundle is staged.

    The path is outside k0s's images folder, because k0s would import a partial download there. An unsigned
    bundle, which is trusted only for its URL, has a different name, so that it never resumes a download from
    another URL.
    """
    return (
        placement.staging_folder(images_folder(install.data_dir)) / f"{'unsigned-' * unsigned}bundle-{sha256}"
    )


def staged_file(binary: Path, sha256: str) -> Path:
    """Where a downloaded k0s binary waits until it replaces `binary`."""
    return placement.staging_folder(binary) / f"k0s-{sha256}"


def kept_file(binary: Path, sha256: str) -> Path:
    """Where an old k0s binary is kept for a rollback."""
    return placement.staging_folder(binary) / f"kept-{sha256}"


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


def images_folder(data_dir: str) -> Path:
    return Path(data_dir, "images")


def placed_in(folder: Path) -> list[Placed]:
    """The image bundles that the agent has put into k0s's images folder, oldest first."""
    with suppress(OSError):
        found = filter(None, (_NAME.fullmatch(path.name) for path in folder.iterdir()))
        placed = (Placed(int(each[1]), each[2], each[3]) for each in found)
        return sorted(placed, key=lambda each: (each.generation, each.version or "", each.sha256))
    return []


def places_for(wanted: Iterable[str], version: str, placed: Collection[Placed]) -> dict[str, Placed]:
    """Choose a file name in k0s's images folder for each bundle, given by its SHA-256 in `wanted`.

    Bundles that arrive together share a generation number. The result stays the same after some or all of the
    files are in place, so a retry uses the same names.
    """
    newest = max((each.generation for each in placed), default=0)
    current = {each.sha256: each for each in placed if each.generation == newest}
    digests = set(wanted)
    if not current or not (digests <= current.keys() or digests >= current.keys()):
        newest, current = newest + 1, {}
    return {
        sha256: current.get(sha256) or Placed(newest, version or None, sha256) for sha256 in sorted(digests)
    }


def obsolete(placed: Collection[Placed], versions: Iterable[str]) -> list[Placed]:
    """Return the bundles that came with a k0s version that the host neither runs nor can roll back to.

    The last two generations are kept. So is, for each of `versions`, the generation that came with that
    version or with the closest earlier one. A bundle that came with no version holds an application's images,
    perhaps their only copy, and is never obsolete.
    """
    needed = set(sorted({each.generation for each in placed})[-2:])
    dated = [(version, each.generation) for each in placed if (version := Version.of(each.version or ""))]
    for limit in filter(None, map(Version.of, versions)):
        if earlier := [each for each in dated if each[0] <= limit]:
            needed.add(max(earlier)[1])
    return [each for each in placed if each.version and each.generation not in needed]
