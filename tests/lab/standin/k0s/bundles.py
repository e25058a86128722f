"""The import of the image bundles in DATA/images, and `k0s ctr`."""

import json
import os
import subprocess
import tarfile

from . import supervisor
from .common import Failure, fingerprint, log, write
from .flags import Flags
from .layout import Layout
from .release import since

# Before that, k0s reads the folder only as it starts, and a bad file keeps it from starting.
WATCHED = since("1.28.10", "1.29.5", "1.30.0")
_PIN = "io.cri-containerd.pinned"


def ctr(args: list[str]) -> int:
    defaults = {"CONTAINERD_ADDRESS": str(Layout(Flags([], {})).containerd_socket)}
    env = defaults | {"CONTAINERD_NAMESPACE": "k8s.io"} | dict(os.environ)
    return subprocess.run([supervisor.tool("ctr"), *args], env=env).returncode


def _images(layout: Layout, *words: str) -> subprocess.CompletedProcess:
    command = supervisor.command("ctr", {"address": layout.containerd_socket, "namespace": "k8s.io"})
    return subprocess.run([*command, "images", *words], capture_output=True, text=True)


def _load(layout: Layout, path: str) -> list[str]:
    """Import and pin the images of one file, and give their names."""
    try:
        # Unlike ctr, k0s does not decompress.
        with tarfile.open(path, "r:") as archive:
            listed = json.load(archive.extractfile("index.json"))["manifests"]
    except (tarfile.TarError, KeyError, ValueError) as error:
        raise Failure(f"can't import bundle: {error}") from None
    if (done := _images(layout, "import", "--no-unpack", path)).returncode:
        raise Failure(f"can't import bundle: {done.stderr.strip()}")
    names = [name for each in listed if (name := each.get("annotations", {}).get("io.containerd.image.name"))]
    for name in names:
        _images(layout, "label", name, f"{_PIN}=pinned")
    return names


def load_all(layout: Layout, seen: list | None) -> list:
    """If the folder differs from what was `seen`, import what is new in it. Gives what it holds now."""
    files = fingerprint(path for path in layout.images.iterdir() if path.is_file())
    if files == seen:
        return files
    # Kept with containerd's own data, so that the two are lost together.
    record = layout.data / "containerd/imported-bundles.json"
    earlier = json.loads(record.read_text()) if record.exists() else {}
    loaded = {}
    for file in files:
        key = json.dumps(file)
        try:
            loaded[key] = earlier[key] if key in earlier else _load(layout, file[0])
        except Failure as error:
            if not WATCHED:
                raise
            log(f"Failed to load OCI bundle {file[0]}: {error}", "error")
    if since("1.31"):
        for name in set().union(*earlier.values()).difference(*loaded.values()):
            _images(layout, "label", name, f"{_PIN}=")
    write(record, json.dumps(loaded))
    return files
