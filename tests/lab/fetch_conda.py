"""fetch_conda.py DIR SPEC...: unpack conda-forge packages into DIR/prefix. Runs in the lab's venv."""

import asyncio
import os
import sys
from pathlib import Path

import rattler


async def fetch(work: Path, specs: list[str]) -> None:
    gateway = rattler.Gateway(cache_dir=work.parent / "repodata")
    records = []
    for spec in specs:
        # Without dependencies: these programs need only a C library, and the hosts have one.
        found = await gateway.query(["conda-forge"], [rattler.Subdir.current()], [spec], recursive=False)
        builds = [record for source in found for record in source]
        if not builds:
            sys.exit(f"conda-forge has no {spec} for this architecture")
        records.append(max(builds, key=lambda record: (record.build_number, record.file_name)))
    await rattler.install(records, work / "prefix", cache_dir=work / "packages", show_progress=False)


if __name__ == "__main__":
    asyncio.run(fetch(Path(sys.argv[1]), sys.argv[2:]))
    # rattler's worker threads can crash an interpreter that is shutting down.
    os._exit(0)
