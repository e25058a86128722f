"""Measures the agent, prints a table, and writes build/bench.json with the raw samples beside it."""

import argparse
import contextlib
import json
import os
import sys
import time
import timeit
import traceback
from datetime import UTC, datetime
from pathlib import Path

from agent.k0s.version import Version
from tests.bench import commands, figures, hosts, operations, peers, pods, records, scale, tools
from tests.e2e import kit
from tests.lab.base import ARCH, CHECKOUT, run, say

BUILD = CHECKOUT / "build"
LOG = BUILD / "bench-samples.jsonl"
# Each yields its Measurements, in the order in which they are to be taken.
PARTS = {
    "pods": pods.plan,
    "widening": scale.plan_widening,
    "commands": commands.plan,
    "peers": peers.plan,
    "hosts": hosts.plan,
    "scale": scale.plan,
    "operations": operations.plan,
    "fleet": operations.plan_fleet,
    "shapes": scale.plan_shapes,
    "large": scale.plan_large,
}


def _parser():
    parser = argparse.ArgumentParser(prog="python -m tests.bench", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; keeps the last samples of the others")
    add("--samples", type=int, default=3, metavar="N", help="of each long measurement (default: 3)")
    add("--k0s", type=Path, default=os.environ.get("K0S") or None, metavar="DIR", help="real k0s releases")
    add("--k0sctl", type=Path, default=os.environ.get("K0SCTL") or None, metavar="FILE")
    add("--tool", action="append", choices=tools.TOOLS, help="of pods and peers (default: all that can run)")
    for role, count in (("controllers", pods.CONTROLLERS), ("workers", pods.WORKERS)):
        add(
            f"--{role}",
            type=int,
            default=count,
            metavar="N",
            help=f"of pods and operations (default: {count})",
        )
    add("--resume", action="store_true", help="go on with the last run, and take only what it lacks")
    return parser


def _options():
    parser = _parser()
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"no part is named {min(unknown)}")
    if options.samples < 1 or options.controllers < 1:
        parser.error("--samples and --controllers must be at least 1")
    if options.workers < 2:
        parser.error("--workers must be at least 2, so that a drained pod has somewhere to go")
    if options.k0sctl and not (options.k0s and os.access(options.k0sctl, os.X_OK)):
        parser.error("K0SCTL must name an executable, and needs K0S too")
    if unable := set(options.tool or ()) - tools.able(options):
        parser.error(f"{min(unable)} cannot run: Autopilot needs K0S, and k0sctl needs K0SCTL too")
    options.releases = _releases(options.k0s)
    if len(options.releases) < 2:
        parser.error(f"{options.k0s} must hold two releases, named like k0s-{kit.NEW}-{ARCH}")
    options.old, options.new = map(str, options.releases[-2:]) if options.k0s else (kit.OLD, kit.NEW)
    return options


def _releases(folder):
    """Oldest first. The stand-in can be any release, so it is given a minor and a patch to go up."""
    if folder:
        names = [path.name[4 : -len(ARCH) - 1] for path in folder.glob(f"k0s-v*-{ARCH}")]
    else:
        names = [kit.OLD, kit.NEW, f"{kit.NEW.rpartition('.')[0]}.1"]
    return sorted(filter(None, map(Version.of, names)))


def _gauged(part, measurement):
    """Its samples, and between them the time of a fixed loop, which shows whether the machine kept its speed."""
    due = 0
    for sample in measurement.take():
        yield sample
        if time.monotonic() > due:
            yield f"loop_s_{part}", timeit.timeit("sum(range(10**7))", timer=time.thread_time, number=1)
            due = time.monotonic() + 60


def _take(measurement, record):
    try:
        for name, value in _gauged(record.part, measurement):
            say(f"{name}: {value:.4g}")
            record.samples.setdefault(name, []).append(value)
    except Exception as error:
        # The whole run takes hours, so the other measurements go on.
        traceback.print_exc()
        record.error = repr(error)


def _measure(part, options, began):
    """Take what the run lacks of a part, and yield each record once it is saved."""
    with contextlib.closing(PARTS[part](options)) as plan:
        for each in plan:
            record = records.Record(began, _commit(), part, each.subject, each.round, each.setup)
            if not records.is_taken(record, records.read(LOG)):
                say(f"measuring {_named(record)}")
                _take(each, record)
                records.append(LOG, record)
                yield record


def _commit():
    """Each measurement builds the agent from the checkout as it is then."""
    git = ("git", "-c", f"safe.directory={CHECKOUT}")
    return run(*git, "describe", "--always", "--dirty", cwd=CHECKOUT).strip()


def _named(record):
    return f"{record.part}, {record.subject}, round {record.round}"


def _publish():
    """Write the figures, and return the samples and the setups that they come from."""
    current = records.current(records.read(LOG))
    samples, setups = records.samples_of(current), records.setups_of(current)
    (BUILD / "bench.json").write_text(
        json.dumps(figures.values(samples) | {"setup": setups}, indent=1) + "\n"
    )
    return samples, setups


def main():
    options = _options()
    BUILD.mkdir(exist_ok=True)
    earlier = records.read(LOG) if options.resume else []
    began = earlier[-1].run if earlier else f"{datetime.now(UTC):%FT%TZ}"
    failed = []
    for part in options.parts or PARTS:
        for record in _measure(part, options, began):
            _publish()
            if record.error:
                failed.append(_named(record))
    samples, setups = _publish()
    print(figures.table(samples), "", *figures.described(setups), sep="\n")
    return f"These failed, and --resume takes them again: {'; '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
