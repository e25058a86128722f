"""Parsed YAML that keeps its original spelling and line numbers, until the type of each value is known."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class UnquotedScalar:
    """An unquoted number or boolean.

    If the field is a string, `0750`, `1.30` and `no` are taken as written.
    """

    text: str
    value: bool | int | float


class MappingWithLines(dict[str, Any]):
    """A mapping that knows the line of each key."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: dict[str, int] = {}


def plain(data: Any) -> Any:
    """Drop the spellings and line numbers, which leaves the data as kubectl and k0s would read it."""
    if isinstance(data, dict):
        return {key: plain(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [plain(item) for item in data]
    return data.value if isinstance(data, UnquotedScalar) else data
