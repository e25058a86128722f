"""Merges, compares and reverses changes to k0s's ClusterConfig.

Every config and change here is the `spec` of a ClusterConfig, or a part of it.
"""

import re
from collections.abc import Iterable, Iterator
from copy import deepcopy
from typing import Any, NamedTuple

from agent.api.meta import Json

# The path of keys that leads to a value. In a list that merges by name, the entry's name counts as a key.
Field = tuple[str, ...]

DIRECTIVE = "$patch"
# Replaces null in a change that is stored in a Kubernetes object, because the API server drops nulls.
REMOVED = {DIRECTIVE: "delete"}
# This directive removes its section if the rest of the change leaves the section empty.
_REMOVED_IF_EMPTY = "delete-if-empty"

CHARTS = ("extensions", "helm", "charts")
_REPOSITORIES = ("extensions", "helm", "repositories")
PROFILES = ("workerProfiles",)
MERGED_BY_NAME = (CHARTS, _REPOSITORIES, PROFILES)


def merged(current: Json, change: Json) -> Json:
    """Return a copy of `current` with `change` applied. A null in the change removes its field.

    Charts, repositories and worker profiles merge by name. Any other list is replaced.
    """
    result: Json = _merge(deepcopy(current), deepcopy(change), ())
    return result


def _merge(current: Any, change: Any, field: Field) -> Any:
    """Return the merged value of `field`, or None if the field should be absent."""
    if isinstance(change, dict):
        return _merge_section(current, change, field)
    if isinstance(change, list) and field in MERGED_BY_NAME:
        result = _merge_by_name(current if isinstance(current, list) else [], change, field)
        # Drop a list that the change has emptied, but keep a list that was already empty.
        return result if result or not change or current == [] else None
    return change


def _merge_section(current: Any, change: Json, field: Field) -> Any:
    """Merge a mapping of the change into `current`, obeying its `$patch` directive.

    Return None if the section should be absent. A change that only removes fields does not create the section that
    would hold them.
    """
    directive = change.get(DIRECTIVE)
    if directive == REMOVED[DIRECTIVE]:
        return None
    if field and not isinstance(current, dict) and _only_removes(change, field):
        return current
    result = dict(current) if isinstance(current, dict) else {}
    for key in (each for each in change if each != DIRECTIVE):
        result[key] = _merge(result.get(key), change[key], (*field, key))
        if result[key] is None:
            del result[key]
    return None if directive == _REMOVED_IF_EMPTY and not _parts(result, field) else result


def _merge_by_name(current: list[Any], change: list[Any], field: Field) -> list[Any]:
    """Merge each entry of the change into the entries of the same name, and append those that match none."""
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
    """Return the children of a value by key or by name, or None if the value can only be replaced whole."""
    if isinstance(value, list) and field in MERGED_BY_NAME:
        return {_name(entry): entry for entry in value if _name(entry)}
    if not isinstance(value, dict):
        return None
    is_entry = field[:-1] in MERGED_BY_NAME
    return {key: item for key, item in value.items() if key != "name"} if is_entry else value


def _only_removes(change: Any, field: Field) -> bool:
    """Whether this part of a change sets no value, and only removes fields."""
    parts = _parts(change, field)
    if not parts:
        return change is None
    return all(key == DIRECTIVE or _only_removes(part, (*field, key)) for key, part in parts.items())


def _name(entry: Any) -> str:
    """Return the name of a list entry, such as a chart, or "" if the entry has none."""
    return str(entry.get("name") or "") if isinstance(entry, dict) else ""


def changed_fields(current: Json, change: Json) -> list[Field]:
    """The fields that the change would alter. A list counts as one field."""
    return list(_differences(current, merged(current, change), ()))


def _differences(old: Json, new: Json, parent: Field) -> Iterator[Field]:
    """Yield the path of each field below `parent` whose value differs between the two configs."""
    for key in {**new, **old}:
        before, after = old.get(key), new.get(key)
        if isinstance(after, dict) and (after or isinstance(before, dict)):
            yield from _differences(before if isinstance(before, dict) else {}, after, (*parent, key))
        elif not same(before, after):
            yield (*parent, key)


def same(one: Any, other: Any) -> bool:
    """Compare two values as JSON does. Python's `==` would take `true` as equal to 1."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(same(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(same, one, other))
    return isinstance(one, bool) == isinstance(other, bool) and bool(one == other)


def wanted_charts(change: Json) -> dict[str, Json]:
    """Return the fields that the change sets in each chart, by chart name.

    A chart from which the change only removes fields is left out.
    """
    return _parts(value_at(merged({}, change), CHARTS), CHARTS) or {}


def parse_path(path: str) -> Field:
    """Split a dotted path into its keys. A dot that is escaped with a backslash is part of its key."""
    return tuple(key.replace("\\.", ".") for key in re.split(r"(?<!\\)\.", path))


def path_of(field: Field) -> str:
    """Join keys into a dotted path, as `spec.config.remove` writes one. This is the reverse of `parse_path`."""
    return ".".join(key.replace(".", "\\.") for key in field)


def value_at(spec: Any, field: Field) -> Any:
    """Return the value at `field`, or None if the field is absent."""
    for depth, key in enumerate(field):
        spec = (_parts(spec, field[:depth]) or {}).get(key)
    return spec


def with_removals(change: Json, fields: Iterable[Field]) -> Json:
    """Return a copy of the change that also removes these fields."""
    result = deepcopy(change)
    for field in sorted(fields):
        _put(result, (*field, DIRECTIVE), REMOVED[DIRECTIVE])
    return result


def removed_fields(change: Any, field: Field = ()) -> Iterator[Field]:
    """Yield the path of each field that the change deletes with a `$patch: delete` directive."""
    parts = _parts(change, field) or {}
    if parts.get(DIRECTIVE) == REMOVED[DIRECTIVE]:
        yield field
    for key, part in parts.items():
        yield from removed_fields(part, (*field, key))


def _put(change: Json, field: Field, value: Any) -> None:
    """Write one value into a change, unless the change replaces or removes a section on the way to the value."""
    section: Any = change
    for depth, key in enumerate(field):
        if isinstance(section, list) and field[:depth] in MERGED_BY_NAME:
            if all(_name(entry) != key for entry in section):
                section.append({"name": key})
            section = next(entry for entry in section if _name(entry) == key)
        elif not isinstance(section, dict) or section.get(DIRECTIVE) == REMOVED[DIRECTIVE]:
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
    """Return each field that the change would alter, with its old and new value.

    Unlike `changed_fields`, this function looks inside the lists that merge by name.
    """
    return list(_edits(current, merged(current, change), ()))


def _edits(old: Any, new: Any, field: Field) -> Iterator[Edit]:
    """Yield an Edit for each innermost field, at or below `field`, whose value differs between `old` and `new`."""
    old_parts, new_parts = _parts(old, field), _parts(new, field)
    if new_parts or field in MERGED_BY_NAME or None not in (old_parts, new_parts):
        before, after = old_parts or {}, new_parts or {}
        for key in before | after:
            yield from _edits(before.get(key), after.get(key), (*field, key))
    elif not same(old, new):
        yield Edit(field, old, new)


def reversal(current: Json, change: Json, earlier: Json) -> Json:
    """Return a change that undoes `change`, and also everything that the `earlier` reversal undoes.

    An added chart and its repository stay in place, because removing the chart would uninstall it.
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
    """Add the removal of `field` to `change`, except for the fields in `staying`.

    A section is removed field by field, so that anything added to the section later is kept.
    """
    if field in staying:
        return
    if (parts := _parts(value, field)) is None:
        _put(change, field, dict(REMOVED))
        return
    if isinstance(value, dict):
        _put(change, (*field, DIRECTIVE), _REMOVED_IF_EMPTY)
    for key, part in parts.items():
        _take_out(change, (*field, key), part, staying)
