"""How long a run would take, from how long earlier ones did."""

import math
from collections.abc import Iterable
from statistics import median

from agent.api.meta import Data
from agent.api.upgrade import Run


class Estimate(Data, frozen=True):
    """In seconds: at the pace of the middle, the quickest and the slowest of `runs` past runs."""

    seconds: int
    least: int
    most: int
    runs: int


def estimate(past: Iterable[Run], restarts: int) -> Estimate | None:
    """None if nothing would restart, or no run has been completed that did."""
    # A halted run did not make all of its restarts, and a rollback is no measure of an upgrade.
    lengths = [
        (run.ready - run.started).total_seconds()
        + (run.ended - run.ready).total_seconds() / run.restarts * restarts
        for run in past
        if run.result == "Complete" and run.restarts > 0 and not run.rollback
        if run.ready and run.ended and run.started <= run.ready <= run.ended
    ]
    if not (lengths and restarts):
        return None
    return Estimate(round(median(lengths)), round(min(lengths)), round(max(lengths)), len(lengths))


def no_less_than(found: Estimate | None, least: float) -> Estimate | None:
    """Past runs may have had a shorter probation."""
    if found is None:
        return None
    floor = math.ceil(least)
    return Estimate(max(found.seconds, floor), max(found.least, floor), max(found.most, floor), found.runs)
