"""Estimates how long a run would take from the length of earlier runs."""

import math
from collections.abc import Iterable
from statistics import median

from agent.api.meta import Data
from agent.api.run import Run


class Estimate(Data, frozen=True):
    """A run's length in seconds, at the median, the fastest and the slowest pace of `runs` earlier runs."""

    seconds: int
    least: int
    most: int
    runs: int


def estimate(past: Iterable[Run], restarts: int) -> Estimate | None:
    """Estimate the length of a run with this many restarts.

    Return None if there are no restarts, or if no earlier run that restarted a host has completed.
    """
    # Leave out halted runs, which did not make all of their restarts, and rollbacks, which differ from upgrades.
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
    """Raise the estimate to at least `least` seconds, since earlier runs may have had a shorter probation."""
    if found is None:
        return None
    floor = math.ceil(least)
    return Estimate(max(found.seconds, floor), max(found.least, floor), max(found.most, floor), found.runs)
