"""What the agent needs from an init system."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class ServiceState:
    # The init system means it to run. That includes the wait before a respawn.
    active: bool
    # A start or a stop is under way.
    changing: bool = False
    # The service's own process, never its supervisor.
    pid: int | None = None
    # How it last exited, if that is known: "exit status 1".
    exit: str = ""
    # The unit was edited after systemd read it, so the next start will not be what the files say.
    needs_reload: bool = False
    # Its process has failed with nobody having asked it to stop, and none has taken its place yet.
    crashed: bool = False
    # How often the init system has started it again by itself, since someone last started it.
    respawns: int = 0


class Service(Protocol):
    def state(self) -> ServiceState: ...

    def dependents(self) -> tuple[str, ...]:
        """The running services that `stop` would take down too."""

    def start(self, dependents: Sequence[str] = ()) -> None:
        """Returns at once and is safe to repeat. It cuts short the wait before a respawn."""

    def stop(self) -> None:
        """Returns at once and is safe to repeat."""

    def last_log(self, lines: int) -> tuple[str, ...]:
        """The end of the service's log, without secrets. Empty if it cannot be read."""
