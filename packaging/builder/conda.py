"""conda.py DIR SUBDIR PREFIX SPEC...: put conda-forge packages in DIR/prefix, and list them as JSON.

It runs in the build's own venv. Only the named packages are installed, and not what they depend on.
"""

import asyncio
import json
import os
import sys
from pathlib import Path

import rattler


async def fetch(folder: Path, subdir: str, prefix: str, specs: list[str]) -> list[dict[str, str]]:
    gateway = rattler.Gateway(cache_dir=folder.parent / "repodata")
    records = []
    for spec in specs:
        found = await gateway.query(["conda-forge"], [subdir], [spec], recursive=False)
        # Some builds of SQLite need ICU, which is larger than all the rest.
        builds = [each for source in found for each in source if "icu" not in " ".join(each.depends).split()]
        if not builds:
            sys.exit(f"conda-forge has no {spec} for {subdir}")
        records.append(max(builds, key=lambda record: (record.build_number, record.file_name)))
    await rattler.install(
        records,
        folder / "prefix",
        cache_dir=folder / "packages",
        platform=rattler.Subdir(subdir),
        # OpenSSL loads its config and modules from here, so it must be a place that only root can write.
        alternative_target_prefix=prefix,
        show_progress=False,
    )
    return [
        {
            "name": record.name.normalized,
            "version": str(record.version),
            "licence": record.license,
            "texts": f"packages/{record.name.normalized}-{record.version}-{record.build}/info/licenses",
        }
        for record in records
    ]


if __name__ == "__main__":
    folder, subdir, prefix, *specs = sys.argv[1:]
    print(json.dumps(asyncio.run(fetch(Path(folder), subdir, prefix, specs))), flush=True)
    # rattler's worker threads can crash an interpreter that is shutting down.
    os._exit(0)
