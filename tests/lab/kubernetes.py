"""Kubernetes programs from conda-forge, fetched when a version is first asked for."""

import mmap
import re
import shutil
from pathlib import Path

from . import conda
from .base import CACHE, SHARE, LabError
from .cache import cached

MINORS = tuple(f"1.{minor}" for minor in range(29, 38))
SERVERS = ("kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet")
_PACKAGES = ("kubernetes-server", "kubernetes-node", "kubernetes-client")


def upstream(k0s_version: str) -> str:
    """`1.33.4`, of `v1.33.4+k0s.0`."""
    if not (parsed := re.fullmatch(r"v(\d+\.\d+\.\d+)(-[\w.]+)?\+k0s\.\d+", k0s_version)):
        raise LabError(f"{k0s_version!r} is not a k0s version; write it like v1.33.4+k0s.0")
    return parsed[1]


def nearest(k0s_version: str) -> str | None:
    """The version that the lab's Kubernetes for a k0s release reports. It is always of the same minor."""
    wanted = upstream(k0s_version)
    if _minor(wanted) not in MINORS:
        return None
    source = _source(wanted)
    if _minor(source) == _minor(wanted):
        return source
    # It replaces the source's version inside the programs, so it must be just as long.
    width = len(source) - len(_minor(wanted)) - 1
    patch = max(min(conda.numbers(wanted)[2], 10**width - 1), 10 ** (width - 1) * (width > 1))
    return f"{_minor(wanted)}.{patch}"


def programs(version: str) -> Path:
    """The directory that holds the servers and kubectl of a version, or of the closest patch."""
    if (SHARE / "kubernetes" / version / ".complete").exists():
        return SHARE / "kubernetes" / version
    source = _source(version)
    if _minor(source) == _minor(version):
        return _fetched(source)

    def build(path: Path) -> None:
        for name in (*SERVERS, "kubectl"):
            copy_replacing(_fetched(source) / name, path / name, f"v{source}", f"v{version}")

    return cached(SHARE / "kubernetes" / version, build, f"labelling Kubernetes {source} as {version} (once)")


def kube_proxy(k0s_version: str) -> Path:
    wanted = _source(upstream(k0s_version))

    def build(path: Path) -> None:
        version = conda.closest(wanted, conda.versions("kubernetes-node"))
        conda.fetch([f"kubernetes-node=={version}"], ["kube-proxy"], path)

    return cached(CACHE / "kube-proxy" / wanted, build, f"fetching kube-proxy {wanted} (once)") / "kube-proxy"


def copy_replacing(program: Path, to: Path, old: str, new: str) -> None:
    """Copy a program, with a text in it replaced by another of the same length."""
    shutil.copyfile(program, to)
    to.chmod(0o755)
    with to.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
        at = content.find(old.encode(), 0)
        if at < 0 or len(old) != len(new):
            raise LabError(f"cannot write {new!r} over {old!r} in {program}")
        while at >= 0:
            content[at : at + len(old)] = new.encode()
            at = content.find(old.encode(), at + len(old))


def _minor(version: str) -> str:
    return version.rpartition(".")[0]


def _source(wanted: str) -> str:
    """The conda-forge release that serves for a version. Once chosen and fetched, it stays."""

    def choose(path: Path) -> None:
        version = conda.closest(wanted, conda.versions(*_PACKAGES))
        _fetched(version)
        (path / "version").write_text(version)

    return (cached(CACHE / "kubernetes-sources" / wanted, choose) / "version").read_text()


def _fetched(version: str) -> Path:
    def build(path: Path) -> None:
        conda.fetch([f"{name}=={version}" for name in _PACKAGES], (*SERVERS, "kubectl"), path)

    return cached(SHARE / "kubernetes" / version, build, f"fetching Kubernetes {version} (once)")
