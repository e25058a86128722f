"""A clock that cannot be set, and the identity of the boot within which its readings are valid."""

import time
from functools import cache

from agent.k0s.process import boot_id
from agent.runtime.programs import read_stat


def uptime() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


@cache
def this_boot() -> str:
    """An id for the current boot.

    It includes the start time of init, because a host that is a container restarts under the same kernel.
    """
    return f"{boot_id()}/{uptime_at_boot():.2f}"


def uptime_at_boot() -> float:
    """The uptime at which init started. It is close to 0 unless the host is a container."""
    init = read_stat(1)
    return init.started if init else 0


def booted_at() -> float:
    """When the host booted, in Unix time according to the clock's current setting."""
    return time.time() - uptime() + uptime_at_boot()


_BOOT_AS_FIRST_SEEN = booted_at()


def earliest_boot_time() -> float:
    """A lower bound for every timestamp written during this boot, even if the clock has been stepped since.

    A host with no hardware clock starts its containers before it has learned the time.
    """
    return min(_BOOT_AS_FIRST_SEEN, booted_at())
