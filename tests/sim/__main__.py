"""Runs seeded schedules, and prints how many kept the promises."""

import argparse
import json
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.sim.promises import Violation
from tests.sim.schedule import Schedule


def play(seed, trace=lambda line: None):
    try:
        return Schedule(seed, trace).run() + Counter(schedules=1)
    except Violation as violation:
        print(f"seed {seed}: {violation}", file=sys.stderr)
        return Counter(schedules=1, violations=1)


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.sim", description=__doc__)
    parser.add_argument("--schedules", type=int, default=1000, metavar="N", help="how many (default: 1000)")
    parser.add_argument("--first", type=int, default=0, metavar="SEED", help="the first seed (default: 0)")
    parser.add_argument("--jobs", type=int, metavar="N", help="processes (default: one for each core)")
    parser.add_argument("--trace", type=int, metavar="SEED", help="run that one alone, and print its storm")
    options = parser.parse_args(arguments)
    counts = Counter(schedules=0, violations=0)
    if options.trace is not None:
        counts.update(play(options.trace, print))
    else:
        seeds = range(options.first, options.first + options.schedules)
        with ProcessPoolExecutor(options.jobs) as pool:
            for each in pool.map(play, seeds, chunksize=20):
                counts.update(each)
    print(json.dumps(counts))
    return 1 if counts["violations"] else 0


if __name__ == "__main__":
    sys.exit(main())
