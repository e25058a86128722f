"""Builds the wheel, and a deb, an rpm and a tarball that carry their own Python, into dist/.

It runs on Debian, for either architecture, and installs the programs that it lacks.
"""

import argparse
import shutil
import sys
from pathlib import Path

from builder import formats, tree
from builder.runtime import NOTICES
from builder.tools import (
    ARCHITECTURES,
    CHECKOUT,
    NATIVE,
    WORK,
    BuildError,
    prepare_machine,
    say,
    write_checksums,
)

LARGEST = 40_000_000


def build(arch: str, dist: Path) -> None:
    prepare_machine(arch)
    work = WORK / arch
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir(parents=True)
    dist.mkdir(parents=True, exist_ok=True)

    wheel = tree.wheel(work)
    version = wheel.name.split("-")[1]
    bundle = tree.bundle(work, wheel, arch)
    shutil.copy(wheel, dist)
    shutil.copy(bundle / NOTICES, dist / f"k0s-agent-{version}-linux-{arch}.licenses.txt")
    for pack in (formats.deb, formats.rpm, formats.tarball):
        package = pack(bundle, version, arch, dist)
        size = package.stat().st_size
        say(f"{package.name}: {size / 1e6:.1f} MB")
        if size >= LARGEST:
            raise BuildError(f"{package} is over {LARGEST // 10**6} MB; trim builder/runtime.py's tree")
    write_checksums(dist)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", choices=ARCHITECTURES, default=NATIVE, help="default: this machine's")
    try:
        build(parser.parse_args().arch, CHECKOUT / "dist")
    except BuildError as error:
        sys.exit(f"packages: {error}")
