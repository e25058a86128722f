"""Runs seeded schedules against the product's own decisions, and reports whether the promises held."""

import sys
import time
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, field
from unittest import mock

from tests.sim import command, guards, schedule
from tests.sim.scenario import scenario
from tests.sim.schedule import SEEDS_PER_FAMILY, SEEDS_PER_SCENARIO
from tests.sim.trace import follow


@dataclass
class Tally(command.BaseTally):
    # Those that passed, and how many of them ended unlike every other of their scenario.
    schedules: int = 0
    distinct: int = 0
    # Decisions of the coordinator, and passes of an agent. What schedules share counts once.
    steps: int = 0
    faults: Counter = field(default_factory=Counter)
    outcomes: Counter = field(default_factory=Counter)

    def __str__(self):
        return (
            f"{self.schedules} passed, {self.distinct} distinct, {len(self.violations)} violations, "
            f"{self.steps} decisions, {self.cpu:.0f} s of CPU"
        )

    def report(self):
        return {
            "schedules": self.schedules,
            "distinct": self.distinct,
            "steps": self.steps,
            "faults": dict(sorted(self.faults.items())),
            "outcomes": dict(sorted(self.outcomes.items())),
        }


def play(seeds):
    tally, began = Tally(), time.process_time()
    broken, ends = None, set()
    for seed in seeds:
        if seed // SEEDS_PER_FAMILY == broken:
            continue
        try:
            played = schedule.play(seed)
        except Exception as error:
            tally.note_failure(seed, error)
            # The rest of a family branch from its first.
            broken = None if seed % SEEDS_PER_FAMILY else seed // SEEDS_PER_FAMILY
            continue
        tally.schedules += 1
        ends.add((seed // SEEDS_PER_SCENARIO, played.end))
        tally.steps += played.steps
        tally.faults.update(played.faults)
        tally.outcomes.update(played.outcomes)
    tally.distinct, tally.cpu = len(ends), time.process_time() - began
    return tally


def replay(seed, out=print):
    """Tell one schedule line by line. Gives whether it kept the promises."""

    def watch(cluster, heading="It fails in fair weather"):
        out(f"seed {seed}: {heading}:")
        follow(cluster, out)

    try:
        try:
            scenario(seed // SEEDS_PER_SCENARIO)
        except Exception:
            scenario(seed // SEEDS_PER_SCENARIO, watch)
            raise
        out(f"It kept the promises: {', '.join(schedule.play(seed, watch).outcomes)}")
    except Exception as error:
        out(command.describe_failure(error))
        return False
    return True


def main(arguments=None):
    options = command.parser_for("tests.sim", __doc__, "schedules", 1000, guards).parse_args(arguments)
    if options.trace is not None:
        schedule.forget()
        with mock.patch.object(*guards.GUARDS[options.without][0]) if options.without else nullcontext():
            kept = replay(options.trace)
        schedule.forget()
        return 0 if kept else 1
    return command.run(options, guards, play, Tally(), SEEDS_PER_SCENARIO)


if __name__ == "__main__":
    sys.exit(main())
