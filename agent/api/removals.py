"""The paths that `spec.config.remove` may not name."""

from agent.api.configpatch import MERGED_BY_NAME, PROFILES, Field, path_of, value_at
from agent.api.constraints import FIXED_NETWORK_FIELDS
from agent.api.meta import Json
from agent.api.profiles import FILLED_IN_BY_K0S

_FIXED = (("network",), *(("network", name) for name in FIXED_NETWORK_FIELDS))
# These lists do not merge by name. A path into one would match nothing, and so would look already removed.
_PLAIN_LISTS = (("api", "sans"), ("featureGates",))


def refused_removal(field: Field, wanted: Json) -> str | None:
    """Return why a change that also sets `wanted` may not remove the field, or None if it may.

    The reason is worded to follow the field's path in an error message.
    """
    if field in _FIXED:
        return "cannot be changed in a cluster that exists"
    if _is_set(field, wanted):
        return "is also set by spec.config.spec: give the field in only one of them"
    for parent in (field[:depth] for depth in range(1, len(field))):
        if parent in _PLAIN_LISTS or parent[-1] == "rawArgs":
            return f"is inside a list: set {path_of(parent)} to the entries that are to stay"
    return _refused_in_named_list(field) or _refused_in_profile(field)


def _is_set(field: Field, wanted: Json) -> bool:
    parents = (field[:depth] for depth in range(1, len(field)) if field[:depth] not in MERGED_BY_NAME)
    replaced = any(not isinstance(value_at(wanted, parent), dict | None) for parent in parents)
    return replaced or value_at(wanted, field) is not None


def _refused_in_named_list(field: Field) -> str | None:
    for named in MERGED_BY_NAME:
        if named[: len(field)] == field:
            return f"would remove every entry of {path_of(named)}: name each, as in {path_of(named)}.NAME"
        if field[:-2] == named and field[-1] == "name":
            return f"identifies its entry: to remove the entry, give {path_of(field[:-1])}"
    return None


def _refused_in_profile(field: Field) -> str | None:
    if field[:1] != PROFILES or field[2:3] != ("values",):
        return None
    if len(field) == 3:
        return f"would remove every value: name each, as in {path_of(field)}.maxPods"
    if field[3] in FILLED_IN_BY_K0S:
        return "would get a value from k0s, which cannot be verified: set the value that it should have"
    return None
