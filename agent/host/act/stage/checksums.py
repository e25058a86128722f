"""Finds a download's expected SHA-256, in the Upgrade or in a checksum file."""

import re

from agent.api.errors import BadInput
from agent.api.host import Source
from agent.api.masking import mask
from agent.host.act.stage.contents import is_html
from agent.host.act.stage.remote import Remote
from agent.host.urls import parse
from agent.runtime.files import as_text

SIZE_LIMIT = 1 << 20

_HASH = "(?P<hash>[0-9a-fA-F]{64})"
_GNU = re.compile(rf"{_HASH}\s+\*?(?P<name>\S.*)")
_BSD = re.compile(rf"(?i:SHA2?-?256) ?\((?P<name>.+)\) ?= ?{_HASH}")
_REMEDY = "Give the binary's sha256 in the Upgrade."


class Unsigned(BadInput):
    """This host requires a signature, and none could be found beside the file."""


def expected_sha256(source: Source, remote: Remote) -> str:
    if re.fullmatch(_HASH, source.sha256):
        return source.sha256.lower()
    if source.sha256 or not source.checksums_url:
        raise BadInput(f"{mask(source.url)} has no valid checksum", _REMEDY)
    name = parse(source.url).path.rpartition("/")[2]
    return listed_sha256(remote.read(source.checksums_url, SIZE_LIMIT), name, mask(source.checksums_url))


def listed_sha256(data: bytes, name: str, origin: str) -> str:
    """Return the checksum of `name` from a checksum file in the format of sha256sum or of BSD's sha256."""
    if is_html(data):
        raise BadInput(f"{origin} is an HTML page, not a checksum file", _REMEDY)
    exact, in_folders = set(), set()
    for line in as_text(data).splitlines():
        entry = re.split(r"\s#", line)[0].strip()
        if found := _GNU.fullmatch(entry) or _BSD.fullmatch(entry):
            listed = found["name"].replace("\\", "/").removeprefix("./")
            if listed == name:
                exact.add(found["hash"].lower())
            elif listed.endswith(f"/{name}"):
                in_folders.add(found["hash"].lower())
    hashes = exact or in_folders
    if len(hashes) != 1:
        count = "different checksums" if hashes else "no checksum"
        raise BadInput(f"{origin} lists {count} for {name}", _REMEDY)
    return hashes.pop()
