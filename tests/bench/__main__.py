"""Measures the agent, prints a table, and writes build/bench.json with the raw samples beside it."""

import argparse
import json
import os
import sys
import time
import timeit
import traceback
from pathlib import Path

from agent.k0s.version import Version
from tests.bench import figures, hosts, peers, scale, traffic
from tests.e2e import kit
from tests.lab.base import ARCH, CHECKOUT, say

BUILD = CHECKOUT / "build"
SAMPLES = BUILD / "bench-samples.json"
# Each yields the name of a sample, and its value.
PARTS = {
    "hosts": hosts.measure,
    "peers": peers.measure,
    "traffic": traffic.measure,
    "scale": scale.measure,
    "shapes": scale.measure_shapes,
    "large": scale.measure_large,
}


def _options():
    parser = argparse.ArgumentParser(prog="python -m tests.bench", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; keeps the last samples of the others")
    add("--samples", type=int, default=3, metavar="N", help="of each long measurement (default: 3)")
    add("--k0s", type=Path, default=os.environ.get("K0S") or None, metavar="DIR", help="real k0s releases")
    add("--k0sctl", type=Path, default=os.environ.get("K0SCTL") or None, metavar="FILE")
    add(
        "--tool",
        action="append",
        choices=("agent", "autopilot", "k0sctl", "script"),
        help="of the peers and traffic",
    )
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"no part is named {min(unknown)}")
    if options.samples < 1:
        parser.error("--samples must be at least 1")
    if options.k0sctl and not (options.k0s and os.access(options.k0sctl, os.X_OK)):
        parser.error("K0SCTL must name an executable, and needs K0S too")
    options.old, options.new = kit.OLD, kit.NEW
    if options.k0s:
        names = (path.name[4 : -len(ARCH) - 1] for path in options.k0s.glob(f"k0s-v*-{ARCH}"))
        found = sorted(filter(None, map(Version.of, names)))
        if len(found) < 2:
            parser.error(f"{options.k0s} must hold two releases, named like k0s-{kit.NEW}-{ARCH}")
        options.old, options.new = map(str, found[-2:])
    return options


def _save(samples):
    SAMPLES.write_text(json.dumps(samples, indent=1) + "\n")
    (BUILD / "bench.json").write_text(json.dumps(figures.values(samples), indent=1) + "\n")


def _gauged(part, options):
    """A part's samples, and between them the time of a fixed loop, which shows whether the machine kept its speed."""
    due = 0
    for sample in PARTS[part](options):
        yield sample
        if time.monotonic() > due:
            yield f"loop_s_{part}", timeit.timeit("sum(range(10**7))", timer=time.thread_time, number=1)
            due = time.monotonic() + 60


def main():
    options = _options()
    BUILD.mkdir(exist_ok=True)
    samples = json.loads(SAMPLES.read_text()) if options.parts and SAMPLES.exists() else {}
    _save(samples)
    failed = []
    for part in options.parts or PARTS:
        fresh = {}
        try:
            for name, value in _gauged(part, options):
                say(f"{name}: {value:.4g}")
                fresh.setdefault(name, []).append(value)
                samples |= fresh
                _save(samples)
        except Exception:
            # The whole run takes hours, so the other parts go on.
            traceback.print_exc()
            failed.append(part)
    print(f"{options.old} to {options.new}, {'real k0s' if options.k0s else 'the stand-in'}.")
    print(figures.table(samples))
    return f"These parts failed, and lack samples: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
