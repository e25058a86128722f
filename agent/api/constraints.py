"""What the fields of an Upgrade may hold: once as patterns and bounds, and again as the CRD says it.

The patterns must mean the same to Python and to Go's RE2.
"""

import re
from typing import NamedTuple

from agent.api.meta import Json
from agent.api.units import DURATION_PATTERN


class Text(NamedTuple):
    pattern: str
    longest: int
    # Completes "must be".
    wanted: str

    def fits(self, text: str) -> bool:
        return len(text) <= self.longest and re.fullmatch(self.pattern, text, re.ASCII) is not None

    @property
    def schema(self) -> Json:
        return {"pattern": self.pattern, "maxLength": self.longest}


# The same as in agent.releases, which this layer may not import. A test holds them equal.
RELEASES = "https://github.com/k0sproject/k0s/releases/download"
ARCHITECTURES = {
    "amd64": ("amd64", "x86_64", "x86-64", "x64"),
    "arm64": ("arm64", "aarch64"),
    "arm": ("arm", "armv7", "armv7l", "armhf"),
}

MOST_NAMES = 5000
MOST_ITEMS = 64
LONGEST_HOURS = 720
MOST_UNAVAILABLE = 999_999
# k0s cannot change these in a cluster that exists.
FIXED_NETWORK_FIELDS = ("podCIDR", "provider")

_N = "[0-9]{1,9}"
_DNS = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*"
_LABEL = "[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_ACCOUNT = "[A-Za-z0-9_][-A-Za-z0-9_.]*[$]?"
_BLANK = r"\x00-\x20\x7f"
# The rest of a path, with at least one character that is neither a slash nor a dot.
_PATH = r"[/.]*[^/.\x00-\x1f][^\x00-\x1f]*"
_HOST = rf"([^{_BLANK}/?#@]*@)?([a-z0-9_][-a-z0-9_.]*|\[[0-9a-f:.]+\])(:[0-9]{{1,5}})?"

NAME = Text(f"^{_DNS}$", 63, "lower-case letters, digits, `-` and `.`, with a letter or digit at each end")
VERSION = Text(
    rf"^v?{_N}\.{_N}\.{_N}(-(alpha|beta|rc)\.{_N})?\+k0s\.{_N}$",
    64,
    "a full k0s version, such as v1.34.3+k0s.0",
)
ARCH = Text(
    f"(?i)^({'|'.join(name for names in ARCHITECTURES.values() for name in names)})$",
    16,
    "amd64, arm64 or arm",
)
URL = Text(
    rf"(?i)^(https?://{_HOST}([/?][^{_BLANK}]*)?|file://(localhost)?/[^{_BLANK}]+)$",
    4096,
    "a URL with no spaces that starts with https://, http:// or file:///",
)
SHA256 = Text("(?i)^((sha256:)?[0-9a-f]{64})?$", 71, "a SHA-256 checksum of 64 hexadecimal digits")
HOST_NAME = Text(f"^[^{_BLANK},]+$", 512, "one name, with no spaces or commas")
LABEL_KEY = Text(f"^({_DNS}/)?{_LABEL}$", 317, "a label key, such as example.com/pool")
LABEL_VALUE = Text(f"^({_LABEL})?$", 63, "a label value, of letters, digits, `-`, `_` and `.`")
BUDGET = Text("^([1-9][0-9]{0,5}|([1-9][0-9]?|100)%)$", 6, "a count of at least 1, or 1% to 100%")
DURATION = Text(f"^0$|{DURATION_PATTERN}", 32, "a duration with a unit, such as 90s, 5m or 1h30m")
ABSOLUTE_PATH = Text(f"^/{_PATH}$", 1024, "an absolute path below /")
RELATIVE_PATH = Text(rf"^(\.{_PATH}|[^/.\x00-\x1f][^\x00-\x1f]*)$", 255, "a path relative to the directory")
MODE = Text("^(0o?)?[0-7]{3,4}$", 6, 'an octal mode, such as "0750"')
OWNER = Text(f"^{_ACCOUNT}(:{_ACCOUNT})?$", 128, "`user` or `user:group`, as names or numbers")


def _rules(*rules: tuple[str, str]) -> Json:
    return {"x-kubernetes-validations": [{"rule": rule, "message": message} for rule, message in rules]}


def _keyed_by(key: str) -> Json:
    return {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": [key]}


def _open(**properties: Json) -> Json:
    """An object with these fields, and any others."""
    return {"type": "object", "x-kubernetes-preserve-unknown-fields": True, "properties": properties}


def _named_list(**properties: Json) -> Json:
    item = _open(name={"type": "string", "minLength": 1}, **properties) | {"required": ["name"]}
    return {"type": "array", "items": item} | _keyed_by("name")


def _official(arch: str) -> str:
    """CEL: whether the binary `b` is the official one of this architecture."""
    # With a `v` put before a version that has one, and taken off again, both spellings give the same URL.
    url = f"'{RELEASES}/v' + self.version + '/k0s-v' + self.version + '-{arch}'"
    return (
        f"b.arch.lowerAscii() in {list(ARCHITECTURES[arch])} && "
        f"b.url.replace('%2B', '+').replace('%2b', '+') == ({url}).replace('vv', 'v')"
    )


_NO_PARENT = _rules(("!self.matches('(^|/)[.][.](/|$)')", "must not contain `..`"))
_NOT_TOO_LONG = (f"duration(self) <= duration('{LONGEST_HOURS}h')", f"must be at most {LONGEST_HOURS}h")
_HAS_BINARIES = "has(self.binaries) && size(self.binaries) > 0"

PERIOD_SCHEMA = DURATION.schema | _rules(_NOT_TOO_LONG)
TIMEOUT_SCHEMA = DURATION.schema | _rules(
    ("duration(self) > duration('0s')", "must be longer than zero"), _NOT_TOO_LONG
)
# Bounds apply to a number, and the pattern to a string.
BUDGET_SCHEMA = BUDGET.schema | {"minimum": 1, "maximum": MOST_UNAVAILABLE}
PATH_SCHEMA = ABSOLUTE_PATH.schema | _NO_PARENT
MUST_CONTAIN_SCHEMA = {"maxItems": MOST_ITEMS, "items": RELATIVE_PATH.schema | _NO_PARENT}
DIRECTORIES_SCHEMA = {"maxItems": MOST_ITEMS} | _keyed_by("path")
BINARIES_SCHEMA = {"maxItems": len(ARCHITECTURES)} | _rules(
    *(
        (f"size(self.filter(b, b.arch.lowerAscii() in {list(names)})) <= 1", f"{arch} is listed twice")
        for arch, names in ARCHITECTURES.items()
    )
)
NAMES_SCHEMA = {"minItems": 1, "maxItems": MOST_NAMES, "items": HOST_NAME.schema}
HOSTS_SCHEMA = _rules(
    ("has(self.names) || has(self.selector)", "needs names or a selector; for every host, leave it out")
)
SELECTOR_SCHEMA = {
    "properties": {
        "matchLabels": {"maxProperties": MOST_ITEMS, "additionalProperties": LABEL_VALUE.schema},
        "matchExpressions": {
            "maxItems": MOST_ITEMS,
            "items": {
                "properties": {
                    "key": LABEL_KEY.schema,
                    "values": {"maxItems": MOST_NAMES, "items": LABEL_VALUE.schema},
                },
                **_rules(
                    (
                        "(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)",
                        "In and NotIn need values, and Exists and DoesNotExist take none",
                    )
                ),
            },
        },
    }
}
_FIXED = {"type": "string"} | _rules(("false", "cannot be changed in a cluster that exists"))
CONFIG_SCHEMA = {"minProperties": 1} | _open(
    network=_open(**dict.fromkeys(FIXED_NETWORK_FIELDS, _FIXED)),
    extensions=_open(helm=_open(charts=_named_list(version={"type": "string"}), repositories=_named_list())),
    workerProfiles=_named_list(),
)
SPEC_SCHEMA = _rules(
    (
        "has(self.version) || has(self.config) || (has(self.directories) && size(self.directories) > 0)",
        "asks for nothing: give version, directories or config",
    ),
    (f"has(self.version) || !({_HAS_BINARIES})", "binaries need a version"),
    (
        f"!has(self.version) || !({_HAS_BINARIES}) || self.binaries.all(b, "
        f"(has(b.sha256) && b.sha256 != '') || {' || '.join(f'({_official(a)})' for a in ARCHITECTURES)})",
        "a binary needs a sha256, unless its URL is that of the official release",
    ),
)
