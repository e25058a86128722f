"""Cheap copies of the simulation's parts, so that many storms can break over the same fair weather."""


def fork(original, **changed):
    """A copy with containers of its own. What they hold is shared, so it must be immutable or named here."""
    twin = object.__new__(type(original))
    for name, value in vars(original).items():
        setattr(twin, name, value.copy() if isinstance(value, dict | set | list) else value)
    for name, value in changed.items():
        setattr(twin, name, value)
    return twin
