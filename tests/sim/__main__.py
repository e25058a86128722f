"""Runs seeded schedules against the product's own decisions, and reports whether the promises held."""

import argparse
import gc
import json
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from multiprocessing import get_context
from pathlib import Path
from unittest import mock

from tests.sim import guards, schedule
from tests.sim.scenario import scenario
from tests.sim.schedule import SEEDS_PER_FAMILY, SEEDS_PER_SCENARIO
from tests.sim.trace import follow
from tests.sim.violation import Violation

PROGRESS_EVERY = 20


@dataclass
class Tally:
    # Those that passed, and how many of them ended unlike every other of their scenario.
    schedules: int = 0
    distinct: int = 0
    # Decisions of the coordinator, and passes of an agent. What schedules share counts once.
    steps: int = 0
    cpu: float = 0.0
    faults: Counter = field(default_factory=Counter)
    outcomes: Counter = field(default_factory=Counter)
    violations: list = field(default_factory=list)

    def __str__(self):
        return (
            f"{self.schedules} passed, {self.distinct} distinct, {len(self.violations)} violations, "
            f"{self.steps} decisions, {self.cpu:.0f} s of CPU"
        )

    def add(self, other):
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)


def play(seeds):
    tally, began = Tally(), time.process_time()
    broken, ends = None, set()
    for seed in seeds:
        if seed // SEEDS_PER_FAMILY == broken:
            continue
        try:
            played = schedule.play(seed)
        except Exception as error:
            # In the product an exception would end the loop, so it counts too.
            message = str(error) if isinstance(error, Violation) else f"crash: {error!r}"
            tally.violations.append({"seed": seed, "message": message})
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
        out(f"VIOLATION {error}" if isinstance(error, Violation) else traceback.format_exc())
        return False
    return True


def _collect_seldom():
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)


def _run(options):
    first, end = options.first, options.first + options.schedules
    starts = range(first - first % SEEDS_PER_SCENARIO, end, SEEDS_PER_SCENARIO)
    batches = [range(max(start, first), min(start + SEEDS_PER_SCENARIO, end)) for start in starts]
    tally, caught, told = Tally(), {}, time.monotonic()
    with ProcessPoolExecutor(options.jobs, get_context("fork"), _collect_seldom) as pool:
        names = list(guards.GUARDS) if options.guards else []
        for name, seed in zip(names, pool.map(guards.catch, names), strict=True):
            caught[name] = seed
            print(
                f"without '{name}': {'NOT CAUGHT' if seed is None else f'seed {seed} fails'}", file=sys.stderr
            )
        for seeds, batch in zip(batches, pool.map(play, batches), strict=True):
            tally.add(batch)
            for violation in batch.violations:
                print("seed {seed}: {message}".format(**violation), file=sys.stderr)
            if time.monotonic() - told >= PROGRESS_EVERY or seeds.stop == end:
                told = time.monotonic()
                print(f"seeds {first} to {seeds.stop - 1}: {tally}", file=sys.stderr)
    return {
        "schedules": tally.schedules,
        "distinct": tally.distinct,
        "first": first,
        "steps": tally.steps,
        "cpuSeconds": round(tally.cpu, 1),
        "faults": dict(sorted(tally.faults.items())),
        "outcomes": dict(sorted(tally.outcomes.items())),
        "guards": caught,
        "violations": tally.violations,
    }


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.sim", description=__doc__)
    parser.add_argument("--schedules", type=int, default=1000, metavar="N", help="how many (default: 1000)")
    parser.add_argument("--first", type=int, default=0, metavar="SEED", help="the first seed (default: 0)")
    parser.add_argument("--jobs", type=int, metavar="N", help="processes (default: one for each core)")
    parser.add_argument(
        "--guards", action="store_true", help="first show that each guard's removal is noticed"
    )
    parser.add_argument("--report", type=Path, metavar="FILE", help="write the report there too")
    parser.add_argument("--trace", type=int, metavar="SEED", help="run that one alone, and tell what happens")
    parser.add_argument("--without", choices=guards.GUARDS, metavar="GUARD", help="with --trace: remove it")
    options = parser.parse_args(arguments)
    if options.trace is not None:
        schedule.forget()
        with mock.patch.object(*guards.GUARDS[options.without][0]) if options.without else nullcontext():
            kept = replay(options.trace)
        schedule.forget()
        return 0 if kept else 1
    report = _run(options)
    text = json.dumps(report, indent=2)
    print(text)
    if options.report:
        options.report.parent.mkdir(parents=True, exist_ok=True)
        options.report.write_text(f"{text}\n")
    return 1 if report["violations"] or None in report["guards"].values() else 0


if __name__ == "__main__":
    sys.exit(main())
