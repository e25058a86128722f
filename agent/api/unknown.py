"""Detects fields in an Upgrade's spec that this agent does not know, because a newer agent installed the CRD.

An unknown field might forbid a restart, so the agent must not act on any part of such an Upgrade.
"""

from collections.abc import Iterator

import msgspec

from agent.api.errors import BadInput
from agent.api.meta import Json
from agent.api.units import some
from agent.api.upgrade import Upgrade


class NewerUpgrade(Upgrade):
    """An Upgrade whose spec has unknown fields.

    The list is outside the spec, the status and the metadata, so no write sends it to the API server.
    """

    unknown_fields: tuple[str, ...] = ()


class _Stored(msgspec.Struct):
    spec: Json = {}


def mark_unknown_fields(upgrade: Upgrade, body: bytes | msgspec.Raw) -> Upgrade:
    """Return a NewerUpgrade if decoding `body`, the raw JSON, dropped fields of the spec. Otherwise return
    `upgrade`.
    """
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
            # The CRD defaults some lists to empty in every Upgrade. An unknown empty list asks for nothing.
            elif value not in (None, []):
                yield f"{path}.{key}"
    elif isinstance(stored, list) and isinstance(decoded, list | tuple):
        for index, pair in enumerate(zip(stored, decoded, strict=True)):
            yield from _dropped(*pair, f"{path}[{index}]")
