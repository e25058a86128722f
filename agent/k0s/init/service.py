"""What the agent needs from an init system."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class ServiceState:
    # The init system intends the service to run. This is also true during the delay before a respawn.
    active: bool
    # A start or a stop is under way.
    changing: bool = False
    # The pid of the service's own process, never of its supervisor.
    pid: int | None = None
    # How the process last exited, such as "exit status 1". Empty if that is not known.
    exit: str = ""
    # The unit was edited after systemd loaded it, so the next start will not match the files on disk.
    needs_reload: bool = False
    # The process failed although nobody asked it to stop, and has not been respawned yet.
    crashed: bool = False
    # How many times the init system has respawned the process since the service was last started explicitly.
    respawns: int = 0


class Service(Protocol):
    def state(self) -> ServiceState: ...

    def dependents(self) -> tuple[str, ...]:
        """Return the running services that `stop` would also stop."""

    def start(self, dependents: Sequence[str] = ()) -> None:
        """Start the service and `dependents`, skipping any respawn delay. Does not block; safe to repeat."""

    def stop(self) -> None:
        """Stop the service. Does not block; safe to repeat."""

    def last_log(self, lines: int) -> tuple[str, ...]:
        """Return the last lines of the service's log with secrets masked, or nothing if it cannot be read."""
