"""Chooses between a whole decision and a focused one, so that deciding takes a fixed share of a large run's time."""

import time

from agent.rollout.cluster.snapshot import Snapshot
from agent.rollout.cluster.writes import Write
from agent.rollout.decide import decide_turns
from agent.rollout.focus import Focus

# With fewer hosts a whole decision takes a few milliseconds.
LARGE = 50
# The next whole decision comes after this many times the length of the last, and no later than the second figure.
RARITY = 30
WHOLE_WITHIN = 20.0


class Decider:
    def __init__(self) -> None:
        # Whether the last decision was a whole one.
        self.whole = True
        self._focus: Focus | None = None
        self._whole_due = 0.0

    @property
    def focused(self) -> bool:
        """Whether the next decision may leave the status out."""
        return self._focus is not None

    def decide(self, snapshot: Snapshot) -> list[Write]:
        began, focus, self._focus = time.monotonic(), self._focus, None
        found = focus.decide(snapshot) if focus and began < self._whole_due else None
        self.whole = found is None
        if found:
            writes, self._focus = found
            return writes
        writes, turns = decide_turns(snapshot)
        self._focus = Focus.of(turns) if len(snapshot.hosts) >= LARGE else None
        self._whole_due = time.monotonic() + min(RARITY * (time.monotonic() - began), WHOLE_WITHIN)
        return writes

    def widen(self) -> None:
        """Make the next decision a whole one."""
        self._focus = None
