"""k0s versions, their order, and where the k0s project publishes them."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import quote

from agent.api.errors import BadInput
from agent.api.formats import RELEASES, STAGES, version_parts
from agent.api.host import Source

_NUMBER = "([0-9]{1,9})"
RELEASE_LIST = "https://docs.k0sproject.io/versions.json"
ARCHITECTURES = ("amd64", "arm64", "arm")


class Minor(NamedTuple):
    major: int
    minor: int

    @classmethod
    @lru_cache(maxsize=256)
    def of(cls, text: str | None) -> "Minor | None":
        """The minor of any dotted version, such as a kubelet's or etcd's. None if it is not one."""
        found = re.match(r"v?([0-9]{1,9})\.([0-9]{1,9})", text) if text else None
        return cls(int(found[1]), int(found[2])) if found else None

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


class Version(NamedTuple):
    """A k0s version, such as v1.33.4+k0s.0.

    Unlike in semantic versioning, the build number affects the order.
    """

    minor: Minor
    patch: int
    # An index into STAGES and a number, so that a release sorts after its release candidates.
    stage: tuple[int, int]
    build: int
    # A vendor's suffix, such as -ec.1, in two forms. The first has its numbers padded, so that -ec.10 sorts
    # after -ec.9. The second is as written.
    suffix: tuple[str, str] = ("", "")

    @classmethod
    @lru_cache(maxsize=256)
    def of(cls, text: str) -> "Version | None":
        """Parse a full k0s version, or return None if the text is not one. `parse` raises instead."""
        parts = version_parts(text)
        return cls(Minor(*parts[0]), *parts[1:]) if parts else None

    @classmethod
    def parse(cls, text: str) -> "Version":
        if version := cls.of(text):
            return version
        raise BadInput(f"{text!r} is not a k0s version", "Write it in full, such as v1.34.3+k0s.0.")

    @property
    def final(self) -> bool:
        """Whether this is a release, and not an alpha, a beta or a release candidate."""
        return not STAGES[self.stage[0]]

    def __str__(self) -> str:
        name = STAGES[self.stage[0]]
        stage = f"-{name}.{self.stage[1]}" if name else ""
        return f"v{self.minor}.{self.patch}{stage}+k0s.{self.build}{self.suffix[1]}"


def is_abbreviated(text: str) -> bool:
    """Whether the text names only a minor, as 1.36 does, or a Kubernetes patch, as 1.36.3 does."""
    return re.fullmatch(rf"v?{_NUMBER}\.{_NUMBER}(\.{_NUMBER})?", text) is not None


def newest_named(text: str, versions: Iterable[Version]) -> Version | None:
    """Return the newest final release among `versions` that a full or an abbreviated version names."""
    if not is_abbreviated(text):
        return next((each for each in versions if each.final and each == Version.of(text)), None)
    numbers = tuple(map(int, text.removeprefix("v").split(".")))
    named = (each for each in versions if (*each.minor, each.patch)[: len(numbers)] == numbers)
    return max((each for each in named if each.final), default=None)


def is_older(version: str, than: str) -> bool:
    """Whether the first k0s version is older than the second. False if either text is not a version."""
    one, other = Version.of(version), Version.of(than)
    return one is not None and other is not None and one < other


_CHECKSUMS_SINCE = Version.parse("v1.28.2-rc.0+k0s.0")


@lru_cache(maxsize=64)
def official_source(version: str, arch: str) -> Source:
    """The URLs of an official k0s binary and of its checksum file. Early releases have no checksum file."""
    folder, known = f"{RELEASES}/{quote(version)}", Version.of(version)
    checksums = "" if known and known < _CHECKSUMS_SINCE else f"{folder}/sha256sums.txt"
    return Source(url=f"{folder}/k0s-{quote(version)}-{arch}", checksums_url=checksums)


def is_official(url: str, version: str, arch: str) -> bool:
    return url.replace("+", "%2B").replace("%2b", "%2B") == official_source(version, arch).url
