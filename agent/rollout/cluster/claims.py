"""Sanitises a worker's Host status.

A worker writes its own status, so the coordinator limits it to what cannot harm other hosts.
"""

from datetime import datetime, timedelta
from enum import Enum
from itertools import takewhile
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from agent.api.constraints import LONGEST_HOURS
from agent.api.host import Host, HostStatus
from agent.api.waits import Code, Wait

# A worker's text is quoted in the Upgrade's status and on the Lease, which must still fit in the datastore.
LONGEST_TEXT = 2000
MOST_ENTRIES = 128
# The id of a host's next slot is derived from `status.journal`, and must fit the nine digits of a Node's mark.
HIGHEST_ID = 100_000_000
# The wait codes that a host may report, which `Code` lists first. A worker must not use the codes of a run,
# because they affect whether the run counts as Stalled.
_HOST_CODES = frozenset(takewhile(lambda code: code is not Code.OTHER_RUN, Code))
_CLOCK_SKEW = timedelta(minutes=5)
_LONGEST_WAIT = timedelta(hours=LONGEST_HOURS)


def bounded(host: Host, now: datetime) -> Host:
    """Return the Host with its status cut to safe sizes and plausible values.

    A controller's Host is returned unchanged, because its agent has admin rights anyway.
    """
    if host.spec.controller:
        return host
    # Only controllers report `pins` and `image_list`.
    status: HostStatus = _cut(replace(host.status, pins={}, image_list=None))
    wait = status.wait and _plausible(status.wait, now)
    return replace(host, status=replace(status, wait=wait, journal=min(status.journal, HIGHEST_ID)))


def _cut(value: Any) -> Any:
    """Shorten every string and tuple in the value, and replace unprintable characters with spaces."""
    if isinstance(value, msgspec.Struct):
        return replace(value, **{name: _cut(item) for name, item in asdict(value).items()})
    if isinstance(value, tuple):
        return tuple(map(_cut, value[:MOST_ENTRIES]))
    if isinstance(value, str) and not isinstance(value, Enum):
        text = value[:LONGEST_TEXT]
        return text if text.isprintable() else "".join(each if each.isprintable() else " " for each in text)
    return value


def _plausible(wait: Wait, now: datetime) -> Wait:
    """Return the wait with a code that a host may use, and without times that cannot be true.

    The coordinator then fills in the missing times from its own clock.
    """

    def within(moment: datetime | None, ahead: timedelta) -> datetime | None:
        return moment if moment and moment.tzinfo and now - _LONGEST_WAIT <= moment <= now + ahead else None

    return replace(
        wait,
        code=wait.code if wait.code in _HOST_CODES else Code.HOST_UNHEALTHY,
        since=within(wait.since, _CLOCK_SKEW),
        deadline=within(wait.deadline, _LONGEST_WAIT),
    )
