"""The lab's container images, as one OCI bundle made of the hosts' static busybox."""

import functools
import hashlib
import io
import json
import tarfile
from pathlib import Path

from .base import ARCH, SHARE, run
from .cache import cached, digest
from .rootfs import rootfs

PAUSE = "lab/pause:1"
BUSYBOX = "lab/busybox:1"
# A first process ignores SIGTERM unless it asks for it, and a drain would wait out the grace period.
_IDLE = ["/bin/sh", "-c", "trap 'exit 0' TERM INT; sleep 2147483647 & wait"]
_OCI = "application/vnd.oci.image"


def bundle() -> Path:
    def build(path: Path) -> None:
        (path / "lab.tar").write_bytes(archive(PAUSE, BUSYBOX))

    return cached(SHARE / "images" / digest(Path(__file__).read_bytes()), build) / "lab.tar"


@functools.cache
def archive(*names: str) -> bytes:
    """An OCI archive with a busybox under each name, each with a digest of its own."""
    busybox = rootfs() / "usr/bin/busybox"
    files: dict[str, bytes] = {}

    def blob(kind: str, content: bytes | dict[str, object]) -> dict[str, object]:
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        summed = hashlib.sha256(data).hexdigest()
        files[f"blobs/sha256/{summed}"] = data
        return {"mediaType": f"{_OCI}.{kind}", "digest": f"sha256:{summed}", "size": len(data)}

    links = {f"bin/{name}": "busybox" for name in run(busybox, "--list").split() if name != "busybox"}
    contents = {"bin/busybox": busybox.read_bytes(), "www/index.html": b"ok\n", "tmp/.keep": b""}
    layer = blob("layer.v1.tar", _tar(contents, links))
    manifests = []
    for name in names:
        config = {
            "architecture": ARCH,
            "os": "linux",
            "config": {"Cmd": _IDLE, "Env": ["PATH=/bin"], "Labels": {"name": name}},
            "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
        }
        manifest = {
            "schemaVersion": 2,
            "mediaType": f"{_OCI}.manifest.v1+json",
            "config": blob("config.v1+json", config),
            "layers": [layer],
        }
        named = {"io.containerd.image.name": f"docker.io/{name}"}
        manifests.append({**blob("manifest.v1+json", manifest), "annotations": named})
    files["index.json"] = json.dumps({"schemaVersion": 2, "manifests": manifests}).encode()
    files["oci-layout"] = b'{"imageLayoutVersion": "1.0.0"}'
    return _tar(files, {})


def _tar(files: dict[str, bytes], links: dict[str, str]) -> bytes:
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode="w") as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(data), 0o755
            archive.addfile(entry, io.BytesIO(data))
        for name, target in links.items():
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = tarfile.SYMTYPE, target
            archive.addfile(entry)
    return output.getvalue()
