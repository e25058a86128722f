"""The kinds of work that a turn can do. The journal, the slot, probation and rollback are the same for all."""

from typing import Protocol

from agent.api.host import Step
from agent.host.k0s.process import Process
from agent.host.state.journal import Attempt, Before
from agent.host.state.observation import Running
from agent.host.work import binary, checkpoints, config, profile, reboot, restart
from agent.host.work.ondisk import OnDisk


class Work(Protocol):
    """A module with these functions. Each may be cut off anywhere, and repeated."""

    def in_effect(self, step: Step, running: Running, switched: bool) -> bool | None:
        """Whether it is already so, if that can be told yet. `switched`: the journal has this step as done."""

    def keep(self, attempt: Attempt, before: Before) -> Before:
        """In the last preflight, while the old k0s runs: save what `undo` needs, and add it to `before`."""

    def apply(self, attempt: Attempt, before: Before) -> None:
        """While k0s is stopped."""

    def on_disk(self, attempt: Attempt, before: Before) -> OnDisk:
        """What proves that it was applied, or undone. A healthy k0s that started afterwards does the rest."""

    def shortfall(self, attempt: Attempt, process: Process) -> str:
        """As probation ends: what the work was for, and the healthy k0s lacks. It may take its time.

        Raises AgentError if it finds that k0s is not healthy after all, so that the turn is rolled back.
        """

    def undo(self, attempt: Attempt, before: Before) -> None:
        """While k0s is stopped. It must need no free space."""


KINDS: tuple[Work, ...] = (binary, config, profile, checkpoints, restart, reboot)
