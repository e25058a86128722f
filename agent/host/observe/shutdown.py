"""Whether the init system is taking this host down."""

from pathlib import Path

from agent.api.errors import AgentError
from agent.k0s.init.programs import run

# OpenRC writes the new runlevel here before it stops any service.
_RUNLEVEL = Path("/run/openrc/softlevel")


def shutting_down(init: str) -> bool:
    """Whether the host is shutting down. False if that is unknown, so that doubt never delays a rollback."""
    try:
        if init == "systemd":
            return run("systemctl", "is-system-running", timeout=5).out.strip() == "stopping"
        return _RUNLEVEL.read_bytes().strip() in (b"shutdown", b"reboot")
    except (AgentError, OSError):
        return False
