"""The command line that both simulations share: options, a pool of processes, progress and the report."""

import argparse
import gc
import json
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from multiprocessing import get_context
from pathlib import Path

from tests.sim.violation import Violation

PROGRESS_EVERY = 20


@dataclass
class BaseTally:
    """What a batch of seeds came to. A simulation adds its own counts, and `report` and `__str__` to tell them."""

    cpu: float = 0.0
    violations: list = field(default_factory=list)

    def add(self, other):
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)

    def note_failure(self, seed, error):
        # In the product any exception would end the loop, so a crash counts as a violation too.
        message = str(error) if isinstance(error, Violation) else f"crash: {error!r}"
        self.violations.append({"seed": seed, "message": message})


def describe_failure(error):
    """The last line of a trace that ends badly."""
    return (
        f"VIOLATION {error}" if isinstance(error, Violation) else "".join(traceback.format_exception(error))
    )


def parser_for(module, description, unit, default, guards):
    """`unit` is the simulation's word for what one seed plays, in the plural."""
    parser = argparse.ArgumentParser(prog=f"python -m {module}", description=description)
    add = parser.add_argument
    add(
        f"--{unit}",
        dest="count",
        type=int,
        default=default,
        metavar="N",
        help=f"how many (default: {default})",
    )
    add("--first", type=int, default=0, metavar="SEED", help="the first seed (default: 0)")
    add("--jobs", type=int, metavar="N", help="processes (default: one for each core)")
    add("--guards", action="store_true", help="first show that each guard's removal is noticed")
    add("--report", type=Path, metavar="FILE", help="write the report there too")
    add("--trace", type=int, metavar="SEED", help="play that seed alone, and tell what happens")
    add("--without", choices=guards.GUARDS, metavar="GUARD", help="with --trace: remove that guard")
    return parser


def run(options, guards, play, tally, batch_size):
    """Plays the seeds that the options name, prints the report, and returns the exit status.

    `play` takes a range of seeds and returns their tally. A range never spans a multiple of `batch_size`.
    """
    first, end = options.first, options.first + options.count
    starts = range(first - first % batch_size, end, batch_size)
    batches = [range(max(start, first), min(start + batch_size, end)) for start in starts]
    caught, told = {}, time.monotonic()
    with ProcessPoolExecutor(options.jobs, get_context("fork"), _collect_seldom) as pool:
        names = list(guards.GUARDS) if options.guards else []
        for name, seed in zip(names, pool.map(guards.catch, names), strict=True):
            caught[name] = seed
            _tell(f"without '{name}': {'NOT CAUGHT' if seed is None else f'seed {seed} fails'}")
        for seeds, result in zip(batches, pool.map(play, batches), strict=True):
            tally.add(result)
            for violation in result.violations:
                _tell("seed {seed}: {message}".format(**violation))
            if time.monotonic() - told >= PROGRESS_EVERY or seeds.stop == end:
                told = time.monotonic()
                _tell(f"seeds {first} to {seeds.stop - 1}: {tally}")
    shared = {"cpuSeconds": round(tally.cpu, 1), "guards": caught, "violations": tally.violations}
    text = json.dumps({"first": first, **tally.report(), **shared}, indent=2)
    print(text)
    if options.report:
        options.report.parent.mkdir(parents=True, exist_ok=True)
        options.report.write_text(f"{text}\n")
    return 1 if tally.violations or None in caught.values() else 0


def _tell(progress):
    print(progress, file=sys.stderr)


def _collect_seldom():
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
