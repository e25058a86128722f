"""Whether the init system is taking this host down."""

from pathlib import Path

from agent.api.errors import AgentError
from agent.host.init.programs import run

# OpenRC writes the new runlevel here before it stops any service.
_RUNLEVEL = Path("/run/openrc/softlevel")


def shutting_down(init: str) -> bool:
    """False if it cannot be known, so that doubt never holds up a rollback."""
    try:
        if init == "systemd":
            return run("systemctl", "is-system-running", timeout=5).out.strip() == "stopping"
        return _RUNLEVEL.read_bytes().strip() in (b"shutdown", b"reboot")
    except (AgentError, OSError):
        return False
