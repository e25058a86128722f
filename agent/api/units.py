"""Durations and lists, as people write and read them."""

import re
import sys
from collections.abc import Iterable
from datetime import datetime
from functools import lru_cache

from agent.api.errors import BadInput

_NUMBER = r"[0-9]+(\.[0-9]+)?"
# As Go, and so Kubernetes, writes a duration.
DURATION_PATTERN = f"^({_NUMBER}(ms|s|m|h))+$"
# The same, with days allowed as the first part.
DAYS_DURATION_PATTERN = f"^{_NUMBER}(ms|s|m|h|d)({_NUMBER}(ms|s|m|h))*$"
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}


@lru_cache(maxsize=64)
def seconds(duration: str) -> float:
    """The length of a duration such as `90s`, `1h30m` or `7d`."""
    if not re.fullmatch(DAYS_DURATION_PATTERN, duration):
        raise BadInput(
            f"{duration!r} is not a duration", "Write a number with a unit, such as 90s, 1h30m or 7d."
        )
    parts = re.findall(r"([0-9.]+)(ms|s|m|h|d)", duration)
    # Enough digits make a float infinite, which cannot be rounded.
    return min(sum(float(count) * _SECONDS[unit] for count, unit in parts), sys.float_info.max)


def moment(text: str) -> datetime:
    """Of a time that validation has passed."""
    return datetime.fromisoformat(text)


def spoken(length: float) -> str:
    """A number of seconds, as `45s`, `3m20s` or `2h5m`."""
    minutes, rest = divmod(round(length), 60)
    hours, minutes = divmod(minutes, 60)
    parts = [(hours, "h"), (minutes, "m")] if hours else [(minutes, "m"), (rest, "s")]
    return "".join(f"{count}{unit}" for count, unit in parts if count) or "0s"


def some(names: Iterable[str], most: int = 5) -> str:
    """The first few names, and how many more there are."""
    listed = list(names)
    shown = ", ".join(listed[:most])
    return f"{shown} and {len(listed) - most} more" if len(listed) > most else shown
