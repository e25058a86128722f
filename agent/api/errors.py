"""Errors whose messages are written for operators."""

from collections.abc import Iterable

# How many faults of one input an error lists.
MOST_FAULTS = 20


class AgentError(Exception):
    """A failure with its cause and, where there is one, its remedy. A retry may help."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause.rstrip('.')}. {self.remedy}" if self.remedy else self.cause


class BadInput(AgentError):
    """The request itself is wrong, so a retry cannot help. Examples are a malformed file, a wrong checksum or
    a 404.
    """


def refusal(faults: list[str], source: str = "") -> BadInput:
    """Combine all the faults of one input into a single error."""
    shown = faults[:MOST_FAULTS]
    if len(faults) > len(shown):
        shown.append(f"and {len(faults) - len(shown)} more")
    return BadInput((f"{source}: " if source else "") + "; ".join(shown))


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the known word of which `word` is most likely a misspelling, or None if none is close."""
    # Imported here, since only bad input needs it, and the daemon's memory is limited.
    import difflib

    folded = {each.lower(): each for each in known}
    found = difflib.get_close_matches(word.lower()[:100], folded, 1, cutoff)
    return folded[found[0]] if found else None
