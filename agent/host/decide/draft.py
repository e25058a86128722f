"""A decision under construction. Each part of `decide` adds its actions and state to the same draft."""

from msgspec.structs import replace

from agent.api.errors import AgentError
from agent.api.units import spoken
from agent.host.state.decision import Action, Memory
from agent.host.state.journal import Journal
from agent.host.state.observation import K0s, Observation
from agent.host.state.tasks import Task
from agent.host.state.values import Reply

# Seconds for which the result of a look at k0s stays valid.
LOOK_LASTS = 60
# Seconds to wait for a requested look. After that, k0s is reported as not seen.
LOOK_PATIENCE = 45


class Draft:
    def __init__(self, seen: Observation, memory: Memory) -> None:
        self.seen, self.now = seen, seen.uptime
        self.memory = memory if memory.look_asked is not None else replace(memory, look_asked=self.now)
        # The journal that the agent acts on. It is ahead of the disk only during a rollback that could not be
        # saved.
        self.journal = memory.unsaved or seen.journal
        self.actions: list[Action] = []
        self.children: dict[str, Task] = {}
        self.reply: Reply | None = None
        self.delay = float(LOOK_LASTS)
        # False if another pass follows at once, in which case this pass's status is not published.
        self.settled = True
        self._taken: set[str] = set()
        if seen.k0s.look >= memory.look and self.now >= seen.k0s.at + LOOK_LASTS:
            self.look_again()

    def remember(self, **changes: object) -> None:
        self.memory = replace(self.memory, **changes)

    def within(self, seconds: float) -> None:
        """Schedule the next pass in at most this many seconds."""
        self.delay = min(self.delay, max(seconds, 0.0))

    def go_on(self) -> None:
        """Run the next pass at once, and leave the status to that pass."""
        self.settled, self.delay = False, 0.0

    def record(self, journal: Journal) -> bool:
        """Adopt `journal`, to be saved before any action.

        Returns False, changing nothing, if it cannot be saved.
        """
        if not self.seen.unwritable:
            self.journal = journal
        return not self.seen.unwritable

    @property
    def recorded(self) -> Journal:
        """The journal that will be on disk after this pass. The status may report only this one."""
        return self.seen.journal if self.seen.unwritable else self.journal

    def run(self, name: str, task: Task) -> object:
        """Have a child process run the task.

        Returns None until the child has finished, and then its result, once.
        """
        child = self.seen.children.get(name)
        if child is None or child.result is None or child.task != task:
            self.children[name] = task
            return None
        if name in self._taken:
            # The result has been used. The task can run again only after this pass has dropped the old child.
            self.within(0)
            return None
        self._taken.add(name)
        return child.result

    def leave_running(self, name: str) -> None:
        if child := self.seen.children.get(name):
            self.children[name] = child.task

    def look_again(self) -> None:
        """Request a fresh look at k0s, and stop trusting the earlier ones."""
        self.remember(look=self.memory.look + 1, look_asked=self.now)
        self.within(0)

    @property
    def awaits_look(self) -> bool:
        asked = self.memory.look_asked or 0.0
        return self.seen.k0s.look < self.memory.look and self.now < asked + LOOK_PATIENCE

    @property
    def k0s(self) -> K0s:
        """The latest look at k0s or, if a requested look has timed out, a result that reports that problem."""
        k0s = self.seen.k0s
        if k0s.look >= self.memory.look or self.awaits_look:
            return k0s
        cause = f"k0s cannot be seen: a look at it has not ended in {spoken(LOOK_PATIENCE)}"
        problem = AgentError(cause, "Check this host's init system, disks and load.")
        return K0s(install=k0s.install, machine=k0s.machine, problem=problem, etcd=k0s.etcd)
