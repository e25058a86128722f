"""Data as a person wrote it, before anyone knows what type each value should have."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Bare:
    """An unquoted number or boolean. Where text is wanted, `0750`, `1.30` and `no` mean their spelling."""

    text: str
    value: bool | int | float


class Fields(dict[str, Any]):
    """A mapping that knows the line of each key."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: dict[str, int] = {}


def plain(data: Any) -> Any:
    """The data as kubectl and k0s would read it."""
    if isinstance(data, dict):
        return {key: plain(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [plain(item) for item in data]
    return data.value if isinstance(data, Bare) else data
