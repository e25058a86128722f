"""Maintenance windows. One is open whenever the clock in its time zone shows a time inside it.

So a window loses an hour that the clock skips, and has an hour that the clock repeats twice.
"""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, time, timedelta
from itertools import count
from zoneinfo import ZoneInfo

from agent.api.constraints import DAYS
from agent.api.upgrade import Window
from agent.api.waits import Code, Wait

_DAY, _MINUTE = timedelta(days=1), timedelta(minutes=1)
# The clock may skip the whole of a weekly window, and then the one after it is next.
_DAYS_AHEAD = 16


def is_open(windows: Sequence[Window], now: datetime) -> bool:
    """The windows are those of a checked spec. With none, any time will do."""
    return not windows or any(_covers(window, now) for window in windows)


def next_opening(windows: Sequence[Window], now: datetime) -> datetime:
    """The first moment, from now on, at which a turn may begin."""
    return now if is_open(windows, now) else min(_opening(window, now) for window in windows)


def window_wait(windows: Sequence[Window], now: datetime) -> Wait | None:
    if is_open(windows, now):
        return None
    opening, zone = min((_opening(window, now), window.time_zone) for window in windows)
    local = opening.astimezone(ZoneInfo(zone))
    return Wait(
        Code.WINDOW,
        f"the next maintenance window opens on {_day(local)} {local:%Y-%m-%d at %H:%M} {zone}",
        "None needed. To go on sooner, change spec.windows.",
        deadline=opening + _MINUTE,
    )


def _day(local: datetime) -> str:
    return DAYS[local.weekday()][:3]


def _covers(window: Window, moment: datetime) -> bool:
    local = moment.astimezone(ZoneInfo(window.time_zone))
    clock = f"{local:%H:%M}"
    if window.start < window.end:
        inside, opened = window.start <= clock < window.end, local
    elif clock < window.end:
        inside, opened = True, local - _DAY
    else:
        inside, opened = window.start <= clock, local
    return inside and (window.days is None or _day(opened) in window.days)


def _opening(window: Window, now: datetime) -> datetime:
    return min(each for each in _edges(window, now) if each > now and _covers(window, each))


def _edges(window: Window, now: datetime) -> Iterator[datetime]:
    """The clock enters a window by reaching its start, or by jumping."""
    zone, start = ZoneInfo(window.time_zone), time.fromisoformat(window.start)
    first = now.astimezone(UTC).replace(second=0, microsecond=0) - _DAY
    for moment in (first + days * _DAY for days in range(_DAYS_AHEAD + 1)):
        local = datetime.combine(moment.date(), start, zone)
        yield from (local.replace(fold=fold).astimezone(UTC) for fold in (0, 1))
        if jump := _jump(zone, moment):
            yield jump


def _jump(zone: ZoneInfo, since: datetime) -> datetime | None:
    """When the clock jumps, if it does within a day."""
    offset = since.astimezone(zone).utcoffset()
    if (since + _DAY).astimezone(zone).utcoffset() == offset:
        return None
    minutes = (since + number * _MINUTE for number in count())
    return next(moment for moment in minutes if moment.astimezone(zone).utcoffset() != offset)
