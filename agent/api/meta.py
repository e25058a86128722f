"""What all objects share: names, metadata, selectors, and their form on the wire."""

from datetime import datetime
from functools import lru_cache
from typing import Any, Literal, dataclass_transform

import msgspec

GROUP = "k0s-agent.dev"
API_VERSION = f"{GROUP}/v1alpha1"
NAMESPACE = "k0s-agent"
MANAGED_BY = "app.kubernetes.io/managed-by"
MANAGER = "k0s-agent"
PREPARED_LABEL_PREFIX = f"prepared.{GROUP}/"

Json = dict[str, Any]
_NESTED = (dict, list, tuple)


# msgspec passes `frozen` on to subclasses. The decorator tells type checkers so.
@dataclass_transform(frozen_default=True, field_specifiers=(msgspec.field,))
class Data(msgspec.Struct, frozen=True, rename="camel"):
    """Immutable, with camelCase names on the wire. Fields of a newer writer are ignored."""


class Owner(Data):
    kind: str
    name: str
    uid: str = ""
    controller: bool = False


class Metadata(Data, omit_defaults=True):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    generation: int = 0
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: tuple[Owner, ...] = ()


class Object(Data):
    metadata: Metadata = Metadata()

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def key(self) -> str:
        """`namespace/name`, or the name alone for an object of the cluster."""
        return f"{self.metadata.namespace}/{self.name}" if self.metadata.namespace else self.name


class Requirement(Data):
    key: str
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    values: tuple[str, ...] = ()

    def matches(self, labels: dict[str, str]) -> bool:
        found = labels.get(self.key) in self.values if self.operator.endswith("In") else self.key in labels
        return found == (self.operator in ("In", "Exists"))


class Selector(Data):
    match_labels: dict[str, str] = {}
    match_expressions: tuple[Requirement, ...] = ()

    def matches(self, labels: dict[str, str]) -> bool:
        return self.match_labels.items() <= labels.items() and all(
            requirement.matches(labels) for requirement in self.match_expressions
        )


def to_json(value: object) -> Any:
    """Plain JSON data, with no nulls: the API server would drop them, and a merge patch reads them as removal."""
    return _without_nulls(msgspec.to_builtins(value))


def _without_nulls(value: Any) -> Any:
    # Most values are leaves, and a call for each would be most of the cost of a status.
    if isinstance(value, dict):
        return {
            key: _without_nulls(item) if isinstance(item, _NESTED) else item
            for key, item in value.items()
            if item is not None
        }
    if isinstance(value, _NESTED):
        return [_without_nulls(item) if isinstance(item, _NESTED) else item for item in value]
    return value


def merge_patch(old: Json, new: Json) -> Json:
    """The JSON merge patch that turns `old` into `new`, naming only what differs."""
    patch: Json = dict.fromkeys(old.keys() - new.keys())
    for key, value in new.items():
        if isinstance(value, dict) and isinstance(old.get(key), dict):
            if inner := merge_patch(old[key], value):
                patch[key] = inner
        elif key not in old or old[key] != value:
            patch[key] = value
    return patch


def replacing_patch(old: Json, new: Json) -> Json:
    """The same, but naming all of `new`. For a status, whose `old` was decoded with defaults that may not be stored."""
    patch: Json = dict.fromkeys(old.keys() - new.keys())
    for key, value in new.items():
        nested = isinstance(value, dict) and isinstance(old.get(key), dict)
        patch[key] = replacing_patch(old[key], value) if nested else value
    return patch


def digest(*values: object) -> str:
    """A short hash. Empty fields do not count, so a new field that is left empty changes no stored hash."""
    return _digest(msgspec.json.encode(values))


@lru_cache(maxsize=256)
def _digest(encoded: bytes) -> str:
    # Imported late: it loads OpenSSL, which `agentctl status` has no use for.
    import hashlib

    canonical = msgspec.json.encode(_without_empties(msgspec.json.decode(encoded)), order="sorted")
    return hashlib.sha256(canonical).hexdigest()[:16]


def _without_empties(value: Any) -> Any:
    if isinstance(value, dict):
        kept = {key: _without_empties(item) for key, item in value.items()}
        return {key: item for key, item in kept.items() if item not in (None, "", [], {})}
    if isinstance(value, list):
        return [_without_empties(item) for item in value]
    return value
