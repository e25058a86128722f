"""Fields of an Upgrade's spec that this agent does not know, since a newer agent has installed the CRD.

Such a field may be the one that forbids a restart, so none of that Upgrade may be acted on.
"""

from collections.abc import Iterator

import msgspec

from agent.api.errors import BadInput
from agent.api.meta import Json
from agent.api.units import some
from agent.api.upgrade import Upgrade


class NewerUpgrade(Upgrade):
    """The mark is outside the spec, the status and the metadata, so no write carries it to the API server."""

    unknown_fields: tuple[str, ...] = ()


class _Stored(msgspec.Struct):
    spec: Json = {}


def mark_unknown_fields(upgrade: Upgrade, body: bytes | msgspec.Raw) -> Upgrade:
    """`body` is the JSON from which the Upgrade was decoded."""
    stored = msgspec.json.decode(body, type=_Stored).spec
    dropped = tuple(_dropped(stored, msgspec.to_builtins(upgrade.spec), "spec"))
    return NewerUpgrade(**msgspec.structs.asdict(upgrade), unknown_fields=dropped) if dropped else upgrade


def refuse_unknown_fields(upgrade: Upgrade) -> None:
    if isinstance(upgrade, NewerUpgrade):
        raise BadInput(
            f"this k0s-agent does not know {some(upgrade.unknown_fields)}, so it acts on none of this Upgrade",
            "Update k0s-agent on every controller, and wherever else a coordinator or agentctl runs.",
        )


def _dropped(stored: object, decoded: object, path: str) -> Iterator[str]:
    if isinstance(stored, dict) and isinstance(decoded, dict):
        for key, value in stored.items():
            if key in decoded:
                yield from _dropped(value, decoded[key], f"{path}.{key}")
            # The CRD fills some lists in as empty, in every Upgrade. That asks for nothing.
            elif value not in (None, []):
                yield f"{path}.{key}"
    elif isinstance(stored, list) and isinstance(decoded, list | tuple):
        for index, pair in enumerate(zip(stored, decoded, strict=True)):
            yield from _dropped(*pair, f"{path}[{index}]")
