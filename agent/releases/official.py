"""Where the k0s project publishes its releases."""

from functools import lru_cache
from urllib.parse import quote

from agent.api.host import Source

RELEASES = "https://github.com/k0sproject/k0s/releases/download"
ARCHITECTURES = ("amd64", "arm64", "arm")


@lru_cache(maxsize=64)
def official_source(version: str, arch: str) -> Source:
    folder = f"{RELEASES}/{quote(version)}"
    return Source(url=f"{folder}/k0s-{quote(version)}-{arch}", checksums_url=f"{folder}/sha256sums.txt")


def is_official(url: str, version: str, arch: str) -> bool:
    return url.replace("+", "%2B").replace("%2b", "%2B") == official_source(version, arch).url
