"""What a check returns."""

from typing import NamedTuple

from agent.api.host import Result

_BY_GRAVITY = (Result.PASS, Result.WARN, Result.DEFERRED, Result.FAIL)


class Verdict(NamedTuple):
    """The result of one check.

    The text is stored in the Host's status, so it must stay the same for as long as the host is unchanged.
    """

    result: Result
    finding: str
    remedy: str = ""


class NotChecked(Exception):
    """Raised when a check lacks something that it needs, and reported as a warning.

    Either another check fails for the same cause, or the new binary is not staged.
    """


def passed(finding: str) -> Verdict:
    return Verdict(Result.PASS, finding)


def warning(finding: str, remedy: str = "") -> Verdict:
    return Verdict(Result.WARN, finding, remedy)


def deferred(finding: str, remedy: str = "This host goes on once every controller is upgraded.") -> Verdict:
    return Verdict(Result.DEFERRED, finding, remedy)


def failed(finding: str, remedy: str) -> Verdict:
    return Verdict(Result.FAIL, finding, remedy)


def combined(verdicts: list[Verdict]) -> Verdict:
    """Merge verdicts into one with the worst result.

    It lists every finding and remedy, worst first, so that all can be fixed at once.
    """
    ordered = sorted(verdicts, key=lambda each: _BY_GRAVITY.index(each.result), reverse=True)
    return Verdict(
        ordered[0].result,
        "; ".join(dict.fromkeys(each.finding for each in ordered)),
        " ".join(dict.fromkeys(each.remedy for each in ordered if each.remedy)),
    )
