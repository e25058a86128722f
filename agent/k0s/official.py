"""Where the k0s project publishes its releases."""

from functools import lru_cache
from urllib.parse import quote

from agent.api.host import Source
from agent.k0s.version import Version

RELEASES = "https://github.com/k0sproject/k0s/releases/download"
RELEASE_LIST = "https://docs.k0sproject.io/versions.json"
ARCHITECTURES = ("amd64", "arm64", "arm")

_CHECKSUMS_SINCE = Version.parse("v1.28.2-rc.0+k0s.0")


@lru_cache(maxsize=64)
def official_source(version: str, arch: str) -> Source:
    folder, known = f"{RELEASES}/{quote(version)}", Version.of(version)
    checksums = "" if known and known < _CHECKSUMS_SINCE else f"{folder}/sha256sums.txt"
    return Source(url=f"{folder}/k0s-{quote(version)}-{arch}", checksums_url=checksums)


def is_official(url: str, version: str, arch: str) -> bool:
    return url.replace("+", "%2B").replace("%2b", "%2B") == official_source(version, arch).url
