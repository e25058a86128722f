"""How long the commands that read a whole cluster take, on a simulated fleet that has had one run."""

import asyncio
import functools
import json

from tests.bench import scale
from tests.faults.outside import UPGRADES

SIZES = (10, 1000)


def plan(options):
    for size in SIZES:
        yield scale.measurement(size, scale.CURRENT, functools.partial(_measure, options.samples))


async def _measure(samples, runs):
    await runs.measured()
    spec = scale.release_spec(runs.next_build())
    (binary,) = spec["binaries"]
    source = (f"--{key}={value}" for key, value in binary.items())
    found = await _times(runs, samples, "dry_run", "upgrade", spec["version"], *source, "--dry-run")
    found += await _times(runs, samples, "history", "history")
    # A run that waits gives `why` something to explain.
    await runs.admin.must("PATCH", f"{UPGRADES}/k0s", {"spec": spec | {"paused": True}})
    async with asyncio.timeout(scale.PATIENCE):
        while json.loads(await runs.admin.must("GET", f"{UPGRADES}/k0s"))["status"]["phase"] != "Paused":
            await asyncio.sleep(0.5)
    found += await _times(runs, samples, "status_cluster", "status", "--cluster")
    return found + await _times(runs, samples, "why", "why")


async def _times(runs, samples, name, *words):
    found = []
    for _ in range(samples):
        seconds, cpu_seconds = await runs.agentctl(*words)
        found += [(f"{name}_s_{runs.size}", seconds), (f"{name}_cpu_s_{runs.size}", cpu_seconds)]
    return found
