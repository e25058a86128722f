"""Which release this executable is, and the behaviour that depends on it."""

import json
import pkgutil
import re

_DATA = json.loads(pkgutil.get_data("k0s", "release.json"))

VERSION: str = _DATA["k0s"]
ETCD: str = _DATA["etcd"]
FAULT: str | None = _DATA["fault"]


def numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:3])


MINOR = "{}.{}".format(*numbers(VERSION))


def since(*firsts: str) -> bool:
    """Whether this release has a change, given its first release in each minor, oldest first."""
    own = numbers(VERSION)
    for first in map(numbers, firsts):
        if first[:2] == own[:2]:
            return own >= first
    return own > numbers(firsts[-1])


# These releases gave each minor its own worker-config writer, and shortened RestartSec.
FIXED = since("1.27.14", "1.28.10", "1.29.5", "1.30.1")
