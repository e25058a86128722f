"""The API paths of Upgrades and Freezes, and how their JSON is decoded if a newer agent's CRD has shaped it.

They are apart from the other kinds because a worker reads neither, and so need not hold their types in memory.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import inspect

from agent.api.errors import BadInput
from agent.api.formats import TIMESTAMP
from agent.api.freeze import Freeze
from agent.api.kinds import Kind
from agent.api.meta import API_VERSION, Json
from agent.api.units import moment, some
from agent.api.upgrade import Upgrade


class NewerUpgrade(Upgrade):
    """An Upgrade with a field or an enum value that this agent does not know, because a newer agent's CRD has it.

    The unknown part might forbid a restart, so the agent must not act on any part of such an Upgrade.
    """

    # This list is outside the spec, the status and the metadata, so no write sends it to the API server.
    unknown: tuple[str, ...] = ()


def refuse_unknown_fields(upgrade: Upgrade) -> None:
    """Raise BadInput if the Upgrade has fields from a newer CRD, since one of them might forbid a restart."""
    if isinstance(upgrade, NewerUpgrade):
        raise BadInput(
            f"this k0s-agent does not know {some(upgrade.unknown)}, so it will not act on this Upgrade",
            "Update k0s-agent on every controller, and wherever else a coordinator or agentctl runs.",
        )


class _Stored(msgspec.Struct):
    spec: Json = {}


def _with_unknown_fields(upgrade: Upgrade, body: bytes | msgspec.Raw) -> Upgrade:
    """Return a NewerUpgrade if decoding dropped fields of the spec, and otherwise `upgrade`.

    `body` is the raw JSON from which `upgrade` was decoded.
    """
    stored = msgspec.json.decode(body, type=_Stored).spec
    dropped = tuple(_dropped(stored, msgspec.to_builtins(upgrade.spec), "spec"))
    return NewerUpgrade(**msgspec.structs.asdict(upgrade), unknown=dropped) if dropped else upgrade


def _dropped(stored: object, decoded: object, path: str) -> Iterator[str]:
    """Yield the path of each field that the stored JSON has and the decoded object lacks."""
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


def _salvage_upgrade(body: bytes | msgspec.Raw) -> Upgrade | None:
    """Return a NewerUpgrade with a known value in place of each unknown enum value, or None if there is none."""
    unknown: list[str] = []
    readable = _with_known_values(msgspec.json.decode(body), inspect.type_info(Upgrade), "", unknown)
    if not unknown:
        return None
    upgrade = msgspec.convert(readable, Upgrade)
    return NewerUpgrade(**msgspec.structs.asdict(upgrade), unknown=tuple(unknown))


def _with_known_values(data: Any, info: inspect.Type, path: str, unknown: list[str]) -> Any:
    """Replace each enum value that the type lacks with the enum's first value, and describe it in `unknown`."""
    match info:
        case inspect.Metadata():
            return _with_known_values(data, info.type, path, unknown)
        case inspect.UnionType():
            return _with_known_values(data, info.types[0], path, unknown)
        case inspect.StructType() if isinstance(data, dict):
            types = {field.encode_name: field.type for field in info.fields}
            return {
                key: _with_known_values(value, types.get(key, inspect.AnyType()), f"{path}.{key}", unknown)
                for key, value in data.items()
            }
        case inspect.CollectionType() if isinstance(data, list):
            return [
                _with_known_values(item, info.item_type, f"{path}[{index}]", unknown)
                for index, item in enumerate(data)
            ]
    if isinstance(data, str) and (known := enum_values(info)) and data not in known:
        unknown.append(f"the value {data[:64]!r} of {path.removeprefix('.')}")
        return known[0]
    return data


def enum_values(info: inspect.Type) -> list[str]:
    """Return the values that an enum or a Literal allows. Any other type has none."""
    if isinstance(info, inspect.EnumType):
        return [member.value for member in info.cls]
    return sorted(map(str, info.values)) if isinstance(info, inspect.LiteralType) else []


def _salvage_freeze(body: bytes | msgspec.Raw) -> Freeze:
    """Decode a Freeze whose times are in a spelling that the CRD allows and msgspec does not read."""
    stored = msgspec.json.decode(body, type=Json)
    spec = stored.get("spec", {})
    for key in ("from", "until"):
        if TIMESTAMP.fits(str(spec.get(key))):
            with suppress(ValueError):
                spec[key] = moment(spec[key])
    return msgspec.convert(stored, Freeze)


UPGRADE = Kind(
    API_VERSION, "Upgrade", "upgrades", Upgrade, _salvage_upgrade, enrich=_with_unknown_fields, free_form=True
)


FREEZE = Kind(API_VERSION, "Freeze", "freezes", Freeze, _salvage_freeze)
