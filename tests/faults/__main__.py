"""Runs the long fault tests, whole or in parts, and sums their results up in build/faults.json."""

import argparse
import itertools
import json
import os
import subprocess
import sys
import threading
from multiprocessing.pool import ThreadPool
from pathlib import Path

from tests.faults import results
from tests.faults.steps import INITS, KINDS, ROLES, steps_of
from tests.faults.sweep import Lane, sweep
from tests.lab.base import CHECKOUT, say
from tests.lab.cluster import Lab

BUILD = CHECKOUT / "build"


def run_sweep(options):
    done = results.latest(options.results, "sweep") if options.resume else {}
    over = threading.Event()

    def run_lane(number, lane):
        def record(cut):
            if not over.is_set():
                results.append(options.results, "sweep", f"{lane}-{cut['step']}", cut)

        steps = [step for step in steps_of(lane.role) if step in options.step]
        steps = [step for step in steps if not done.get(f"{lane}-{step}", {}).get("recovered")]
        try:
            if steps:
                sweep(lane, number, steps, record)
        except Exception as error:
            if not over.is_set():
                say(f"{lane} FAILED: {error}")
            return False
        return True

    # Power cuts take longest, so they go first.
    chosen = itertools.product(sorted(options.kind, reverse=True), options.role, options.init)
    lanes = [Lane(role, init, kind) for kind, role, init in chosen]
    # This pool's threads do not hold up an exit on Ctrl-C. What they see as the lab goes down is no result.
    with Lab.empty(), ThreadPool(options.lanes) as pool:
        try:
            return all(pool.starmap(run_lane, enumerate(lanes, 1), chunksize=1))
        finally:
            over.set()


def run_cluster(options):
    done = results.latest(options.results, "cluster") if options.resume else {}
    passed = [name for name, result in done.items() if result["passed"]]
    files = [path.relative_to(CHECKOUT) for path in Path(__file__).parent.glob("test_*.py")]
    left_out = [f"--deselect={file}::{name}" for file in files for name in passed]
    chosen = ("tests/faults", "-k", options.k or "test_", *left_out)
    status = _python("pytest", "-v", "--tb=short", *chosen, FAULTS_RESULTS=str(options.results))
    # 5 means that no test was left to run.
    return status == 0 or (status == 5 and bool(left_out))


def run_fuzz(options):
    passed = _python("tests.fuzz") == 0
    results.append(options.results, "fuzz", "fuzz", {"passed": passed})
    return passed


def run_sim(options):
    return _simulate(options, "sim", "tests.sim", "--schedules", options.schedules)


def run_scenarios(options):
    return _simulate(options, "scenarios", "tests.sim.product", "--scenarios", options.scenarios)


def _simulate(options, name, *command):
    report = BUILD / f"{name}.json"
    report.unlink(missing_ok=True)
    passed = _python(*command, "--guards", "--report", report) == 0
    found = json.loads(report.read_text()) if report.exists() else {}
    results.append(options.results, "sim", name, {**found, "passed": passed})
    return passed


def _python(module, *arguments, **env):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.call(command, cwd=CHECKOUT, env={**os.environ, **env})


PARTS = {
    "sweep": run_sweep,
    "cluster": run_cluster,
    "fuzz": run_fuzz,
    "sim": run_sim,
    "scenarios": run_scenarios,
}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}, or just sum (default: all, afresh)")
    add(
        "--results", type=Path, default=BUILD / "faults.jsonl", metavar="FILE", help="where results are added"
    )
    add("--resume", action="store_true", help="leave out the cuts and cluster tests that have passed")
    for name, choices in (
        ("role", ROLES),
        ("init", INITS),
        ("kind", KINDS),
        ("step", steps_of("controller")),
    ):
        listed = f"of the sweep: {', '.join(choices)}"
        add(f"--{name}", nargs="+", choices=choices, default=choices, metavar=name.upper(), help=listed)
    add("--lanes", type=int, default=4, metavar="N", help="hosts that are cut side by side (default: 4)")
    add("-k", metavar="EXPRESSION", help="the cluster tests to run, as for pytest")
    add("--schedules", type=int, default=1_000_000, metavar="N", help="to simulate (default: 1000000)")
    add("--scenarios", type=int, default=20_000, metavar="N", help="of the whole product (default: 20000)")
    options = parser.parse_args()
    if unknown := set(options.parts) - {*PARTS, "sum"}:
        parser.error(f"no part is named {min(unknown)}")
    options.results = options.results.resolve()
    BUILD.mkdir(exist_ok=True)
    if not options.parts and not options.resume:
        options.results.unlink(missing_ok=True)

    try:
        failed = [
            part for part, run in PARTS.items() if part in (options.parts or PARTS) and not run(options)
        ]
    finally:
        summary = results.summary(options.results)
        (BUILD / "faults.json").write_text(json.dumps(summary, indent=1) + "\n")
    print(results.in_words(summary))
    failed += summary["failed"]
    if failed:
        print(f"Failed: {', '.join(dict.fromkeys(failed))}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
