"""systemd and OpenRC behind one interface."""

from functools import cache

from agent.k0s.init.openrc import OpenrcService
from agent.k0s.init.service import Service, ServiceState
from agent.k0s.init.systemd import SystemdService

__all__ = ["Service", "ServiceState", "service_for"]


# The result is cached, because a Service object tracks the start or stop that is in progress.
@cache
def service_for(init: str, name: str) -> Service:
    return SystemdService(name) if init == "systemd" else OpenrcService(name)
