"""A worker writes its own status, so the coordinator takes from it only what can do no harm to others."""

from datetime import datetime, timedelta
from enum import Enum
from itertools import takewhile
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from agent.api.constraints import LONGEST_HOURS
from agent.api.host import Host, HostStatus
from agent.api.waits import Code, Wait

# Such text is quoted in the Upgrade's status and on the Lease, which must go on fitting in the datastore.
LONGEST_TEXT = 2000
MOST_ENTRIES = 128
# The next slot's id follows from the journal's, and must fit the nine digits of a Node's mark.
HIGHEST_ID = 100_000_000
# Those that Code lists first. A run's own codes change what Stalled means.
_HOST_CODES = frozenset(takewhile(lambda code: code is not Code.OTHER_RUN, Code))
_CLOCK_SKEW = timedelta(minutes=5)
_LONGEST_WAIT = timedelta(hours=LONGEST_HOURS)


def bounded(host: Host, now: datetime) -> Host:
    """A controller's Host stays as it is: its agent has the admin's rights anyway."""
    if host.spec.controller:
        return host
    # Only a controller has these two to tell.
    status: HostStatus = _cut(replace(host.status, pins={}, image_list=None))
    wait = status.wait and _plausible(status.wait, now)
    return replace(host, status=replace(status, wait=wait, journal=min(status.journal, HIGHEST_ID)))


def _cut(value: Any) -> Any:
    if isinstance(value, msgspec.Struct):
        return replace(value, **{name: _cut(item) for name, item in asdict(value).items()})
    if isinstance(value, tuple):
        return tuple(map(_cut, value[:MOST_ENTRIES]))
    if isinstance(value, str) and not isinstance(value, Enum):
        text = value[:LONGEST_TEXT]
        return text if text.isprintable() else "".join(each if each.isprintable() else " " for each in text)
    return value


def _plausible(wait: Wait, now: datetime) -> Wait:
    """Without its times if they cannot be true. The coordinator then dates it by its own clock."""

    def within(moment: datetime | None, ahead: timedelta) -> datetime | None:
        return moment if moment and moment.tzinfo and now - _LONGEST_WAIT <= moment <= now + ahead else None

    return replace(
        wait,
        code=wait.code if wait.code in _HOST_CODES else Code.HOST_UNHEALTHY,
        since=within(wait.since, _CLOCK_SKEW),
        deadline=within(wait.deadline, _LONGEST_WAIT),
    )
