"""What a check returns."""

from typing import NamedTuple

from agent.api.host import Result

_BY_GRAVITY = (Result.PASS, Result.WARN, Result.DEFERRED, Result.FAIL)


class Verdict(NamedTuple):
    """Its text is stored in the Host's status, so it must not change while the host does not."""

    result: Result
    finding: str
    remedy: str = ""


class NotChecked(Exception):
    """The check lacks something. Either another check fails for that, or no binary is staged."""


def passed(finding: str) -> Verdict:
    return Verdict(Result.PASS, finding)


def warning(finding: str, remedy: str = "") -> Verdict:
    return Verdict(Result.WARN, finding, remedy)


def deferred(finding: str, remedy: str = "This host goes on once every controller is upgraded.") -> Verdict:
    return Verdict(Result.DEFERRED, finding, remedy)


def failed(finding: str, remedy: str) -> Verdict:
    return Verdict(Result.FAIL, finding, remedy)


def combined(verdicts: list[Verdict]) -> Verdict:
    """The gravest result, with every finding and remedy, gravest first, so that all can be mended at once."""
    ordered = sorted(verdicts, key=lambda each: _BY_GRAVITY.index(each.result), reverse=True)
    return Verdict(
        ordered[0].result,
        "; ".join(dict.fromkeys(each.finding for each in ordered)),
        " ".join(dict.fromkeys(each.remedy for each in ordered if each.remedy)),
    )
