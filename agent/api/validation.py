"""Validates an Upgrade: its spec against the rules that the types state, and its manifest for empty host keys.

YAML reads a key with no value as null. Under `spec.hosts`, most likely the key's last entry was commented out,
and treating the key as absent would select more hosts than the author meant.
"""

from functools import lru_cache
from typing import Any

import msgspec

from agent.api.errors import refusal
from agent.api.meta import to_json
from agent.api.rules import check
from agent.api.specrules import CHECKSUMS_GIVEN, EVERY_HOST
from agent.api.upgrade import Upgrade, UpgradeSpec

LAST_APPLIED_ANNOTATION = "kubectl.kubernetes.io/last-applied-configuration"

KeyPath = tuple[str, ...]


class _AppliedSpec(msgspec.Struct):
    hosts: Any = msgspec.UNSET


class _Applied(msgspec.Struct):
    spec: _AppliedSpec


def checked(spec: UpgradeSpec, *, need_checksums: bool = True) -> UpgradeSpec:
    """Return the spec with each value in its canonical spelling, or raise BadInput with every error in it."""
    faults: list[str] = []
    canonical = check(spec, "spec", faults)
    if need_checksums:
        CHECKSUMS_GIVEN.check(canonical, "spec", faults)
    if faults:
        raise refusal(list(dict.fromkeys(faults)))
    return canonical


def checked_upgrade(upgrade: Upgrade) -> UpgradeSpec:
    """Like `checked`, for a stored Upgrade. It also checks the last applied manifest for null keys under `hosts`."""
    refuse_empty_hosts(upgrade)
    return checked(upgrade.spec)


def refuse_empty_hosts(upgrade: Upgrade) -> None:
    """Raise BadInput if the manifest that kubectl last applied has a key with no value under `spec.hosts`."""
    if faults := faults_as_applied(upgrade):
        raise refusal(faults, "the manifest that kubectl last applied")


def faults_as_written(spec: object) -> list[str]:
    """Return an error message for each null key in a manifest's spec. Call this before the nulls are dropped."""
    return [_fault(path) for path in _null_keys(spec)]


def faults_as_applied(upgrade: Upgrade) -> list[str]:
    """Return an error message for each null key in the manifest from which a stored Upgrade was applied.

    `kubectl apply` drops nulls before it sends the object, so only the last-applied annotation shows them. A
    key that someone has filled in since then is not reported.
    """
    paths = _applied_null_keys(upgrade.metadata.annotations.get(LAST_APPLIED_ANNOTATION))
    stored = {"hosts": to_json(upgrade.spec.hosts)} if paths else {}
    return [_fault(path) for path in paths if _at(stored, path) in (None, {}, [])]


@lru_cache(maxsize=64)
def _applied_null_keys(annotation: str | None) -> list[KeyPath]:
    """Return the null keys under `spec.hosts` in kubectl's last-applied annotation, if that can be read."""
    try:
        hosts = msgspec.json.decode(annotation or "", type=_Applied).spec.hosts
    except (msgspec.DecodeError, RecursionError):
        return []
    return _null_keys({"hosts": hosts})


def _null_keys(spec: object) -> list[KeyPath]:
    """Return the paths of the keys under `hosts` that are null, and whose absence would select more hosts."""
    selector = ("hosts", "selector")
    labels = _at(spec, (*selector, "matchLabels"))
    paths = [
        ("hosts",),
        (*selector, "matchLabels"),
        (*selector, "matchExpressions"),
        *((*selector, "matchLabels", key) for key in (labels if isinstance(labels, dict) else ())),
    ]
    return [path for path in paths if _at(spec, path, absent=msgspec.UNSET) is None]


def _at(value: object, path: KeyPath, absent: object = None) -> object:
    for key in path:
        if not isinstance(value, dict) or key not in value:
            return absent
        value = value[key]
    return value


def _fault(path: KeyPath) -> str:
    return f"spec.{'.'.join(map(str, path))} is empty: fill it in or remove it. {EVERY_HOST}"
