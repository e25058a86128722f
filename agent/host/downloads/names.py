"""Names the staged files. The daemon needs these names, and leaves the downloads to child processes.

The image bundles that a host receives together, in one step of a run, form a numbered generation. Their file
names are the only state. k0s imports the files in name order at each start, so if two generations use one tag
for different images, the later generation wins.
"""

import hashlib
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from agent.api.host import Source
from agent.host.files import placement
from agent.k0s.install import Install
from agent.k0s.version import Version
from agent.runtime.files import read_bounded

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


def partial_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.partial")


@dataclass(frozen=True)
class SavedProofs:
    """The files beside a download that hold its checksum and its signature."""

    source: Source
    # A checksum from a checksum file is cached for one run only, since the mirror may be fixed before the next.
    run: str
    folder: Path

    @property
    def sum_file(self) -> Path:
        """The file that caches the SHA-256 which was read from the mirror's checksum file for this download."""
        key = "\n".join((self.run, self.source.url, self.source.checksums_url))
        return self.folder / f"sum-{hashlib.sha256(key.encode()).hexdigest()}"

    def signature_file(self, sha256: str) -> Path:
        return self.folder / f"signature-{sha256}"

    def known_sha256(self) -> str | None:
        """Return the checksum from the Upgrade or from the cache, or None if it must be fetched from the mirror."""
        text = self.source.sha256 or saved_content(self.sum_file).decode(errors="replace")
        return text.lower() if re.fullmatch("[0-9a-fA-F]{64}", text) else None


def saved_content(path: Path) -> bytes:
    """The content of a cached checksum or signature. It is empty if the file cannot be read."""
    with suppress(OSError):
        return read_bounded(path, 1 << 20)
    return b""
