"""The formats of single values, such as versions, URLs and durations, each as a rule with one canonical spelling."""

import re
from collections.abc import Iterator
from datetime import UTC
from itertools import chain

from agent.api.rules import AllOf, Custom, InCrd, Require, Respell, Rule, Text, cel
from agent.api.units import DAYS_DURATION_PATTERN, moment, seconds

# Where k0s's official releases are.
RELEASES = "https://github.com/k0sproject/k0s/releases/download"
ARCHITECTURES = {
    "amd64": ("amd64", "x86_64", "x86-64", "x64"),
    "arm64": ("arm64", "aarch64"),
    "arm": ("arm", "armv7", "armv7l", "armhf"),
}

DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")

MOST_NAMES = 5000
MOST_ITEMS = 64
LONGEST_HOURS = 720
# The limit for durations that are compared with a certificate's lifetime.
LONGEST_LIFE_HOURS = 87600

_N = "[0-9]{1,9}"
_DNS = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*"
_LABEL = "[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_ACCOUNT = "[A-Za-z0-9_][-A-Za-z0-9_.]*[$]?"
_BLANK = r"\x00-\x20\x7f"
# The rest of a path, with at least one character that is neither a slash nor a dot.
_PATH = r"[/.]*[^/.\x00-\x1f][^\x00-\x1f]*"
_HOUR = "([01][0-9]|2[0-3])"
_MINUTE = "[0-5][0-9]"
_OFFSET = f"([Zz]|UTC|[-+]{_HOUR}(:?{_MINUTE})?)"
_DAY = f"({'|'.join(f'{day[:3]}({day[3:]})?' for day in DAYS)})"
_HOST = rf"([^{_BLANK}/?#@]*@)?([a-z0-9_][-a-z0-9_.]*|\[[0-9a-f:.]+\])(:[0-9]{{1,5}})?"
_VERSION = re.compile(
    rf"v?({_N})\.({_N})\.({_N})(?:-(alpha|beta|rc)\.({_N}))?\+k0s\.({_N})((?:[-.][0-9A-Za-z]{{1,16}}){{0,4}})"
)
# A final release has no stage, and sorts after its release candidates.
STAGES = ("alpha", "beta", "rc", "")


def version_parts(text: str) -> tuple[tuple[int, int], int, tuple[int, int], int, tuple[str, str]] | None:
    """Split a full k0s version into the fields of `agent.k0s.version.Version`, which sort as versions do.

    Returns None if the text is not such a version.
    """
    if not (found := _VERSION.fullmatch(text)):
        return None
    major, minor, patch, stage, count, build, suffix = found.groups("")
    padded = re.sub("[0-9]+", lambda number: number[0].zfill(16), suffix)
    return (
        (int(major), int(minor)),
        int(patch),
        (STAGES.index(stage), int(count or 0)),
        int(build),
        (padded, suffix),
    )


def plain_arch(name: str) -> str:
    """Return k0s's name for an architecture, such as amd64 for x86_64. An unknown name is returned unchanged."""
    return next((arch for arch, names in ARCHITECTURES.items() if name.lower() in names), name)


def _meant_version(text: str) -> str | None:
    """Return the k0s version for a Kubernetes version, a Node's kubelet version, or the tag of a k0s image."""
    found = re.fullmatch(r"[vV]?(\d+\.\d+\.\d+)(?:[-+ ]k0s(?:\.(\d+))?)?", text)
    return f"v{found[1]}+k0s.{found[2] or 0}" if found else None


def _lower_scheme(url: str) -> str:
    scheme, colon, rest = url.partition(":")
    return scheme.lower() + colon + rest


def _bare_checksum(text: str) -> str:
    return text.lower().removeprefix("sha256:")


def _clean_path(text: str) -> str:
    parts = [part for part in text.split("/") if part not in ("", ".")]
    return ("/" if text.startswith("/") else "") + "/".join(parts)


def _is_time_zone(name: str) -> bool:
    # Imported late, because only an Upgrade with windows needs the time zone database.
    from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

    try:
        ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        return False
    return True


def _unknown_time_zone(name: str, path: str) -> Iterator[str]:
    if not _is_time_zone(name):
        yield f"{path} must be {_ZONE_NAME.wanted}, not {name!r}"


def _impossible_date(text: str, path: str) -> Iterator[str]:
    try:
        moment(text)
    except ValueError as error:
        yield f"{path} is not a real date and time: {error}"


def cel_timestamp(field: str) -> str:
    """Return CEL for the time in a field that fits TIMESTAMP. CEL's own `timestamp` takes only RFC 3339."""
    time = f"{field}.substring(11).find('^[0-9:.]+')"
    # This is empty for Z and UTC, and otherwise reads like +01 or +0100.
    offset = f"{field}.substring(16).find('[-+].*').replace(':', '')"
    zone = f"{offset} == '' ? 'Z' : {offset}.substring(0, 3) + ':' + ({offset} + '00').substring(3, 5)"
    return f"timestamp({field}.substring(0, 10) + 'T' + {time} + (size({time}) == 5 ? ':00' : '') + ({zone}))"


def _single_days(entries: tuple[str, ...]) -> tuple[str, ...]:
    """Return the short name of each day that the entries cover. A range may span the weekend, as Fri-Mon does."""
    week = [day[:3] for day in DAYS]
    days: list[str] = []
    for entry in filter(DAY_OR_RANGE.fits, entries):
        ends = [week.index(name[:3].title()) for name in entry.split("-")]
        length = (ends[-1] - ends[0]) % len(week) + 1
        days += (week + week)[ends[0] : ends[0] + length]
    return tuple(dict.fromkeys(days))


def duration(most_hours: int, *, may_be_zero: bool = False) -> Rule:
    """Return the rule for a duration, such as `90s` or `7d`, that may be at most `most_hours` long."""
    # CEL's durations have no unit for days, so the rule splits the days off and converts them itself.
    days = "double(self.split('d')[0]) * 86400.0"
    rest = "(self.endsWith('d') ? 0.0 : double(duration(self.split('d')[1]).getSeconds()))"
    short_enough = Require(
        lambda text: seconds(text) <= most_hours * 3600,
        f"must be at most {most_hours}h",
        f"self.contains('d') ? {days} + {rest} <= {most_hours * 3600}.0 : duration(self) <= duration('{most_hours}h')",
    )
    if may_be_zero:
        return AllOf(DURATION, short_enough)
    return AllOf(
        DURATION, Require(seconds, "must be longer than zero", "self.matches('[1-9]')"), short_enough
    )


NAME = Text(f"^{_DNS}$", 63, "lower-case letters, digits, `-` and `.`, with a letter or digit at each end")
VERSION = Text(
    f"^{_VERSION.pattern}$",
    64,
    "a full k0s version, such as v1.34.3+k0s.0",
    canonical=lambda text: f"v{text.removeprefix('v')}",
    hint=_meant_version,
)
MINOR = Text(
    rf"^v?{_N}\.{_N}$", 20, 'a minor version, such as "1.36"', canonical=lambda text: text.removeprefix("v")
)
ARCH = Text(
    f"(?i)^({'|'.join(chain(*ARCHITECTURES.values()))})$", 16, "amd64, arm64 or arm", canonical=plain_arch
)
URL = Text(
    rf"(?i)^(https?://{_HOST}([/?][^{_BLANK}]*)?|file://(localhost)?/[^{_BLANK}]+)$",
    4096,
    "a URL with no spaces that starts with https://, http:// or file:///",
    canonical=_lower_scheme,
    secret=True,
)
_CHECKSUM = "a SHA-256 checksum of 64 hexadecimal digits"
SHA256 = Text("(?i)^(sha256:)?[0-9a-f]{64}$", 71, _CHECKSUM, canonical=_bare_checksum)
SHA256_OR_EMPTY = Text("(?i)^((sha256:)?[0-9a-f]{64})?$", 71, _CHECKSUM, canonical=_bare_checksum)
HOST_NAME = Text(f"^[^{_BLANK},]+$", 512, "one name, with no spaces or commas")
LABEL_KEY = Text(f"^({_DNS}/)?{_LABEL}$", 317, "a label key, such as example.com/pool")
LABEL_VALUE = Text(f"^({_LABEL})?$", 63, "a label value, of letters, digits, `-`, `_` and `.`")
BUDGET = AllOf(
    Text(
        "^([1-9][0-9]{0,5}|([1-9][0-9]?|100)%)$",
        6,
        "a count of at least 1, or 1% to 100%",
        # A count becomes an int, because `Workers.budget` would read the string "2" as 2%.
        canonical=lambda text: text if "%" in text else int(text),
    ),
    # The field is an int-or-string. The API server applies the pattern to a string, and these bounds to a number.
    InCrd({"minimum": 1, "maximum": 999_999}),
)
DURATION = Text(
    f"^0$|{DAYS_DURATION_PATTERN}",
    32,
    "a duration with a unit, such as 90s, 1h30m or 7d",
    canonical=lambda text: "0s" if text == "0" else text,
)
PERIOD = duration(LONGEST_HOURS, may_be_zero=True)
TIMEOUT = duration(LONGEST_HOURS)
LIFETIME = duration(LONGEST_LIFE_HOURS)
TIMESTAMP = Text(
    rf"^2[0-9]{{3}}-[0-9]{{2}}-[0-9]{{2}}[Tt ]{_HOUR}:{_MINUTE}(:{_MINUTE}(\.[0-9]{{1,9}})?)? ?{_OFFSET}$",
    36,
    "a date and time with its zone, such as 2027-01-10T00:00:00Z",
)
_REAL_DATE = "timestamp(self.substring(0, 10) + 'T00:00:00Z') > timestamp('1999-01-01T00:00:00Z')"
MOMENT = AllOf(
    TIMESTAMP,
    Custom(_impossible_date, cel(_REAL_DATE, "must be a real date")),
    Respell(lambda text: moment(text).astimezone(UTC).isoformat().replace("+00:00", "Z")),
)
_NO_PARENT = Require(
    lambda text: ".." not in text.split("/"), "must not contain `..`", "!self.matches('(^|/)[.][.](/|$)')"
)
ABSOLUTE_PATH = AllOf(
    _NO_PARENT, Text(f"^/{_PATH}$", 1024, "an absolute path below /", canonical=_clean_path)
)
RELATIVE_PATH = AllOf(
    _NO_PARENT,
    Text(
        rf"^(\.{_PATH}|[^/.\x00-\x1f][^\x00-\x1f]*)$",
        255,
        "a path relative to the directory",
        canonical=_clean_path,
    ),
)
MODE = Text(
    "^(0o?)?[0-7]{3,4}$", 6, 'an octal mode, such as "0750"', canonical=lambda text: f"{int(text, 8):04o}"
)
OWNER = Text(f"^{_ACCOUNT}(:{_ACCOUNT})?$", 128, "`user` or `user:group`, as names or numbers")
DAY_OR_RANGE = Text(f"(?i)^{_DAY}(-{_DAY})?$", 19, "a day, such as Sat, or a range, such as Mon-Fri")
SINGLE_DAYS = Respell(_single_days)
START = Text(
    "^([01]?[0-9]|2[0-3]):[0-5][0-9]$",
    5,
    "a time of day, from 00:00 to 23:59",
    canonical=lambda text: text.zfill(5),
)
END = Text(
    "^(([01]?[0-9]|2[0-3]):[0-5][0-9]|24:00)$",
    5,
    "a time of day, from 00:00 to 24:00",
    canonical=lambda text: text.zfill(5),
)
# Requiring a capital letter rules out `localtime`, which can differ between controllers.
_ZONE_NAME = Text("^[A-Z][-+A-Za-z0-9_]*(/[-+A-Za-z0-9_]+)*$", 64, "an IANA time zone, such as Europe/Berlin")
TIME_ZONE = AllOf(_ZONE_NAME, Custom(_unknown_time_zone))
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
    secret=True,
)
QUERY = Text(r"^\s*\S[\s\S]*$", 4096, "a PromQL query")
# Someone may paste a private key here by mistake, so the value is not quoted.
CERTIFICATES = Text(
    r"^[\s\S]*-----BEGIN CERTIFICATE-----[\s\S]*$", 32768, "certificates in PEM form", secret=True
)
