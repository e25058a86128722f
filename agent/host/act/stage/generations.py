"""Names the bundles that the agent puts in k0s's images folder, and decides which are still needed.

The bundles that a host receives together, in one step of a run, form a numbered generation. The file names
are the only state. k0s imports the files in name order at each start, so if two generations use one tag for
different images, the later generation wins.
"""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from agent.k0s.version import Version

_NAME = re.compile(r"k0s-agent-([0-9]{6})-(?:(v.+)-)?([0-9a-f]{64})\.tar")


class Placed(NamedTuple):
    generation: int
    # The k0s version that the bundle came with, or "" if it came with none.
    version: str
    sha256: str

    @property
    def name(self) -> str:
        parts = ("k0s-agent", f"{self.generation:06}", self.version, self.sha256)
        return f"{'-'.join(filter(None, parts))}.tar"


def images_folder(data_dir: str) -> Path:
    return Path(data_dir, "images")


def placed_in(folder: Path) -> list[Placed]:
    with suppress(OSError):
        found = filter(None, (_NAME.fullmatch(path.name) for path in folder.iterdir()))
        return sorted(Placed(int(each[1]), each[2] or "", each[3]) for each in found)
    return []


def places_for(wanted: Iterable[str], version: str, placed: Collection[Placed]) -> dict[str, Placed]:
    """Choose a file name for each of the `wanted` digests.

    The result stays the same after some or all of those files are in place, so a retry uses the same names.
    """
    newest = max((each.generation for each in placed), default=0)
    current = {each.sha256: each for each in placed if each.generation == newest}
    digests = set(wanted)
    if not current or not (digests <= current.keys() or digests >= current.keys()):
        newest, current = newest + 1, {}
    return {sha256: current.get(sha256) or Placed(newest, version, sha256) for sha256 in sorted(digests)}


def obsolete(placed: Collection[Placed], versions: Iterable[str]) -> list[Placed]:
    """Return the bundles that came with a k0s version that the host neither runs nor can roll back to.

    The last two generations are kept. So is, for each of `versions`, the generation that came with that
    version or with the closest earlier one. A bundle that came with no version holds an application's images,
    perhaps their only copy, and is never obsolete.
    """
    needed = set(sorted({each.generation for each in placed})[-2:])
    dated = [(version, each.generation) for each in placed if (version := Version.of(each.version))]
    for limit in filter(None, map(Version.of, versions)):
        if earlier := [each for each in dated if each[0] <= limit]:
            needed.add(max(earlier)[1])
    return [each for each in placed if each.version and each.generation not in needed]
