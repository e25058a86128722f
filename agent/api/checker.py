"""Validation helpers shared by the checkers for each part of a spec."""

from collections import Counter
from collections.abc import Iterable, Sequence, Sized
from typing import TypeVar

from agent.api import constraints as c
from agent.api.meta import Selector
from agent.api.units import seconds

T = TypeVar("T")


def text_fault(rule: c.Text, text: str, path: str) -> str:
    """Return the error message for a text that breaks the rule, or an empty string if the text is valid."""
    if rule.fits(text):
        return ""
    if len(text) > rule.longest:
        return f"{path} has {len(text)} characters, and must be {rule.wanted} (at most {rule.longest})"
    # Do not quote these values: a URL may hold a password or a token, and someone may have pasted a private
    # key in place of a certificate.
    quoted = "" if rule in (c.URL, c.SERVER_URL, c.CERTIFICATES) else f", not {text!r}"
    return f"{path} must be {rule.wanted}{quoted}"


class Checker:
    """Base class for validators.

    Each method appends its error messages to `faults`. A method that returns a value returns it normalised,
    as far as its errors allow.
    """

    def __init__(self, faults: list[str]) -> None:
        self.faults = faults

    def _fits(self, rule: c.Text, text: str | None, path: str) -> bool:
        if fault := "" if text is None else text_fault(rule, text, path):
            self.faults.append(fault)
        return not fault

    def _at_most(self, items: Sized, path: str, most: int = c.MOST_ITEMS) -> None:
        if len(items) > most:
            self.faults.append(f"{path} has {len(items)} entries, and may have {most}")

    def _entries(self, items: Sequence[T], path: str, most: int = c.MOST_ITEMS) -> list[tuple[T, str]]:
        """Checks the length of a list, and returns each entry with its path."""
        self._at_most(items, path, most)
        return [(item, f"{path}[{at}]") for at, item in enumerate(items)]

    def _unique(self, keys: Iterable[str], path: str) -> None:
        self.faults += [f"{path} lists {key} more than once" for key, n in Counter(keys).items() if n > 1]

    def _selector(self, selector: Selector | None, path: str) -> None:
        if selector is None:
            return
        self._at_most(selector.match_labels, f"{path}.matchLabels")
        requirements = self._entries(selector.match_expressions, f"{path}.matchExpressions")
        for key, value in selector.match_labels.items():
            if self._fits(c.LABEL_KEY, key, f"a key of {path}.matchLabels"):
                self._fits(c.LABEL_VALUE, value, f"{path}.matchLabels.{key}")
        for requirement, here in requirements:
            self._fits(c.LABEL_KEY, requirement.key, f"{here}.key")
            self._at_most(requirement.values, f"{here}.values", c.MOST_NAMES)
            for value in requirement.values:
                self._fits(c.LABEL_VALUE, value, f"{here}.values")
            if requirement.operator.endswith("In") != bool(requirement.values):
                need = "takes no" if requirement.values else "needs"
                self.faults.append(f"{here}: the operator {requirement.operator} {need} values")

    def _duration(
        self, duration: str, path: str, may_be_zero: bool = False, hours: int = c.LONGEST_HOURS
    ) -> str:
        if not self._fits(c.DURATION, duration, path):
            return duration
        duration = "0s" if duration == "0" else duration
        if seconds(duration) > hours * 3600:
            self.faults.append(f"{path} must be at most {hours}h")
        elif not seconds(duration) and not may_be_zero:
            self.faults.append(f"{path} must be longer than zero")
        return duration
