"""The command, environment and working directory with which an init system would start a service."""

from dataclasses import dataclass

from agent.api.errors import AgentError

# A placeholder for text that cannot be known without running something. No path or argument can contain a
# NUL, so the placeholder survives every expansion, and is an error only if it reaches a value that the agent
# needs.
UNKNOWN = "\0"
# Limits on a command line after its variables are expanded.
MOST_WORDS = 1000
LONGEST_COMMAND = 128 << 10


class Opaque(AgentError):
    """The service may be valid, but its command cannot be determined without running it."""


@dataclass(frozen=True)
class Launch:
    # The file that defines the command, with the line number if that is known.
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
