"""Kubernetes programs from conda-forge, fetched when a version is first asked for."""

import re
import tempfile
from pathlib import Path

from .base import CACHE, HERE, SHARE, LabError, run
from .cache import cached, tools_python

VERSIONS = ("1.29.4", "1.30.3", "1.31.4", "1.32.3", "1.33.2", "1.33.4", "1.34.0", "1.34.3")
SERVERS = ("kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet")
_PACKAGES = ("kubernetes-server", "kubernetes-node", "kubernetes-client")


def nearest(k0s_version: str) -> str | None:
    """The lab's Kubernetes for a k0s version: the closest patch of the same minor."""
    parsed = re.fullmatch(r"v(\d+\.\d+)\.(\d+)(-[\w.]+)?\+k0s\.\d+", k0s_version)
    if not parsed:
        raise LabError(f"{k0s_version!r} is not a k0s version; write it like v1.33.4+k0s.0")
    patches = [int(v.rpartition(".")[2]) for v in VERSIONS if v.startswith(f"{parsed[1]}.")]
    if not patches:
        return None
    return f"{parsed[1]}.{min(patches, key=lambda patch: abs(patch - int(parsed[2])))}"


def programs(version: str) -> Path:
    """The directory that holds the servers and kubectl of one version."""

    def build(path: Path) -> None:
        with tempfile.TemporaryDirectory(dir=CACHE) as work:
            run(tools_python(), "-I", HERE / "fetch_conda.py", work, *(f"{p}=={version}" for p in _PACKAGES))
            for name in (*SERVERS, "kubectl"):
                Path(work, "prefix/bin", name).rename(path / name).chmod(0o755)

    return cached(SHARE / "kubernetes" / version, build, f"fetching Kubernetes {version} (once)")
