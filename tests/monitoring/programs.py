"""Prometheus and promtool from Debian 13, fetched once into the lab's cache."""

import subprocess
import tempfile
from pathlib import Path

from tests.lab.base import CACHE
from tests.lab.cache import cached, prepare_machine
from tests.lab.rootfs import SUITE, bootstrap

_PROGRAMS = ("prometheus", "promtool")


def program(name: str) -> Path:
    return cached(CACHE / f"prometheus-{SUITE}", _fetch, "fetching Prometheus (once)") / name


def promtool(*args: object, input: str = "") -> subprocess.CompletedProcess[str]:
    command = [str(word) for word in (program("promtool"), *args)]
    return subprocess.run(command, input=input, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def _fetch(path: Path) -> None:
    prepare_machine()
    # Only unpacked: the package would start a service, and these programs need no more than a C library.
    with tempfile.TemporaryDirectory(dir=CACHE) as work:
        bootstrap(Path(work, "root"), "extract", _PROGRAMS)
        for name in _PROGRAMS:
            Path(work, "root/usr/bin", name).rename(path / name)
