"""Reads conda-forge. Runs in the lab's venv.

fetch_conda.py DIR SPEC...: unpack these packages into DIR/prefix.
fetch_conda.py DIR --versions PACKAGE...: print the versions in which it has all of these.
"""

import asyncio
import os
import sys
from pathlib import Path

import rattler


async def builds_of(gateway: rattler.Gateway, spec: str) -> list[rattler.RepoDataRecord]:
    # Without dependencies: these programs need only a C library, and the hosts have one.
    found = await gateway.query(["conda-forge"], [rattler.Subdir.current()], [spec], recursive=False)
    return [record for source in found for record in source]


async def main(work: Path, specs: list[str]) -> None:
    gateway = rattler.Gateway(cache_dir=work.parent / "repodata")
    if specs[0] == "--versions":
        each = [{str(record.version) for record in await builds_of(gateway, name)} for name in specs[1:]]
        print(*sorted(set.intersection(*each)), flush=True)
        return
    records = []
    for spec in specs:
        if not (builds := await builds_of(gateway, spec)):
            sys.exit(f"conda-forge has no {spec} for this architecture")
        records.append(max(builds, key=lambda each: (each.version, each.build_number, each.file_name)))
    await rattler.install(records, work / "prefix", cache_dir=work / "packages", show_progress=False)


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]), sys.argv[2:]))
    # rattler's worker threads can crash an interpreter that is shutting down.
    os._exit(0)
