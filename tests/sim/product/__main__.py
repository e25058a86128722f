"""Plays independent scenarios of the whole product, and reports each rule that one of them breaks."""

import argparse
import gc
import json
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from multiprocessing import get_context
from pathlib import Path

from tests.sim.product import guards
from tests.sim.product.scenario import play
from tests.sim.product.story import Story
from tests.sim.violation import Violation

BATCH = 100
PROGRESS_EVERY = 20


@dataclass
class Tally:
    scenarios: int = 0
    decisions: int = 0
    cpu: float = 0.0
    events: Counter = field(default_factory=Counter)
    violations: list = field(default_factory=list)

    def __str__(self):
        return f"{self.scenarios} played, {len(self.violations)} violations, {self.cpu:.0f} s of CPU"

    def add(self, other):
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)

    def report(self):
        by_rule = Counter(each["message"].partition(":")[0] for each in self.violations)
        return {
            "scenarios": self.scenarios,
            "decisions": self.decisions,
            "cpuSeconds": round(self.cpu, 1),
            "events": dict(sorted(self.events.items())),
            "violationsByRule": dict(sorted(by_rule.items(), key=lambda each: (len(each[0]), each[0]))),
            "violations": self.violations,
        }


def play_all(seeds):
    tally, began = Tally(), time.process_time()
    for seed in seeds:
        played = play(seed)
        tally.add(Tally(1, played.decisions, events=played.counts))
        if error := played.error:
            message = str(error) if isinstance(error, Violation) else f"crash: {error!r}"
            tally.violations.append({"seed": seed, "message": message})
    tally.cpu = time.process_time() - began
    return tally


def trace(seed, details=False, without=None, out=print):
    """Tells one scenario. Returns whether it kept the rules."""
    story = Story(out, details)
    error = (guards.play_without(without, seed, story) if without else play(seed, story)).error
    if error is None:
        out("It kept the rules.")
    else:
        out(
            f"VIOLATION {error}"
            if isinstance(error, Violation)
            else "".join(traceback.format_exception(error))
        )
    return error is None


def _run(options):
    seeds = range(options.first, options.first + options.scenarios)
    batches = [seeds[at : at + BATCH] for at in range(0, len(seeds), BATCH)]
    tally, told = Tally(), time.monotonic()
    with ProcessPoolExecutor(options.jobs, get_context("fork"), gc.freeze) as pool:
        names = list(guards.GUARDS) if options.guards else []
        caught = dict(zip(names, pool.map(guards.catch, names), strict=True))
        for name, seed in caught.items():
            print(
                f"without '{name}': {'NOT CAUGHT' if seed is None else f'seed {seed} fails'}", file=sys.stderr
            )
        for batch, result in zip(batches, pool.map(play_all, batches), strict=True):
            tally.add(result)
            for violation in result.violations:
                print("seed {seed}: {message}".format(**violation), file=sys.stderr)
            if time.monotonic() - told >= PROGRESS_EVERY or batch.stop == seeds.stop:
                told = time.monotonic()
                print(f"seeds {seeds.start} to {batch.stop - 1}: {tally}", file=sys.stderr)
    return {"first": options.first, "guards": caught, **tally.report()}


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.sim.product", description=__doc__)
    add = parser.add_argument
    add("--scenarios", type=int, default=200, metavar="N", help="how many (default: 200)")
    add("--first", type=int, default=0, metavar="SEED", help="the first seed (default: 0)")
    add("--jobs", type=int, metavar="N", help="processes (default: one for each core)")
    add("--report", type=Path, metavar="FILE", help="write the report there too")
    add("--trace", type=int, metavar="SEED", help="play that scenario alone, and tell what happens")
    add("--details", action="store_true", help="with --trace: also tell of Hosts, slots and stale reads")
    add("--guards", action="store_true", help="first show that each guard's removal is noticed")
    add("--without", choices=guards.GUARDS, metavar="GUARD", help="with --trace: remove that guard")
    options = parser.parse_args(arguments)
    if options.trace is not None:
        return 0 if trace(options.trace, options.details, options.without) else 1
    report = _run(options)
    text = json.dumps(report, indent=2)
    print(text)
    if options.report:
        options.report.parent.mkdir(parents=True, exist_ok=True)
        options.report.write_text(f"{text}\n")
    return 1 if report["violations"] or None in report["guards"].values() else 0


if __name__ == "__main__":
    sys.exit(main())
