"""The limits on an Upgrade's fields: as patterns and bounds for validation, and as schemas and CEL for the CRD.

Each pattern must mean the same in Python and in Go's RE2, which the API server uses.
"""

import re
from itertools import chain
from typing import NamedTuple

from msgspec import Meta

from agent.api.meta import Json
from agent.api.units import DAYS_DURATION_PATTERN


class Text(NamedTuple):
    """The constraint on a string field."""

    pattern: str
    longest: int
    # Describes a valid value. In an error message it follows the words "must be".
    wanted: str

    def fits(self, text: str) -> bool:
        return len(text) <= self.longest and re.fullmatch(self.pattern, text, re.ASCII) is not None

    @property
    def schema(self) -> Json:
        return {"pattern": self.pattern, "maxLength": self.longest}


# These two constants duplicate agent.k0s, which this layer may not import. A test keeps them equal.
RELEASES = "https://github.com/k0sproject/k0s/releases/download"
ARCHITECTURES = {
    "amd64": ("amd64", "x86_64", "x86-64", "x64"),
    "arm64": ("arm64", "aarch64"),
    "arm": ("arm", "armv7", "armv7l", "armhf"),
}

EVERY_HOST = "To select every host, leave spec.hosts out, or write `hosts: {selector: {}}`"

MOST_NAMES = 5000
MOST_ITEMS = 64
MOST_BINARIES = 48
MOST_GATES = 16
LONGEST_HOURS = 720
# The limit for durations that are compared with a certificate's lifetime.
LONGEST_LIFE_HOURS = 87600
MOST_UNAVAILABLE = 999_999
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
# k0s cannot change these network fields once the cluster exists.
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
    rf"^v?{_N}\.{_N}\.{_N}(-(alpha|beta|rc)\.{_N})?\+k0s\.{_N}([-.][0-9A-Za-z]{{1,16}}){{0,4}}$",
    64,
    "a full k0s version, such as v1.34.3+k0s.0",
)
MINOR = Text(rf"^v?{_N}\.{_N}$", 20, 'a minor version, such as "1.36"')
ARCH = Text(f"(?i)^({'|'.join(chain(*ARCHITECTURES.values()))})$", 16, "amd64, arm64 or arm")
URL = Text(
    rf"(?i)^(https?://{_HOST}([/?][^{_BLANK}]*)?|file://(localhost)?/[^{_BLANK}]+)$",
    4096,
    "a URL with no spaces that starts with https://, http:// or file:///",
)
SHA256 = Text("(?i)^((sha256:)?[0-9a-f]{64})?$", 71, "a SHA-256 checksum of 64 hexadecimal digits")
GIVEN_SHA256 = SHA256._replace(pattern="(?i)^(sha256:)?[0-9a-f]{64}$")
HOST_NAME = Text(f"^[^{_BLANK},]+$", 512, "one name, with no spaces or commas")
LABEL_KEY = Text(f"^({_DNS}/)?{_LABEL}$", 317, "a label key, such as example.com/pool")
LABEL_VALUE = Text(f"^({_LABEL})?$", 63, "a label value, of letters, digits, `-`, `_` and `.`")
BUDGET = Text("^([1-9][0-9]{0,5}|([1-9][0-9]?|100)%)$", 6, "a count of at least 1, or 1% to 100%")
DURATION = Text(f"^0$|{DAYS_DURATION_PATTERN}", 32, "a duration with a unit, such as 90s, 1h30m or 7d")
MOMENT = Text(
    r"^2[0-9]{3}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]{1,9})?(Z|[-+][0-9]{2}:[0-9]{2})$",
    35,
    "a date and time with its zone, such as 2027-01-10T00:00:00Z",
)
ABSOLUTE_PATH = Text(f"^/{_PATH}$", 1024, "an absolute path below /")
RELATIVE_PATH = Text(rf"^(\.{_PATH}|[^/.\x00-\x1f][^\x00-\x1f]*)$", 255, "a path relative to the directory")
MODE = Text("^(0o?)?[0-7]{3,4}$", 6, 'an octal mode, such as "0750"')
OWNER = Text(f"^{_ACCOUNT}(:{_ACCOUNT})?$", 128, "`user` or `user:group`, as names or numbers")
DAY = Text(f"(?i)^({'|'.join(f'{day[:3]}({day[3:]})?' for day in DAYS)})$", 9, "a day, such as Sat")
START = Text("^([01]?[0-9]|2[0-3]):[0-5][0-9]$", 5, "a time of day, from 00:00 to 23:59")
END = Text("^(([01]?[0-9]|2[0-3]):[0-5][0-9]|24:00)$", 5, "a time of day, from 00:00 to 24:00")
# Requiring a capital letter rules out `localtime`, which can differ between controllers.
TIME_ZONE = Text("^[A-Z][-+A-Za-z0-9_]*(/[-+A-Za-z0-9_]+)*$", 64, "an IANA time zone, such as Europe/Berlin")
API_VERSION = Text(f"^({_DNS}/)?v[0-9][a-z0-9]*$", 317, "an API version, such as v1 or longhorn.io/v1beta2")
KIND = Text("^[A-Z][A-Za-z0-9]*$", 63, "a kind, such as Volume")
OBJECT_NAME = Text(f"^[^{_BLANK}/%.][^{_BLANK}/%]*$", 253, "the name of one object")
CONDITION = Text(f"^[^{_BLANK}]+$", 316, "the type of a condition, such as Ready")
_KEY = r"([-A-Za-z0-9_/]|\\\.)+(\[[0-9]{1,4}\])*"
FIELD = Text(
    rf"^\.?{_KEY}(\.{_KEY})*$", 512, "a path to one field, such as status.phase or status.disks[0].state"
)
_CONFIG_KEY = rf"([^{_BLANK}.$\\\[\]]|\\\.)+"
CONFIG_PATH = Text(
    rf"^{_CONFIG_KEY}(\.{_CONFIG_KEY}){{0,15}}$",
    512,
    "a path to one field, such as api.extraArgs.audit-log-path",
)
VALUE = Text(r"^[^\x00-\x1f]*$", 256, "one line of text")
SERVER_URL = Text(
    rf"(?i)^https?://{_HOST}(/[^{_BLANK}?#]*)?$",
    1024,
    "a URL that starts with https:// or http://, with no query",
)
QUERY = Text(r"^\s*\S[\s\S]*$", 4096, "a PromQL query")
CERTIFICATES = Text(r"^[\s\S]*-----BEGIN CERTIFICATE-----[\s\S]*$", 32768, "certificates in PEM form")


def about(description: str, schema: Text | Json | None = None) -> Meta:
    """Return the description and constraints of a field for the CRD.

    Decoding does not enforce the constraints, so that one invalid Upgrade cannot make a whole list
    unreadable.
    """
    extra = schema.schema if isinstance(schema, Text) else schema
    return Meta(description=description, extra_json_schema=extra)


def plain_arch(name: str) -> str:
    """Return k0s's name for an architecture, such as amd64 for x86_64. An unknown name is returned unchanged."""
    return next((arch for arch, names in ARCHITECTURES.items() if name.lower() in names), name)


def _rules(*rules: tuple[str, str]) -> Json:
    return {"x-kubernetes-validations": [{"rule": rule, "message": message} for rule, message in rules]}


def _keyed_by(key: str) -> Json:
    return {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": [key]}


def _open(**properties: Json) -> Json:
    """Return the schema of an object that has these properties and also accepts unknown fields."""
    return {"type": "object", "x-kubernetes-preserve-unknown-fields": True, "properties": properties}


def _named_list(**properties: Json) -> Json:
    item = _open(name={"type": "string", "minLength": 1}, **properties) | {"required": ["name"]}
    return {"type": "array", "items": item} | _keyed_by("name")


def _official(version: str) -> str:
    """Return CEL that tests whether binary `b` has the official release URL for its architecture and `version`."""
    # The version may or may not start with `v`. Adding a `v` and then collapsing `vv` handles both spellings.
    start = f"'{RELEASES}/v' + {version} + '/k0s-v' + {version}"
    return " || ".join(
        f"({_is_arch('b', arch)} && "
        f"b.url.replace('%2B', '+').replace('%2b', '+') == ({start} + '-{arch}').replace('vv', 'v'))"
        for arch in ARCHITECTURES
    )


def _is_arch(binary: str, arch: str) -> str:
    return f"{binary}.arch.lowerAscii() in {list(ARCHITECTURES[arch])}"


def _listed_once(arch: str) -> str:
    """Return CEL that tests that no version has two binaries of this architecture.

    Versions are compared as text, so two spellings of the same version are not caught here.
    """
    return (
        f"size(self.filter(b, !has(b.version) && {_is_arch('b', arch)})) <= 1 && "
        f"self.all(a, !has(a.version) || !({_is_arch('a', arch)}) || "
        f"self.exists_one(b, has(b.version) && b.version == a.version && {_is_arch('b', arch)}))"
    )


def _given(*fields: str) -> str:
    """Return CEL that counts how many of these fields are set."""
    return " + ".join(f"(has(self.{field}) ? 1 : 0)" for field in fields)


def _at_most_hours(hours: int) -> tuple[str, str]:
    """Return a CEL rule that limits a duration, and the rule's message.

    CEL's durations have no unit for days, so the rule splits the days off and converts them itself.
    """
    days = "double(self.split('d')[0]) * 86400.0"
    rest = "(self.endsWith('d') ? 0.0 : double(duration(self.split('d')[1]).getSeconds()))"
    rule = (
        f"self.contains('d') ? {days} + {rest} <= {hours * 3600}.0 : duration(self) <= duration('{hours}h')"
    )
    return rule, f"must be at most {hours}h"


def no_nulls(properties: Json) -> Json:
    """Return a CEL rule that rejects an object in which one of the nullable `properties` is null.

    CEL's `has` treats a null field as absent, but `size` still counts it, so the rule compares the two
    counts. A search among the keys could name the field, but API servers up to 1.31 reject its estimated
    cost.
    """
    nullable = " or ".join(name for name, schema in properties.items() if schema.get("nullable"))
    message = f"{nullable} is empty: fill it in or remove it. {EVERY_HOST}"
    return {"rule": f"size(dyn(self)) == {_given(*properties)}", "message": message}


_NO_PARENT = _rules(("!self.matches('(^|/)[.][.](/|$)')", "must not contain `..`"))
_NOT_ZERO = ("self.matches('[1-9]')", "must be longer than zero")
_HAS_BINARIES = "has(self.binaries) && size(self.binaries) > 0"

PERIOD_SCHEMA = DURATION.schema | _rules(_at_most_hours(LONGEST_HOURS))
TIMEOUT_SCHEMA = DURATION.schema | _rules(_NOT_ZERO, _at_most_hours(LONGEST_HOURS))
LIFE_SCHEMA = DURATION.schema | _rules(_NOT_ZERO, _at_most_hours(LONGEST_LIFE_HOURS))
# The field is an int-or-string: the bounds apply to a number, and the pattern to a string.
BUDGET_SCHEMA = BUDGET.schema | {"minimum": 1, "maximum": MOST_UNAVAILABLE}
PATH_SCHEMA = ABSOLUTE_PATH.schema | _NO_PARENT
MUST_CONTAIN_SCHEMA = {"maxItems": MOST_ITEMS, "items": RELATIVE_PATH.schema | _NO_PARENT}
DIRECTORIES_SCHEMA = {"maxItems": MOST_ITEMS} | _keyed_by("path")
BINARIES_SCHEMA = {"maxItems": MOST_BINARIES} | _rules(
    *((_listed_once(arch), f"{arch} is listed twice") for arch in ARCHITECTURES)
)
BUNDLES_SCHEMA = {"maxItems": MOST_ITEMS}
ZONES_SCHEMA = {"maxItems": MOST_ITEMS, "items": LABEL_VALUE.schema, "x-kubernetes-list-type": "set"}
DAYS_SCHEMA = {"minItems": 1, "maxItems": len(DAYS), "items": DAY.schema}
_NOT_EMPTY = "self.start != self.end && '0' + self.start != self.end && self.start != '0' + self.end"
WINDOWS_SCHEMA = {
    "maxItems": MOST_ITEMS,
    "items": _rules((_NOT_EMPTY, "starts when it ends; a whole day is 00:00 to 24:00")),
}
GATES_SCHEMA = {
    "maxItems": MOST_GATES,
    "items": _rules(("has(self.resource) != has(self.prometheus)", "needs either resource or prometheus")),
} | _keyed_by("name")
VALUES_SCHEMA = {"minItems": 1, "maxItems": MOST_ITEMS, "items": VALUE.schema}
# `in` is a CEL keyword, so Kubernetes exposes the field as `__in__`.
_COMPARISONS = _given("equals", "notEquals", "__in__")
RESOURCE_SCHEMA = _rules(
    ("!(self.apiVersion == 'v1' && self.kind == 'Secret')", "a gate may not read Secrets"),
    ("!(has(self.name) && has(self.selector))", "takes a name or a selector, not both"),
    ("has(self.condition) != has(self.field)", "needs either condition or field"),
    (
        f"{_COMPARISONS} == 1 || ({_COMPARISONS} == 0 && has(self.condition))",
        "needs one of equals, notEquals and in",
    ),
)
ANY_NAMES_SCHEMA = {"maxItems": MOST_NAMES, "items": HOST_NAME.schema}
NAMES_SCHEMA = {"minItems": 1} | ANY_NAMES_SCHEMA
_VALUES_FIT_OPERATOR = (
    "(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)",
    "In and NotIn need values, and Exists and DoesNotExist take none",
)
_REQUIREMENT = {
    "properties": {"key": LABEL_KEY.schema, "values": {"maxItems": MOST_NAMES, "items": LABEL_VALUE.schema}}
} | _rules(_VALUES_FIT_OPERATOR)
SELECTOR_SCHEMA = {
    "properties": {
        "matchLabels": {"maxProperties": MOST_ITEMS, "additionalProperties": LABEL_VALUE.schema},
        "matchExpressions": {"maxItems": MOST_ITEMS, "items": _REQUIREMENT},
    }
}
# Unless a field is nullable, the API server drops its null before `no_nulls` can refuse it.
_NULLABLE = {"nullable": True}
_LABELS_WITHOUT_NULLS = {"additionalProperties": _NULLABLE} | _rules(
    ("self.all(key, type(self[key]) == string)", "has a label with no value")
)
_SELECTOR_WITHOUT_NULLS = {
    "properties": {"matchLabels": _NULLABLE | _LABELS_WITHOUT_NULLS, "matchExpressions": _NULLABLE}
}
HOSTS_SCHEMA = {**_NULLABLE, "properties": {"selector": _SELECTOR_WITHOUT_NULLS}} | _rules(
    ("has(self.names) || has(self.selector)", "needs names or a selector; for every host, leave it out")
)
_FIXED = {"type": "string"} | _rules(("false", "cannot be changed in a cluster that exists"))
CONFIG_SCHEMA = {"minProperties": 1} | _open(
    network=_open(**dict.fromkeys(FIXED_NETWORK_FIELDS, _FIXED)),
    extensions=_open(helm=_open(charts=_named_list(version={"type": "string"}), repositories=_named_list())),
    workerProfiles=_named_list(),
)
_FIXED_PATHS = ["network", *(f"network.{name}" for name in FIXED_NETWORK_FIELDS)]
_NOT_FIXED = _rules((f"!(self in {_FIXED_PATHS})", "cannot be changed in a cluster that exists"))
REMOVE_SCHEMA = {"maxItems": MOST_ITEMS, "items": CONFIG_PATH.schema | _NOT_FIXED}
CONFIG_CHANGE_SCHEMA = _rules(
    ("has(self.spec) || (has(self.remove) && size(self.remove) > 0)", "needs spec or remove")
)
MOMENT_SCHEMA = MOMENT.schema | _rules(
    ("timestamp(self) > timestamp('1999-01-01T00:00:00Z')", "must be a real date")
)
RESTART_SCHEMA = _rules(
    ("has(self.after) || has(self.certificatesExpireWithin)", "needs after or certificatesExpireWithin")
)
REBOOT_SCHEMA = _rules(("has(self.after) || has(self.whenNeeded)", "needs after or whenNeeded"))
SPEC_SCHEMA = _rules(
    (
        "has(self.version) || has(self.config) || (has(self.directories) && size(self.directories) > 0) || "
        "(has(self.bundles) && size(self.bundles) > 0) || has(self.restart) || has(self.reboot) || "
        "has(self.follow)",
        "asks for nothing: give version, follow, bundles, directories, config, restart or reboot",
    ),
    ("!(has(self.version) && has(self.follow))", "takes version or follow, not both"),
    (f"has(self.version) || !({_HAS_BINARIES})", "binaries need a version"),
    (
        f"!has(self.version) || !({_HAS_BINARIES}) || self.binaries.all(b, "
        f"(has(b.sha256) && b.sha256 != '') || "
        f"(has(b.version) ? ({_official('b.version')}) : ({_official('self.version')})))",
        "a binary needs a sha256, unless its URL is that of the official release",
    ),
)
