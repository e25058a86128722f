"""What one pass is to do, in the order of the fields."""

from collections.abc import Mapping

from msgspec import Struct

from agent.api.host import HostStatus, Step
from agent.host.state.journal import Attempt, Journal
from agent.host.state.memory import Memory
from agent.host.state.switch import Effect
from agent.host.state.tasks import Task
from agent.host.state.values import Install, Process, Reply


class Perform(Struct, frozen=True):
    """An effect on k0s's service or files."""

    effect: Effect
    attempt: Attempt
    # Those that a signal goes to.
    processes: tuple[Process, ...] = ()


class Tidy(Struct, frozen=True):
    """Remove the staged files that the step does not name."""

    install: Install
    step: Step | None
    running: str
    # Whether to give back the room held for a rollback too, since no switch is to come.
    finished: bool = False


Action = Perform | Tidy


class Decision(Struct, frozen=True):
    # If it cannot be written, nothing below is done, and the pass is decided again.
    journal: Journal
    actions: tuple[Action, ...]
    # By name, every child that is to run. One that is left out is killed, and its result forgotten.
    children: Mapping[str, Task]
    # Whether to keep a child loaded for the preflights to come.
    standby: bool
    # None while the host has nothing to say yet. It goes to the API only with `publish`.
    status: HostStatus | None
    publish: bool
    # To `agentctl rollback --local`.
    reply: Reply | None
    # Seconds until the next pass, unless something wakes the loop.
    delay: float
    memory: Memory
