"""What an init system would run for a service."""

from dataclasses import dataclass

from agent.api.errors import AgentError

# Stands for text that only running something would tell. No file or argument can hold this character, so
# it travels through every expansion, and counts only if it ends up in something that matters.
UNKNOWN = "\0"
# Of a command line, with its variables expanded.
MOST_WORDS = 1000
LONGEST_COMMAND = 128 << 10


class Opaque(AgentError):
    """The service may well be sound, but only running it would tell its command."""


@dataclass(frozen=True)
class Launch:
    # The file that names the command, with the line if that is known.
    source: str
    argv: tuple[str, ...]
    env: dict[str, str]
    directory: str = "/"
    user: str = ""
    warnings: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if len(self.argv) > MOST_WORDS or sum(map(len, self.argv)) > LONGEST_COMMAND:
            raise too_long(self.source)


def too_long(source: str) -> AgentError:
    return AgentError(
        f"{source}: the command has more than {MOST_WORDS} words or {LONGEST_COMMAND >> 10} KiB",
        "Shorten it.",
    )
