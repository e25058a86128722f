"""The k0s executables that the lab serves: stand-ins or real ones, sound or with a fault."""

import functools
import hashlib
import importlib
import mmap
import os
import shutil
import zipfile
from pathlib import Path

from . import kubernetes, network, runtime
from .base import ARCH, CACHE, HERE, LabError, run, say
from .cache import cached, digest, digest_of_files, public_directory
from .guest.saboteur import MARK_OFFSET, MARKS
from .rootfs import package_version

# The faults in which one image crashes, each with the last part of that image's name.
IMAGE_FAULTS = {"bad-kube-proxy": "kube-proxy", "bad-kube-router": "kube-router"}
REAL_FAULTS = ("exit", *IMAGE_FAULTS, *MARKS)
# Hosts keep images by name, so a crashing image needs its own. A real k0s has the first owner written in it.
_SOUND_OWNER = "/k0sproject/"
BROKEN_OWNER = "/k0s-broken/"
_ON_HOSTS = "/opt/lab-releases"


def executable(version: str, fault: str | None, real: Path | None) -> Path:
    """The k0s of one version. The Kubernetes that it needs is fetched too."""
    if real:
        _warn_of_old_containerd(version, _real(version, None, real))
    if real and _brings_kubernetes(_real(version, None, real)):
        return _real(version, fault, real)
    if runs := kubernetes.nearest(version):
        kubernetes.programs(runs)
    return _real(version, fault, real) if real else _stand_in(version, fault, runs)


def publish(version: str, fault: str | None, real: Path | None) -> dict[str, str]:
    return link(f"{fault}/" * bool(fault) + _file_name(version), executable(version, fault, real))


def link(name: str, source: Path) -> dict[str, str]:
    """Serve a large file without copying it."""
    served = network.RELEASES / name
    public_directory(served.parent)
    if not served.exists():
        served.symlink_to(source)
    return entry(name)


def entry(name: str) -> dict[str, str]:
    """A file of the release server, as an Upgrade lists it."""
    with (network.RELEASES / name).open("rb") as file:
        return {"arch": ARCH, "url": _url(name), "sha256": hashlib.file_digest(file, "sha256").hexdigest()}


def serve(name: str, content: bytes) -> str:
    path = network.RELEASES / name
    if ".." in path.parts or not path.is_relative_to(network.RELEASES):
        raise LabError(f"{name!r} is not a relative path inside the release server")
    public_directory(path.parent)
    # Replaced, not rewritten: the name may be a link to a release in the user's directory.
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(content)
    partial.replace(path)
    return _url(name)


def embeds(k0s: Path, program: str) -> bool:
    """Whether a real k0s carries a program, as official releases do."""
    if zipfile.is_zipfile(k0s):
        with zipfile.ZipFile(k0s) as archive:
            return any(Path(name).name == program for name in archive.namelist())
    with k0s.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(f"bin/{program}.gz".encode()) >= 0


@functools.cache
def _brings_kubernetes(k0s: Path) -> bool:
    return embeds(k0s, "kubelet")


@functools.cache
def _warn_of_old_containerd(version: str, k0s: Path) -> None:
    if runtime.has_containerd_2(version) and not embeds(k0s, "containerd"):
        say(f"{k0s} embeds no containerd, and the hosts' 1.7 cannot read its config: no Node will be Ready")


def _file_name(version: str) -> str:
    return f"k0s-{version}-{ARCH}"


def _url(name: str) -> str:
    return f"http://{network.BRIDGE}:{network.RELEASE_PORT}/{name}"


def _stand_in(version: str, fault: str | None, runs: str | None) -> Path:
    if not runs:
        raise LabError(
            f"the stand-in can be {kubernetes.MINORS[0]} to {kubernetes.MINORS[-1]}, not {version}"
        )
    builder = importlib.import_module(".standin.build", __package__)
    if fault and fault not in builder.FAULTS:
        raise LabError(f"no fault is named {fault!r}; the stand-in has {', '.join(builder.FAULTS)}")
    etcd = package_version("etcd-server")
    name = digest(digest_of_files(HERE / "standin"), version, runs, etcd, fault or "")
    path = CACHE / "stand-ins" / name
    return cached(path, lambda path: builder.build(version, runs, etcd, fault, path / "k0s")) / "k0s"


def _real(version: str, fault: str | None, directory: Path) -> Path:
    sound = directory / _file_name(version)
    if not sound.is_file():
        raise LabError(f"{sound} does not exist; download that release, and keep its name")
    if not fault:
        return sound
    if fault not in REAL_FAULTS:
        raise LabError(f"real k0s cannot have the fault {fault!r}, only {', '.join(REAL_FAULTS)}")

    def build(path: Path) -> None:
        if image := IMAGE_FAULTS.get(fault):
            kubernetes.copy_replacing(sound, path / "k0s", _SOUND_OWNER + image, BROKEN_OWNER + image)
            return
        shutil.copyfile(sound, path / "k0s")
        if fault == "exit":
            (path / "k0s").rename(path / "real").chmod(0o755)
            real = f'-DREAL="{_ON_HOSTS}/{path.relative_to(network.RELEASES)}/real"'
            run("gcc", "-static", "-Os", "-s", real, "-o", path / "k0s", HERE / "guest/launcher.c")
        else:
            with (path / "k0s").open("r+b") as file:
                os.pwrite(file.fileno(), MARKS[fault], MARK_OFFSET)

    return cached(network.RELEASES / ".faulty" / f"{version}-{fault}", build) / "k0s"
