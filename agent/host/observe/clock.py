"""Time that no one can set, and the boot within which it holds."""

import time
from functools import cache

from agent.host.init.procfs import read_stat
from agent.host.k0s.process import boot_id


def uptime() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


@cache
def this_boot() -> str:
    """A host that is a container restarts under the same kernel, so the start of its init counts too."""
    init = read_stat(1)
    return f"{boot_id()}/{init.started if init else 0:.2f}"


def booted_at() -> float:
    """In Unix time, by the clock as it is set now."""
    init = read_stat(1)
    return time.time() - uptime() + (init.started if init else 0)


_BOOT_AS_FIRST_SEEN = booted_at()


def earliest_boot_time() -> float:
    """No timestamp that this boot has written is earlier, even if the clock has been stepped since.

    A host with no hardware clock starts its containers before it has learned the time.
    """
    return min(_BOOT_AS_FIRST_SEEN, booted_at())
