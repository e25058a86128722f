"""The result of one pass: what the host's loop is to save, do and report."""

from collections.abc import Mapping

from msgspec import Struct

from agent.api.host import HostStatus, Step
from agent.host.state.journal import Attempt, Journal
from agent.host.state.memory import Memory
from agent.host.state.switch import Effect
from agent.host.state.tasks import Task
from agent.host.state.values import Reply
from agent.k0s.install import Install, Process


class Perform(Struct, frozen=True):
    """Apply an effect, such as a stop or an install, to k0s's service or files."""

    effect: Effect
    attempt: Attempt
    # The processes to signal, if the effect is TERMINATE or KILL.
    processes: tuple[Process, ...] = ()


class Tidy(Struct, frozen=True):
    """Remove the staged files that the step does not name."""

    install: Install
    step: Step | None
    running: str
    # Whether to also free the disk space reserved for a rollback, because no restart is pending.
    finished: bool = False


Action = Perform | Tidy


class Decision(Struct, frozen=True):
    # The journal is written first. If that fails, this decision is discarded and the pass is decided again.
    journal: Journal
    actions: tuple[Action, ...]
    # Every child process that should be running, by name. Any other child is killed and its result dropped.
    children: Mapping[str, Task]
    # Whether to keep an idle child process running, so that upcoming preflights start quickly.
    standby: bool
    # None while the host has nothing to report yet. The status is written to the API only if `publish` is set.
    status: HostStatus | None
    publish: bool
    # The reply to `agentctl rollback --local`.
    reply: Reply | None
    # Seconds until the next pass, unless something wakes the loop.
    delay: float
    memory: Memory
