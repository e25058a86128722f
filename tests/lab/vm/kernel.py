"""Debian's kernel, and an initramfs that mounts the virtual machine's disks."""

import lzma
import re
import shutil
from pathlib import Path

from ..base import CACHE, HERE, run
from ..cache import cached, digest, public_directory
from ..rootfs import SUITE, bootstrap, rootfs

_PACKAGE = "linux-image-amd64"
# ext4 asks for its checksum by name, so no module names it as a dependency. The last two are for pods.
_MODULES = (
    *("virtio_pci", "virtio_blk", "virtio_net", "crc32c_generic", "ext4", "9pnet_virtio", "9p"),
    *("bridge", "veth"),
)


def boot_files() -> Path:
    """A directory with `vmlinuz` and `initramfs`."""
    init = (HERE / "vm/init.sh").read_text()

    def build(path: Path) -> None:
        shutil.copyfile(next(_package().glob("vmlinuz-*")), path / "vmlinuz")
        tree, busybox = path / "tree", rootfs() / "usr/bin/busybox"
        public_directory(tree / "modules")
        shutil.copy(busybox, tree)
        (tree / "init").write_text(init)
        (tree / "init").chmod(0o755)
        for number, (name, code) in enumerate(_in_load_order().items()):
            (tree / f"modules/{number:02}-{name}.ko").write_bytes(code)
        run("sh", "-ec", 'find . | "$0" cpio -o -H newc >../initramfs', busybox, cwd=tree)
        shutil.rmtree(tree)
        for file in path.iterdir():
            file.chmod(0o644)

    return cached(CACHE / f"vm-boot-{digest(_package().name, init, *_MODULES)}", build)


def _package() -> Path:
    def build(path: Path) -> None:
        root = path / "root"
        bootstrap(root, "extract", [_PACKAGE])
        for part in (*root.glob("boot/vmlinuz-*"), root / "usr/lib/modules"):
            shutil.move(part, path)
        shutil.rmtree(root)

    return cached(CACHE / f"vm-kernel-{digest(SUITE, _PACKAGE)}", build, "fetching Debian's kernel (once)")


def _in_load_order() -> dict[str, bytes]:
    """Unpacked here, since that is slow under emulation. A module with no file is built in."""
    files = {_plain(path.name.removesuffix(".ko.xz")): path for path in _package().rglob("*.ko.xz")}
    ordered: dict[str, bytes] = {}

    def add(name: str) -> None:
        if name in files and name not in ordered:
            code = lzma.decompress(files[name].read_bytes())
            for needed in re.findall(rb"\0depends=([\w,-]*)\0", code)[0].decode().split(","):
                add(_plain(needed))
            ordered[name] = code

    for name in _MODULES:
        add(name)
    return ordered


def _plain(module: str) -> str:
    return module.replace("-", "_")
