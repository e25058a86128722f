"""The virtual machine's disk images: making them from a host's files, and reading them while it is off."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .. import network
from ..base import CommandError, run
from ..rootfs import rootfs

# By mount point, in the order of init.sh. On one ext4, any fsync commits every rename before it, so the two
# directories that the agent writes to each have their own.
DISKS = {"/": "root.img", "/usr/local/bin": "bin.img", "/var/lib/k0s-agent": "state.img"}

_MAKE = """
mount -t overlay -o "userxattr,lowerdir=upper:$1" overlay root
mount --bind data root/var/lib/k0s
mkdir -m 700 state
make() { mke2fs -q -t ext4 -J size=16 -E lazy_itable_init=0 -d "$@"; }
make root/usr/local/bin bin.img -N 1024 4G
make state state.img -N 1024 1G
mount -t tmpfs empty root/usr/local/bin
make root root.img -N 100000 8G
"""


def make(directory: Path) -> None:
    """From the same layers as another host has. In the lab's user namespace, their owner is root."""
    run(*network.as_lab_root("unshare", "--mount", "sh", "-ec", _MAKE, "-", rootfs()), cwd=directory)


@contextlib.contextmanager
def unpacked(image: Path) -> Iterator[Path]:
    """A directory with the files that the next boot will find. The image is not changed."""
    with tempfile.TemporaryDirectory() as folder:
        copy, files = Path(folder, "copy.img"), Path(folder, "files")
        files.mkdir()
        run("cp", "--sparse=always", image, copy)
        try:
            run("e2fsck", "-y", "-E", "journal_only", copy)
        except CommandError as error:
            # 1 means that it has changed something.
            if error.returncode != 1:
                raise
        run("debugfs", "-R", f"rdump / {files}", copy)
        yield files
