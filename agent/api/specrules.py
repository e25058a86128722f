"""The rules of an Upgrade's spec that are too long to stand beside their fields: binaries and hosts."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec.structs import replace

from agent.api.formats import ARCHITECTURES, RELEASES, VERSION, version_parts
from agent.api.rules import (
    AllOf,
    Custom,
    InCrd,
    Require,
    Respell,
    Rule,
    Schema,
    cel,
    count_given,
    repeats,
)

if TYPE_CHECKING:
    from agent.api.upgrade import Binary, Bundle, UpgradeSpec

EVERY_HOST = "To select every host, leave spec.hosts out, or write `hosts: {selector: {}}`"
_HAS_BINARIES = "has(self.binaries) && size(self.binaries) > 0"


def lacks_checksum(binary: "Binary", version: str) -> bool:
    """Return whether the binary cannot be verified. An official release needs no sha256: it has a checksum file."""
    version = binary.version or version
    official = f"{RELEASES}/{version}/k0s-{version}-{binary.arch}"
    return not binary.sha256 and re.sub("%2[Bb]", "+", binary.url) != official


def _missing_checksums(spec: "UpgradeSpec", path: str) -> Iterator[str]:
    """Yield an error for each binary that needs a sha256 and has none. An invalid version is reported elsewhere."""
    if spec.version is None or not VERSION.fits(spec.version):
        return
    for index, binary in enumerate(spec.binaries):
        if lacks_checksum(binary, spec.version):
            yield (
                f"{path}.binaries[{index}].sha256 is missing: only the official release of "
                f"{binary.version or spec.version} is installed without a checksum, so add the file's, from `sha256sum`"
            )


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


CHECKSUMS_GIVEN = Custom(
    _missing_checksums,
    cel(
        f"!has(self.version) || !({_HAS_BINARIES}) || self.binaries.all(b, "
        f"(has(b.sha256) && b.sha256 != '') || "
        f"(has(b.version) ? ({_official('b.version')}) : ({_official('self.version')})))",
        "a binary needs a sha256, unless its URL is that of the official release",
    ),
)
BINARIES_HAVE_VERSION = Require(
    lambda spec: spec.version is not None or not spec.binaries,
    "has binaries, but spec.version is missing",
    f"has(self.version) || !({_HAS_BINARIES})",
)


def _repeated_binaries(binaries: "tuple[Binary, ...]", path: str) -> list[str]:
    return repeats(
        (f"{each.arch} for {each.version}" if each.version else each.arch for each in binaries), path
    )


def _listed_once(arch: str) -> str:
    """Return CEL that tests that no version has two binaries of this architecture.

    Versions are compared as text, so two spellings of the same version are not caught here.
    """
    return (
        f"size(self.filter(b, !has(b.version) && {_is_arch('b', arch)})) <= 1 && "
        f"self.all(a, !has(a.version) || !({_is_arch('a', arch)}) || "
        f"self.exists_one(b, has(b.version) && b.version == a.version && {_is_arch('b', arch)}))"
    )


def _repeated_bundles(bundles: "tuple[Bundle, ...]", path: str) -> list[str]:
    return repeats((f"{each.sha256} for {each.arch}" for each in bundles), path)


BINARIES_LISTED_ONCE = Custom(
    _repeated_binaries, *(cel(_listed_once(arch), f"{arch} is listed twice") for arch in ARCHITECTURES)
)
BUNDLES_LISTED_ONCE = Custom(_repeated_bundles)


def _stops_above_target(spec: "UpgradeSpec", path: str) -> Iterator[str]:
    """Yield an error for each binary of a version above spec.version.

    A binary may name another version only for a release that hosts install on the way to the target.
    """
    if (target := version_parts(spec.version or "")) is None:
        return
    for index, binary in enumerate(spec.binaries):
        if (parts := version_parts(binary.version or "")) and parts > target:
            yield (
                f"{path}.binaries[{index}].version is above spec.version, "
                f"so the upgrade would never install {binary.version}"
            )


def _without_stop_at_target(spec: "UpgradeSpec") -> "UpgradeSpec":
    """Drop the version of each binary that names spec.version, which is what an absent version means."""
    binaries = (
        replace(each, version=None) if each.version == spec.version else each for each in spec.binaries
    )
    return replace(spec, binaries=tuple(binaries))


STOPS_ARE_ON_THE_WAY = AllOf(
    Custom(_stops_above_target),
    Respell(_without_stop_at_target),
    # The respelling can reveal that the target's binary is listed twice.
    Custom(lambda spec, path: _repeated_binaries(spec.binaries, f"{path}.binaries")),
)


def asks_for_something(*fields: str, lists: tuple[str, ...]) -> Rule:
    """At least one of the fields must be set, or one of the `lists` must have an entry."""
    tests = [f"has(self.{name})" for name in fields]
    tests += [f"(has(self.{name}) && size(self.{name}) > 0)" for name in lists]
    return Require(
        lambda spec: any(getattr(spec, name) not in (None, ()) for name in (*fields, *lists)),
        f"asks for nothing: give {', '.join((*fields, *lists[:-1]))} or {lists[-1]}",
        " || ".join(tests),
    )


# A key under spec.hosts that has no value must be refused, but a null is lost in decoding. So the CRD refuses it
# here, and `agent.api.validation` looks for it in the manifest. Unless a field is nullable, the API server drops
# its null before `no_nulls` can refuse it.
_NULLABLE = {"nullable": True}
_LABELS_WITHOUT_NULLS = {
    **_NULLABLE,
    "additionalProperties": _NULLABLE,
    **cel("self.all(key, type(self[key]) == string)", "has a label with no value"),
}
_SELECTOR_WITHOUT_NULLS = {
    "properties": {"matchLabels": _LABELS_WITHOUT_NULLS, "matchExpressions": _NULLABLE}
}
HOSTS_WITHOUT_NULLS = InCrd({**_NULLABLE, "properties": {"selector": _SELECTOR_WITHOUT_NULLS}})


def no_nulls(properties: Schema) -> Schema:
    """Return a CEL rule that rejects an object in which one of the nullable `properties` is null.

    CEL's `has` treats a null field as absent, but `size` still counts it, so the rule compares the two
    counts. A search among the keys could name the field, but API servers up to 1.31 reject its estimated
    cost.
    """
    nullable = " or ".join(name for name, schema in properties.items() if schema.get("nullable"))
    message = f"{nullable} is empty: fill it in or remove it. {EVERY_HOST}"
    return cel(f"size(dyn(self)) == {count_given(*properties)}", message)
