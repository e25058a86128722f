"""The releases of k0s that exist in a scenario, and what is wrong with some of them."""

import hashlib
from enum import Enum
from functools import cache
from typing import NamedTuple

from agent.api.upgrade import Binary, Release
from agent.k0s.version import Version

ARCH = "amd64"


class Flaw(Enum):
    FAILS = "fails its turn"
    FAILS_ON_WORKERS = "fails its turn on workers"
    FAILS_ONCE = "fails the first turn that tries it"
    CRASHES_LATE = "crashes on workers some minutes after their turns"
    CRASHES_LATE_ANYWHERE = "crashes on any host some minutes after its turn"


class Build(NamedTuple):
    """One binary. A version that has been built again has a higher number."""

    version: str
    number: int = 1

    def __str__(self):
        return short(self.version) + (f" (build {self.number})" if self.number > 1 else "")

    @property
    def sha256(self):
        return _sha256(self)

    @property
    def url(self):
        return f"https://mirror.example/{self.version}/{self.number}/k0s"

    def as_spec(self):
        return {"version": self.version, "binaries": [{"arch": ARCH, "url": self.url, "sha256": self.sha256}]}

    def as_listed(self):
        return Release(self.version, (Binary(ARCH, self.url, self.sha256),))


@cache
def _sha256(build):
    return hashlib.sha256(repr(build).encode()).hexdigest()


def build_at(url):
    *_, version, number, _ = url.split("/")
    return Build(version, int(number))


def short(version):
    return version.removeprefix("v").partition("+")[0]


@cache
def rank(version):
    return Version.parse(version)


def minor(version):
    return rank(version).minor


PATCHES = tuple(f"v1.33.{patch}+k0s.0" for patch in range(4, 9))
FIRST = PATCHES[0]
NEXT_MINOR = ("v1.34.1+k0s.0", "v1.34.2+k0s.0")
# A list of releases may name this version by mistake. No mirror has it.
TYPO = "v1.33.44+k0s.0"
