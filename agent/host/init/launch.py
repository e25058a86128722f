"""What an init system would run for a service."""

from dataclasses import dataclass

# Stands for text that only running something would tell. No file or argument can hold this character, so
# it travels through every expansion, and counts only if it ends up in something that matters.
UNKNOWN = "\0"


@dataclass(frozen=True)
class Launch:
    # The file that names the command, with the line if that is known.
    source: str
    argv: tuple[str, ...]
    env: dict[str, str]
    directory: str = "/"
    user: str = ""
    warnings: tuple[str, ...] = ()
