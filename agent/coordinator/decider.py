"""Chooses between a whole decision, over all hosts, and a cheaper focused one, over the hosts that matter now.

This keeps the time spent on deciding to a fixed share of a large run.
"""

import time

from agent.rollout.cluster.snapshot import Cluster
from agent.rollout.cluster.writes import Write
from agent.rollout.decide import decide_turns
from agent.rollout.focus import Focus

# With fewer hosts than this, a whole decision takes only a few milliseconds, so no focused ones are made.
LARGE = 50
# The next whole decision is due after this many times the duration of the last, and within WHOLE_WITHIN seconds.
WHOLE_DECISION_COST_RATIO = 30
WHOLE_WITHIN = 20.0


class Decider:
    def __init__(self) -> None:
        # Whether the last decision was a whole one.
        self.whole = True
        self._focus: Focus | None = None
        self._whole_due = 0.0

    @property
    def focused(self) -> bool:
        """Whether the next decision may be a focused one, which does not write the Upgrade's status."""
        return self._focus is not None

    def decide(self, snapshot: Cluster) -> list[Write]:
        began, focus, self._focus = time.monotonic(), self._focus, None
        found = focus.decide(snapshot) if focus and began < self._whole_due else None
        self.whole = found is None
        if found:
            writes, self._focus = found
            return writes
        writes, turns = decide_turns(snapshot)
        self._focus = Focus.of(turns) if len(snapshot.hosts) >= LARGE else None
        self._whole_due = time.monotonic() + min(
            WHOLE_DECISION_COST_RATIO * (time.monotonic() - began), WHOLE_WITHIN
        )
        return writes

    def widen(self) -> None:
        """Make the next decision a whole one."""
        self._focus = None
