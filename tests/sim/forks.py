"""Cheap copies of the simulation's parts, so that many storms can break over the same fair weather."""

_CONTAINERS = frozenset((dict, set, list))


def fork(original, **changed):
    """A copy with containers of its own. What they hold is shared, so it must be immutable or named here."""
    twin = object.__new__(type(original))
    own = {name: each.copy() if type(each) in _CONTAINERS else each for name, each in vars(original).items()}
    twin.__dict__ = own | changed
    return twin
