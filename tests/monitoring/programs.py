"""Prometheus and promtool from Debian 13, fetched once into the lab's cache."""

import subprocess
import tempfile
from pathlib import Path

from tests.lab.base import CACHE, run
from tests.lab.cache import apt_install, cached, prepare_machine
from tests.lab.rootfs import SUITE, _mirror

_PROGRAMS = ("prometheus", "promtool")


def program(name: str) -> Path:
    return cached(CACHE / f"prometheus-{SUITE}", _fetch, "fetching Prometheus (once)") / name


def promtool(*args: object, input: str = "") -> subprocess.CompletedProcess[str]:
    command = [str(word) for word in (program("promtool"), *args)]
    return subprocess.run(command, input=input, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def _fetch(path: Path) -> None:
    prepare_machine()
    apt_install("debian-archive-keyring")
    proxies = [line for line in run("apt-config", "dump").splitlines() if "::proxy" in line.lower()]
    # Only unpacked: the package would start a service, and these programs need no more than a C library.
    with tempfile.TemporaryDirectory(dir=CACHE) as work:
        run(
            "mmdebstrap",
            "--mode=root",
            "--variant=extract",
            f"--include={','.join(_PROGRAMS)}",
            "--keyring=/usr/share/keyrings/debian-archive-keyring.gpg",
            *(f"--aptopt={line}" for line in proxies),
            SUITE,
            Path(work, "root"),
            f"deb {_mirror()} {SUITE} main",
        )
        for name in _PROGRAMS:
            Path(work, "root/usr/bin", name).rename(path / name)
