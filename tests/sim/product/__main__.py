"""Plays independent scenarios of the whole product, and reports each rule that one of them breaks."""

import sys
import time
from collections import Counter
from dataclasses import dataclass, field

from tests.sim import command
from tests.sim.product import guards
from tests.sim.product.scenario import play
from tests.sim.product.story import Story

BATCH = 100


@dataclass
class Tally(command.BaseTally):
    scenarios: int = 0
    decisions: int = 0
    events: Counter = field(default_factory=Counter)

    def __str__(self):
        return f"{self.scenarios} played, {len(self.violations)} violations, {self.cpu:.0f} s of CPU"

    def report(self):
        by_rule = Counter(each["message"].partition(":")[0] for each in self.violations)
        return {
            "scenarios": self.scenarios,
            "decisions": self.decisions,
            "events": dict(sorted(self.events.items())),
            "violationsByRule": dict(sorted(by_rule.items(), key=lambda each: (len(each[0]), each[0]))),
        }


def play_all(seeds):
    tally, began = Tally(), time.process_time()
    for seed in seeds:
        played = play(seed)
        tally.add(Tally(scenarios=1, decisions=played.decisions, events=played.counts))
        if played.error:
            tally.note_failure(seed, played.error)
    tally.cpu = time.process_time() - began
    return tally


def trace(seed, details=False, without=None, out=print):
    """Tells one scenario. Returns whether it kept the rules."""
    story = Story(out, details)
    error = (guards.play_without(without, seed, story) if without else play(seed, story)).error
    out("It kept the rules." if error is None else command.describe_failure(error))
    return error is None


def main(arguments=None):
    parser = command.parser_for("tests.sim.product", __doc__, "scenarios", 200, guards)
    parser.add_argument(
        "--details", action="store_true", help="with --trace: also tell of Hosts, slots and stale reads"
    )
    options = parser.parse_args(arguments)
    if options.trace is not None:
        return 0 if trace(options.trace, options.details, options.without) else 1
    return command.run(options, guards, play_all, Tally(), BATCH)


if __name__ == "__main__":
    sys.exit(main())
