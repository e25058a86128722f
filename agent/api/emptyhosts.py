"""Finds the keys under `spec.hosts` that were written with nothing under them.

Such a key is null. Most likely its last entry was commented out, and to read it as absent would select more hosts.
"""

from functools import lru_cache
from typing import Any

import msgspec

from agent.api.constraints import EVERY_HOST
from agent.api.meta import to_json
from agent.api.upgrade import Upgrade

LAST_APPLIED_ANNOTATION = "kubectl.kubernetes.io/last-applied-configuration"

KeyPath = tuple[str, ...]


class _AppliedSpec(msgspec.Struct):
    hosts: Any = msgspec.UNSET


class _Applied(msgspec.Struct):
    spec: _AppliedSpec


def faults_as_written(spec: object) -> list[str]:
    """For the spec of a manifest, before its nulls are dropped."""
    return [_fault(path) for path in _null_keys(spec)]


def faults_as_applied(upgrade: Upgrade) -> list[str]:
    """For a stored Upgrade. `kubectl apply` drops nulls before it sends them, so only its annotation shows them.

    A key that someone has filled in since then is no fault any more.
    """
    paths = _applied_null_keys(upgrade.metadata.annotations.get(LAST_APPLIED_ANNOTATION))
    stored = {"hosts": to_json(upgrade.spec.hosts)} if paths else {}
    return [_fault(path) for path in paths if _at(stored, path) in (None, {}, [])]


@lru_cache(maxsize=64)
def _applied_null_keys(annotation: str | None) -> list[KeyPath]:
    try:
        hosts = msgspec.json.decode(annotation or "", type=_Applied).spec.hosts
    except (msgspec.DecodeError, RecursionError):
        return []
    return _null_keys({"hosts": hosts})


def _null_keys(spec: object) -> list[KeyPath]:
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
