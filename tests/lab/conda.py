"""Programs from conda-forge. Which versions it has changes from day to day."""

import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

from .base import CACHE, HERE, LabError, run
from .cache import tools_python


def versions(*packages: str) -> list[str]:
    """Those in which it has all the packages today."""
    with tempfile.TemporaryDirectory(dir=CACHE) as work:
        return run(tools_python(), "-I", HERE / "fetch_conda.py", work, "--versions", *packages).split()


def fetch(specs: Iterable[str], programs: Iterable[str], into: Path) -> None:
    with tempfile.TemporaryDirectory(dir=CACHE) as work:
        run(tools_python(), "-I", HERE / "fetch_conda.py", work, *specs)
        for name in programs:
            Path(work, "prefix/bin", name).rename(into / name).chmod(0o755)


def numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


def closest(wanted: str, offered: Iterable[str]) -> str:
    """The closest patch of the same minor, or else the last release of an earlier one."""
    goal = numbers(wanted)
    releases = sorted(numbers(each) for each in offered if re.fullmatch(r"\d+\.\d+\.\d+", each))
    if same := [each for each in releases if each[:2] == goal[:2]]:
        found = min(same, key=lambda each: abs(each[2] - goal[2]))
    elif earlier := [each for each in releases if each < goal]:
        found = earlier[-1]
    else:
        raise LabError(f"conda-forge has no Kubernetes {wanted} for this architecture, and no earlier one")
    return ".".join(map(str, found))
