"""A decision while it is being made. Each part of `decide` adds what it wants to the same draft."""

from msgspec.structs import replace

from agent.api.errors import AgentError
from agent.api.units import spoken
from agent.host.state.decision import Action
from agent.host.state.journal import Journal
from agent.host.state.memory import Memory
from agent.host.state.observation import K0s, Observation
from agent.host.state.tasks import Task
from agent.host.state.values import Reply

# A look at k0s counts for this many seconds. The next is waited for so long, and then k0s is not known to be well.
LOOK_LASTS = 60
LOOK_PATIENCE = 45


class Draft:
    def __init__(self, seen: Observation, memory: Memory) -> None:
        self.seen, self.now = seen, seen.uptime
        self.memory = memory if memory.look_asked is not None else replace(memory, look_asked=self.now)
        # What the agent acts on. It is ahead of the disk only in a rollback that could not be recorded.
        self.journal = memory.unsaved or seen.journal
        self.actions: list[Action] = []
        self.children: dict[str, Task] = {}
        self.reply: Reply | None = None
        self.delay = float(LOOK_LASTS)
        # False if the next pass follows at once, and may say something else.
        self.settled = True
        self._taken: set[str] = set()
        if seen.k0s.look >= memory.look and self.now >= seen.k0s.at + LOOK_LASTS:
            self.look_again()

    def remember(self, **changes: object) -> None:
        self.memory = replace(self.memory, **changes)

    def within(self, seconds: float) -> None:
        """Have the next pass come no later."""
        self.delay = min(self.delay, max(seconds, 0.0))

    def go_on(self) -> None:
        self.settled, self.delay = False, 0.0

    def record(self, journal: Journal) -> bool:
        """Whether that will be on disk before anything is done."""
        if not self.seen.unwritable:
            self.journal = journal
        return not self.seen.unwritable

    @property
    def recorded(self) -> Journal:
        """What will be on disk. Nothing else may be reported."""
        return self.seen.journal if self.seen.unwritable else self.journal

    def run(self, name: str, task: Task) -> object:
        """Have a child do the task. Gives None until it has ended, and then its result, once."""
        child = self.seen.children.get(name)
        if child is None or child.result is None or child.task != task:
            self.children[name] = task
            return None
        if name in self._taken:
            # To run the same task again, this pass must first have let go of the old child.
            self.within(0)
            return None
        self._taken.add(name)
        return child.result

    def leave_running(self, name: str) -> None:
        if child := self.seen.children.get(name):
            self.children[name] = child.task

    def look_again(self) -> None:
        """What was seen of k0s until now no longer counts."""
        self.remember(look=self.memory.look + 1, look_asked=self.now)
        self.within(0)

    @property
    def awaits_look(self) -> bool:
        asked = self.memory.look_asked or 0.0
        return self.seen.k0s.look < self.memory.look and self.now < asked + LOOK_PATIENCE

    @property
    def k0s(self) -> K0s:
        k0s = self.seen.k0s
        if k0s.look >= self.memory.look or self.awaits_look:
            return k0s
        cause = f"k0s cannot be seen: a look at it has not ended in {spoken(LOOK_PATIENCE)}"
        problem = AgentError(cause, "Check this host's init system, disks and load.")
        return K0s(install=k0s.install, machine=k0s.machine, problem=problem, etcd=k0s.etcd)
