"""Runs the long fault tests, whole or in parts, and sums their results up in build/faults.json."""

import argparse
import itertools
import json
import subprocess
import sys
import time
from multiprocessing.pool import ThreadPool
from pathlib import Path

from tests.faults import results
from tests.faults.steps import INITS, KINDS, ROLES, STATES, steps_of
from tests.faults.sweep import Lane, sweep
from tests.lab.base import CHECKOUT, say
from tests.lab.cluster import Lab

BUILD = CHECKOUT / "build"


def run_sweep(options):
    done = results.latest(options.results, "sweep") if options.resume else {}

    def run_lane(number, lane):
        def record(cut):
            results.append(options.results, "sweep", f"{lane}-{cut['step']}", cut)

        steps = [step for step in steps_of(lane.role) if step in options.step]
        steps = [step for step in steps if not done.get(f"{lane}-{step}", {}).get("recovered")]
        try:
            if steps:
                sweep(lane, number, steps, record)
        except Exception as error:
            say(f"{lane} FAILED: {error}")
            return False
        return True

    # The longest first.
    chosen = itertools.product(sorted(options.kind, reverse=True), options.role, options.init)
    lanes = [Lane(role, init, kind) for kind, role, init in chosen]
    # Its threads do not hold up an exit on Ctrl-C.
    with Lab.empty(), ThreadPool(options.lanes) as pool:
        return all(pool.starmap(run_lane, enumerate(lanes, 1), chunksize=1))


PARTS = {"sweep": run_sweep}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults", description=__doc__)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--results", type=Path, default=BUILD / "faults.jsonl", metavar="FILE")
    parser.add_argument("--resume", action="store_true", help="leave out what has passed already")
    for name, choices in (("role", ROLES), ("init", INITS), ("kind", KINDS), ("step", tuple(STATES))):
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=choices)
    parser.add_argument("--lanes", type=int, default=4, metavar="N")
    options = parser.parse_args()
    return int(not run_sweep(options))


if __name__ == "__main__":
    sys.exit(main())
