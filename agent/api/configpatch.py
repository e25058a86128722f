"""What a change to k0s's ClusterConfig means. Every value here is a `spec`, or a part of one."""

import re
from collections.abc import Iterable, Iterator
from copy import deepcopy
from typing import Any, NamedTuple

from agent.api.meta import Json

# The keys that lead to a value. In a list that merges by name, the entry's name counts as a key.
Field = tuple[str, ...]

_DIRECTIVE = "$patch"
# Stands for null in a change that is stored in an object, since the API server drops nulls.
REMOVED = {_DIRECTIVE: "delete"}
# In a section of a change: the section is removed if the rest of the change leaves it empty.
_REMOVED_IF_EMPTY = "delete-if-empty"

CHARTS = ("extensions", "helm", "charts")
_REPOSITORIES = ("extensions", "helm", "repositories")
PROFILES = ("workerProfiles",)
MERGED_BY_NAME = (CHARTS, _REPOSITORIES, PROFILES)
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
    """None if the field is to be absent."""
    if isinstance(change, dict):
        return _merge_section(current, change, field)
    if isinstance(change, list) and field in MERGED_BY_NAME:
        result = _merge_by_name(current if isinstance(current, list) else [], change, field)
        # A removal leaves no empty list behind, and does not touch one that was empty before.
        return result if result or not change or current == [] else None
    return change


def _merge_section(current: Any, change: Json, field: Field) -> Any:
    directive = change.get(_DIRECTIVE)
    if directive == REMOVED[_DIRECTIVE]:
        return None
    if field and not isinstance(current, dict) and _only_removes(change, field):
        return current
    result = dict(current) if isinstance(current, dict) else {}
    for key in (each for each in change if each != _DIRECTIVE):
        result[key] = _merge(result.get(key), change[key], (*field, key))
        if result[key] is None:
            del result[key]
    return None if directive == _REMOVED_IF_EMPTY and not _parts(result, field) else result


def _merge_by_name(current: list[Any], change: list[Any], field: Field) -> list[Any]:
    result = list(current)
    for entry in change:
        name = _name(entry)
        matches = [index for index, old in enumerate(result) if name and _name(old) == name]
        for index in matches:
            result[index] = _merge(result[index], entry, (*field, name))
        if not matches and entry not in result:
            result.append(_merge(None, entry, (*field, name)))
    return [entry for entry in result if entry is not None]


def _parts(value: Any, field: Field) -> Json | None:
    """What the value holds, by key or by name. None for a value that is only ever replaced whole."""
    if isinstance(value, list) and field in MERGED_BY_NAME:
        return {_name(entry): entry for entry in value if _name(entry)}
    if not isinstance(value, dict):
        return None
    is_entry = field[:-1] in MERGED_BY_NAME
    return {key: item for key, item in value.items() if key != "name"} if is_entry else value


def _only_removes(change: Any, field: Field) -> bool:
    parts = _parts(change, field)
    if not parts:
        return change is None
    return all(key == _DIRECTIVE or _only_removes(part, (*field, key)) for key, part in parts.items())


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


def wanted_charts(change: Json) -> dict[str, Json]:
    """By name, the fields that the change sets in each chart. A chart that only loses fields is left out."""
    return _parts(value_at(merged({}, change), CHARTS), CHARTS) or {}


def parse_path(path: str) -> Field:
    """A backslash before a dot makes the dot part of its key."""
    return tuple(key.replace("\\.", ".") for key in re.split(r"(?<!\\)\.", path))


def path_of(field: Field) -> str:
    return ".".join(key.replace(".", "\\.") for key in field)


def value_at(spec: Any, field: Field) -> Any:
    """None if the field is absent."""
    for depth, key in enumerate(field):
        spec = (_parts(spec, field[:depth]) or {}).get(key)
    return spec


def with_removals(change: Json, fields: Iterable[Field]) -> Json:
    """The change, extended so that it also removes these fields."""
    result = deepcopy(change)
    for field in sorted(fields):
        _put(result, (*field, _DIRECTIVE), REMOVED[_DIRECTIVE])
    return result


def removed_fields(change: Any, field: Field = ()) -> Iterator[Field]:
    parts = _parts(change, field) or {}
    if parts.get(_DIRECTIVE) == REMOVED[_DIRECTIVE]:
        yield field
    for key, part in parts.items():
        yield from removed_fields(part, (*field, key))


def _put(change: Json, field: Field, value: Any) -> None:
    """Writes one value into a change, unless the change replaces or removes a section on the way to it."""
    section: Any = change
    for depth, key in enumerate(field):
        if isinstance(section, list) and field[:depth] in MERGED_BY_NAME:
            if all(_name(entry) != key for entry in section):
                section.append({"name": key})
            section = next(entry for entry in section if _name(entry) == key)
        elif not isinstance(section, dict) or section.get(_DIRECTIVE) == REMOVED[_DIRECTIVE]:
            return
        elif depth == len(field) - 1:
            section[key] = value
        else:
            section = section.setdefault(key, [] if field[: depth + 1] in MERGED_BY_NAME else {})


class Edit(NamedTuple):
    """One field that a change alters. None stands for an absent value."""

    field: Field
    before: Any
    after: Any


def edits(current: Json, change: Json) -> list[Edit]:
    """Unlike `changed_fields`, it looks into the lists that merge by name."""
    return list(_edits(current, merged(current, change), ()))


def _edits(old: Any, new: Any, field: Field) -> Iterator[Edit]:
    old_parts, new_parts = _parts(old, field), _parts(new, field)
    if new_parts or field in MERGED_BY_NAME or None not in (old_parts, new_parts):
        before, after = old_parts or {}, new_parts or {}
        for key in before | after:
            yield from _edits(before.get(key), after.get(key), (*field, key))
    elif not same(old, new):
        yield Edit(field, old, new)


def reversal(current: Json, change: Json, earlier: Json) -> Json:
    """The change that takes back `change`, and also all that the `earlier` reversal takes back.

    It leaves a chart that was added, with its repository, since removing the chart would uninstall it.
    """
    original, changed = merged(current, earlier), merged(current, change)
    old_charts = wanted_charts(original)
    added = {name: chart for name, chart in wanted_charts(changed).items() if name not in old_charts}
    sources = {str(chart.get("chartname")).partition("/")[0] for chart in added.values()}
    staying: set[Field] = {(*CHARTS, name) for name in added} | {(*_REPOSITORIES, name) for name in sources}
    result: Json = {}
    for field, before, after in _edits(changed, original, ()):
        if after is None:
            _take_out(result, field, before, staying)
        else:
            _put(result, field, after)
    return result


def _take_out(change: Json, field: Field, value: Any, staying: set[Field]) -> None:
    """Removes a section field by field, so that whatever is added to the section later stays."""
    if field in staying:
        return
    if (parts := _parts(value, field)) is None:
        _put(change, field, dict(REMOVED))
        return
    if isinstance(value, dict):
        _put(change, (*field, _DIRECTIVE), _REMOVED_IF_EMPTY)
    for key, part in parts.items():
        _take_out(change, (*field, key), part, staying)
