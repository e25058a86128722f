"""The kinds of change that a restart of k0s can carry out, such as a new binary, new config or a reboot.

All kinds share the same journal, slot, probation and rollback.
"""

from typing import Protocol

from agent.api.host import Step
from agent.host.state.journal import Attempt, Before
from agent.host.state.observation import Running
from agent.host.work import binary, checkpoints, config, profile, reboot, restart
from agent.host.work.ondisk import OnDisk
from agent.k0s.install import Process


class WorkKind(Protocol):
    """The functions of one kind's module. Each must be safe to interrupt at any point and to run again."""

    def in_effect(self, step: Step, running: Running, switched: bool) -> bool | None:
        """Whether the host already matches this part of the step, or None if that is not yet known.

        `switched` is true if the journal records this step as done.
        """

    def keep(self, attempt: Attempt, before: Before) -> Before:
        """Save what `undo` will need, and return `before` with that added.

        This is called in the last preflight, while the old k0s still runs.
        """

    def apply(self, attempt: Attempt, before: Before) -> None:
        """Make the change. This is called while k0s is stopped."""

    def on_disk(self, attempt: Attempt, before: Before) -> OnDisk:
        """Whether the files on disk show the change as applied or as undone.

        A healthy k0s that started after the files were placed is the rest of the proof.
        """

    def shortfall(self, attempt: Attempt, process: Process) -> str:
        """What the change was meant to achieve that the healthy k0s still lacks.

        Empty if nothing is lacking.

        This is called as probation ends, and may be slow. It raises AgentError if k0s turns out not to be
        healthy after all, so that the attempt is rolled back.
        """

    def undo(self, attempt: Attempt, before: Before) -> None:
        """Revert the change, without needing any free disk space. This is called while k0s is stopped."""


KINDS: tuple[WorkKind, ...] = (binary, config, profile, checkpoints, restart, reboot)
