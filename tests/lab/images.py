"""The images of the tests' own pods, which every host has from a bundle: the hosts' static busybox."""

import functools
from pathlib import Path

from . import oci
from .base import HERE, SHARE, run
from .cache import cached, digest_of_files
from .rootfs import rootfs

PAUSE = "lab/pause:1"
BUSYBOX = "lab/busybox:1"
# A first process ignores SIGTERM unless it asks for it, and a drain would wait out the grace period.
_IDLE = ["/bin/sh", "-c", "trap 'exit 0' TERM INT; sleep 2147483647 & wait"]


def bundle() -> Path:
    def build(path: Path) -> None:
        (path / "lab.tar").write_bytes(archive(PAUSE, BUSYBOX))

    return cached(SHARE / "images" / digest_of_files(Path(__file__), HERE / "oci.py"), build) / "lab.tar"


@functools.cache
def archive(*names: str) -> bytes:
    """An OCI archive with a busybox under each name, each with a digest of its own."""
    return oci.archive({name: busybox(name) for name in names})


def busybox(name: str) -> oci.Image:
    return oci.image(name, [busybox_layer()], Cmd=_IDLE)


@functools.cache
def busybox_layer() -> oci.Blob:
    program = rootfs() / "usr/bin/busybox"
    links = {f"bin/{name}": "busybox" for name in run(program, "--list").split() if name != "busybox"}
    return oci.layer({"bin/busybox": program, "www/index.html": b"ok\n", "tmp/.keep": b""}, links)
