"""What all objects share: names, metadata, selectors, and their form on the wire."""

from collections.abc import Iterator
from datetime import datetime
from functools import lru_cache
from typing import Annotated, Any, Literal, TypeVar, dataclass_transform

import msgspec

from agent.api.errors import AgentError
from agent.api.formats import LABEL_KEY, LABEL_VALUE, MOST_ITEMS, MOST_NAMES
from agent.api.rules import Custom, about, cel, max_entries, obeys

GROUP = "k0s-agent.dev"
API_VERSION = f"{GROUP}/v1alpha1"
NAMESPACE = "k0s-agent"
MANAGED_BY = "app.kubernetes.io/managed-by"
MANAGER = "k0s-agent"
PREPARED_LABEL_PREFIX = f"prepared.{GROUP}/"

T = TypeVar("T")
Json = dict[str, Any]
LabelKey = Annotated[str, obeys(LABEL_KEY)]
LabelValue = Annotated[str, obeys(LABEL_VALUE)]
_NESTED = (dict, list, tuple)


# msgspec passes `frozen` on to subclasses. The decorator tells type checkers so.
@dataclass_transform(frozen_default=True, field_specifiers=(msgspec.field,))
class Data(msgspec.Struct, frozen=True, rename="camel"):
    """Base class for API data: immutable, with camelCase names in JSON. Decoding ignores unknown fields."""


class OwnerReference(Data):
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
    owner_references: tuple[OwnerReference, ...] = ()


class Object(Data):
    metadata: Metadata = Metadata()

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def key(self) -> str:
        """`namespace/name`, or only the name for a cluster-scoped object."""
        return f"{self.metadata.namespace}/{self.name}" if self.metadata.namespace else self.name


def _misfit_values(requirement: "Requirement", path: str) -> Iterator[str]:
    """Yield an error if a selector's In or NotIn has no values, or its Exists or DoesNotExist has some."""
    if requirement.operator.endswith("In") != bool(requirement.values):
        yield f"{path}: the operator {requirement.operator} {'takes no' if requirement.values else 'needs'} values"


class Requirement(Data):
    key: Annotated[LabelKey, about("The label's key.")]
    operator: Annotated[
        Literal["In", "NotIn", "Exists", "DoesNotExist"], about("In, NotIn, Exists or DoesNotExist.")
    ]
    values: Annotated[
        tuple[LabelValue, ...],
        about(
            "The label's values. In and NotIn need at least one, and the other operators take none.",
            max_entries(MOST_NAMES),
        ),
    ] = ()

    RULES = (
        Custom(
            _misfit_values,
            cel(
                "(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)",
                "In and NotIn need values, and Exists and DoesNotExist take none",
            ),
        ),
    )

    def matches(self, labels: dict[str, str]) -> bool:
        found = labels.get(self.key) in self.values if self.operator.endswith("In") else self.key in labels
        return found == (self.operator in ("In", "Exists"))


class Selector(Data):
    match_labels: Annotated[
        dict[LabelKey, LabelValue],
        about(
            "Labels that must all be present, with these values. At most 64.",
            max_entries(MOST_ITEMS, "maxProperties"),
        ),
    ] = {}
    match_expressions: Annotated[
        tuple[Requirement, ...],
        about("Requirements on labels that must all be met. At most 64.", max_entries(MOST_ITEMS)),
    ] = ()

    def matches(self, labels: dict[str, str]) -> bool:
        return self.match_labels.items() <= labels.items() and all(
            requirement.matches(labels) for requirement in self.match_expressions
        )


def to_json(value: object) -> Any:
    """Convert a value to plain JSON data without nulls.

    The API server would drop the nulls, and a merge patch would read them as removals.
    """
    return _without_nulls(msgspec.to_builtins(value))


def _without_nulls(value: Any) -> Any:
    # Leaves are tested inline, since a recursive call for each would be most of the cost of encoding a status.
    if isinstance(value, dict):
        return {
            key: _without_nulls(item) if isinstance(item, _NESTED) else item
            for key, item in value.items()
            if item is not None
        }
    if isinstance(value, _NESTED):
        return [_without_nulls(item) if isinstance(item, _NESTED) else item for item in value]
    return value


def unknown_format(subject: str, stored: object, newest: int) -> AgentError:
    """Return the error for stored data whose format this agent cannot read. `subject` names where it is stored."""
    return AgentError(
        f"{subject} has format {stored}, and this agent knows only formats up to {newest}",
        "Upgrade k0s-agent on this host.",
    )


def decode_versioned(
    text: str | bytes,
    type: type[T],
    subject: str,
    newest: int,
    if_damaged: str,
    format_required: bool = False,
) -> T:
    """Decode stored JSON whose `format` field may be any number from 1 to `newest`.

    The format is read first, since a newer one may have changed any other field. `subject` names the
    place where the JSON is stored, and `if_damaged` is the remedy for JSON that cannot be decoded. JSON with no
    `format` counts as the newest, unless `format_required`.
    """
    try:
        stored = msgspec.json.decode(text, type=dict[str, object]).get(
            "format", None if format_required else newest
        )
        if stored not in range(1, newest + 1):
            raise unknown_format(subject, stored, newest)
        return msgspec.json.decode(text, type=type)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise AgentError(f"{subject} is damaged: {error}", if_damaged) from error


def merge_patch(old: Json, new: Json) -> Json:
    """Return the JSON merge patch that turns `old` into `new`. It names only the fields that differ."""
    patch: Json = dict.fromkeys(old.keys() - new.keys())
    for key, value in new.items():
        if isinstance(value, dict) and isinstance(old.get(key), dict):
            if inner := merge_patch(old[key], value):
                patch[key] = inner
        elif key not in old or old[key] != value:
            patch[key] = value
    return patch


def replacing_patch(old: Json, new: Json) -> Json:
    """Like `merge_patch`, but the patch names every field of `new`, changed or not.

    A status needs this, because `old` was decoded with defaults that may not be stored on the server.
    """
    patch: Json = dict.fromkeys(old.keys() - new.keys())
    for key, value in new.items():
        nested = isinstance(value, dict) and isinstance(old.get(key), dict)
        patch[key] = replacing_patch(old[key], value) if nested else value
    return patch


def digest(*values: object) -> str:
    """Return a short hash of the values. Empty fields are ignored, so adding an empty field changes no stored
    hash.
    """
    return _digest(msgspec.json.encode(values))


@lru_cache(maxsize=256)
def _digest(encoded: bytes) -> str:
    # Imported late, because hashlib loads OpenSSL, which `agentctl status` does not need.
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
