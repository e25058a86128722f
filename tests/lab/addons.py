"""Debian packages that only a few tests need, and that are copied onto a running host."""

from pathlib import Path

from .base import ARCH, SHARE, on_host
from .cache import cached, digest
from .rootfs import SUITE, bootstrap


def files(*packages: str) -> Path:
    """A root directory with the files of these packages, and of what they depend on."""

    def build(path: Path) -> None:
        architectures = dict.fromkeys([ARCH, *(name.partition(":")[2] or ARCH for name in packages)])
        options = ("--skip=output/dev", f"--architectures={','.join(architectures)}")
        bootstrap(path / "root", "extract", packages, *options)

    folder = cached(SHARE / f"addon-{digest(SUITE, *packages)}", build, f"fetching {', '.join(packages)}")
    return folder / "root"


def unpacking(*packages: str) -> tuple[str, ...]:
    """The command that adds the files of these packages, and of what they depend on, to a host.

    It replaces none of the host's own files, and runs none of the packages' scripts. A name may end in `:arm64`.
    """
    root = on_host(files(*packages))
    return (
        "sh",
        "-ec",
        f"tar -C {root} --ignore-failed-read -c etc usr | tar -C / -x --no-same-owner --skip-old-files",
    )
