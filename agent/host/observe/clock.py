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
