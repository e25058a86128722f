"""Reboots the host, and checks whether a service starts at boot."""

import shlex
from pathlib import Path

from agent.api.errors import AgentError
from agent.k0s.init.procfs import read_stat
from agent.k0s.init.programs import run
from agent.runtime.config import RebootSettings

_TIMEOUT = 120


def reboot_command(settings: RebootSettings, init: str) -> tuple[str, ...]:
    if settings.command:
        return settings.command
    if init == "systemd":
        return ("systemctl", "reboot")
    # On an OpenRC host, PID 1 may be openrc-init, BusyBox's init or sysvinit.
    first = read_stat(1)
    return ("openrc-shutdown", "--reboot", "now") if first and first.name == "openrc-init" else ("reboot",)


def ask_for_reboot(settings: RebootSettings, init: str) -> str:
    """Run the reboot command, and return its command line."""
    command = reboot_command(settings, init)
    if (finished := run(*command, timeout=_TIMEOUT)).status:
        raise AgentError(f"`{shlex.join(command)}` failed: {finished.complaint}")
    return shlex.join(command)


def starts_at_boot(init: str, service: str) -> bool:
    if init != "systemd":
        return any(
            Path("/etc/runlevels", level, service).exists() for level in ("sysinit", "boot", "default")
        )
    shown = run("systemctl", "show", "--property=UnitFileState,WantedBy,RequiredBy", service, timeout=10).out
    found = dict(line.partition("=")[::2] for line in shown.splitlines())
    # Static and generated units have no [Install] section. They start if a target wants or requires them.
    named = found.get("UnitFileState") in ("static", "generated") and (
        found["WantedBy"] or found["RequiredBy"]
    )
    return found.get("UnitFileState") == "enabled" or bool(named)


def enabling(init: str, service: str) -> str:
    """Return the command with which an operator can make the service start at boot."""
    return f"systemctl enable {service}" if init == "systemd" else f"rc-update add {service} default"
