"""What a change to k0s's ClusterConfig means. Every value here is a `spec`, or a part of one."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from agent.api.meta import Json

Field = tuple[str, ...]

# Stands for null in a change that is stored in an object, since the API server drops nulls.
REMOVED = {"$patch": "delete"}

_CHARTS = ("extensions", "helm", "charts")
_MERGED_BY_NAME = (_CHARTS, ("extensions", "helm", "repositories"), ("workerProfiles",))
# What k0s leaves out of the cluster's ClusterConfig, in its GetClusterWideConfig.
_NODE_LOCAL = ("api", "storage", "installConfig")
_NODE_LOCAL_NETWORK = ("serviceCIDR", "clusterDomain", "controlPlaneLoadBalancing", "primaryAddressFamily")


def merged(current: Json, change: Json) -> Json:
    """`current` with the fields that `change` names. A null removes its field.

    Charts, repositories and worker profiles merge by name. Any other list is replaced.
    """
    result: Json = _merge(deepcopy(current), deepcopy(change), ())
    return result


def _merge(current: Any, change: Any, field: Field) -> Any:
    if isinstance(change, dict):
        result = dict(current) if isinstance(current, dict) else {}
        for key, value in change.items():
            if value in (None, REMOVED):
                result.pop(key, None)
            else:
                result[key] = _merge(result.get(key), value, (*field, key))
        return result
    if isinstance(change, list) and field in _MERGED_BY_NAME:
        return _merge_by_name(current if isinstance(current, list) else [], change, field)
    return change


def _merge_by_name(current: list[Any], change: list[Any], field: Field) -> list[Any]:
    result = list(current)
    for entry in change:
        name = _name(entry)
        matches = [index for index, old in enumerate(result) if name and _name(old) == name]
        for index in matches:
            result[index] = _merge(result[index], entry, (*field, name))
        if not matches and entry not in result:
            result.append(_merge(None, entry, (*field, name)))
    return result


def _name(entry: Any) -> str:
    return str(entry.get("name") or "") if isinstance(entry, dict) else ""


def split(change: Json) -> tuple[Json, Json]:
    """The part that each controller's file rules, and the part that dynamic config rules."""
    local = {key: value for key, value in change.items() if key in _NODE_LOCAL}
    wide = {key: value for key, value in change.items() if key not in _NODE_LOCAL}
    if isinstance(network := change.get("network"), dict):
        del wide["network"]
        for key, value in network.items():
            (local if key in _NODE_LOCAL_NETWORK else wide).setdefault("network", {})[key] = value
    return local, wide


def changed_fields(current: Json, change: Json) -> list[Field]:
    """The fields that the change would alter. A list counts as one field."""
    return list(_differences(current, merged(current, change), ()))


def _differences(old: Json, new: Json, parent: Field) -> Iterator[Field]:
    for key in {**new, **old}:
        before, after = old.get(key), new.get(key)
        if isinstance(after, dict) and (after or isinstance(before, dict)):
            yield from _differences(before if isinstance(before, dict) else {}, after, (*parent, key))
        elif not same(before, after):
            yield (*parent, key)


def same(one: Any, other: Any) -> bool:
    """Equality as in JSON, where `true` is not 1."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(same(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(same, one, other))
    return isinstance(one, bool) == isinstance(other, bool) and bool(one == other)


def wanted_charts(change: Json) -> dict[str, str]:
    """The charts that the change names, each with the version that it asks for, or "" for any."""
    charts: Any = change
    for key in _CHARTS:
        charts = charts.get(key) if isinstance(charts, dict) else None
    if not isinstance(charts, list):
        return {}
    return {_name(chart): str(chart.get("version") or "") for chart in charts if _name(chart)}
