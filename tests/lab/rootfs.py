"""The Debian 13 root file system that all hosts share, with both systemd and OpenRC in it."""

import os
import re
import stat
from collections.abc import Iterable
from pathlib import Path

from .base import CACHE, MOUNT, ROOT_ID, SHARE, SYSTEM_PATH, LabError, run
from .cache import apt_install, cached, digest, prepare_machine

SUITE = "trixie"
PYTHON = "python3.13"
PACKAGES = (
    "busybox-static",
    "conntrack",
    "containerd",
    "containernetworking-plugins",
    "curl",
    "etcd-client",
    "etcd-server",
    "iproute2",
    "iptables",
    f"lib{PYTHON}",
    "mount",
    "openrc",
    "openssh-server",
    "openssl",
    "passwd",
    "procps",
    "python3",
    "python3-cryptography",
    "python3-pip-whl",
    "python3-systemd",
    "python3-yaml",
    "runc",
    "systemd",
)


def rootfs() -> Path:
    path = CACHE / f"rootfs-{digest(SUITE, *PACKAGES)}"
    return cached(path, _build, "building the hosts' root file system (once, a minute or two)") / "root"


def package_version(name: str) -> str:
    """The upstream version of a package that the hosts have."""
    status = (rootfs() / "var/lib/dpkg/status").read_text()
    found = re.search(rf"^Package: {name}\n(?:.+\n)*?Version: (?:\d+:)?([\d.]+)", status, re.MULTILINE)
    if not found:
        raise LabError(f"the hosts' root file system has no package {name}")
    return found[1]


def on_machine(program: str, root: Path | None = None) -> list[str]:
    """A command that runs one of the hosts' programs outside any host, with its own libraries."""
    root = root or rootfs()
    libraries = next(root.glob("usr/lib/*-linux-gnu"))
    return [str(next(libraries.glob("ld-linux*"))), "--library-path", str(libraries), str(root / program)]


def run_inside(script: str) -> str:
    """Run a build step with the hosts' programs and no network. It can write only under SHARE."""
    enter = (
        'mount --bind -o ro "$1" "$1"; mount --bind "$2" "$1$3"; mount -t tmpfs tmp "$1/tmp"; '
        'mount --rbind /dev "$1/dev"; exec chroot "$1" env -i PATH="$4" sh -ec "$5"'
    )
    return run("unshare", "-mn", "sh", "-ec", enter, "-", rootfs(), SHARE, MOUNT, SYSTEM_PATH, script)


def bootstrap(root: Path, variant: str, packages: Iterable[str], *options: str) -> None:
    """Put Debian packages into a new directory, from the mirror and through the proxies that apt uses."""
    prepare_machine()
    # Debian 12's keyring knows the keys of Debian 13 only in its later updates.
    apt_install("debian-archive-keyring")
    proxies = [line for line in run("apt-config", "dump").splitlines() if "::proxy" in line.lower()]
    run(
        "mmdebstrap",
        "--mode=root",
        f"--variant={variant}",
        f"--include={','.join(packages)}",
        "--keyring=/usr/share/keyrings/debian-archive-keyring.gpg",
        *options,
        *(f"--aptopt={line}" for line in proxies),
        SUITE,
        root,
        f"deb {_mirror()} {SUITE} main",
    )


def _build(path: Path) -> None:
    root = path / "root"
    bootstrap(
        root, "apt", PACKAGES, *(f"--dpkgopt=path-exclude=/usr/share/{each}/*" for each in ("man", "locale"))
    )
    _quieten(root)
    (root / MOUNT.relative_to("/")).mkdir()
    _shift_owners(root)


def _mirror() -> str:
    sources = run("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()
    if not sources:
        raise LabError("apt has no Debian mirror configured; the lab needs Debian 12 or 13")
    source = sources[0]
    # Debian's cloud images name a file that lists the mirrors.
    if source.startswith("mirror+file:"):
        listed = Path("/" + source.removeprefix("mirror+file:").strip("/")).read_text()
        return re.findall(r"^\w+://\S+", listed, re.MULTILINE)[0]
    return source


def _quieten(root: Path) -> None:
    """Start no packaged service: k0s runs etcd and containerd itself, and the rest want hardware."""
    script = """
        rm -rf etc/systemd/system/*.wants etc/rc?.d/* etc/runlevels/*/* etc/apt/apt.conf.d/99mmdebstrap
        rm -f usr/lib/systemd/system/etcd.service usr/lib/systemd/system/containerd.service
        rm -f etc/resolv.conf etc/hostname etc/machine-id etc/cni/net.d/*
        find etc/init.d -mindepth 1 ! -name cgroups -delete
    """
    run("sh", "-ec", script, cwd=root)


def _shift_owners(root: Path) -> None:
    for path in [root, *(Path(top, name) for top, dirs, files in os.walk(root) for name in dirs + files)]:
        status = path.lstat()
        if status.st_uid < ROOT_ID:  # A hard link comes by twice.
            os.lchown(path, status.st_uid + ROOT_ID, status.st_gid + ROOT_ID)
            if not stat.S_ISLNK(status.st_mode):
                path.chmod(stat.S_IMODE(status.st_mode))  # chown clears the setuid bit.
