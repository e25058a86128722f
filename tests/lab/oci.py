"""Container images and archives of them, in the OCI formats. The same input gives the same bytes."""

import hashlib
import io
import json
import tarfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from .base import ARCH, CACHE
from .cache import cached

_OCI = "application/vnd.oci.image"


@dataclass(frozen=True)
class Blob:
    kind: str
    digest: str
    # A layer is large, and stays on disk.
    content: bytes | Path

    @classmethod
    def of(cls, kind: str, document: Mapping[str, Any]) -> "Blob":
        content = json.dumps(document).encode()
        return cls(kind, f"sha256:{hashlib.sha256(content).hexdigest()}", content)

    @property
    def descriptor(self) -> dict[str, Any]:
        size = len(self.content) if isinstance(self.content, bytes) else self.content.stat().st_size
        return {"mediaType": f"{_OCI}.{self.kind}", "digest": self.digest, "size": size}


@dataclass(frozen=True)
class Image:
    manifest: Blob
    # The manifest too.
    blobs: tuple[Blob, ...]


def layer(files: Mapping[str, bytes | Path], links: Mapping[str, str] | None = None) -> Blob:
    """Every file is executable, and owned by root."""

    def build(path: Path) -> None:
        with (path / "layer.tar").open("w+b") as output:
            _tar(output, files, links or {})
            output.seek(0)
            (path / "sha256").write_text(hashlib.file_digest(output, "sha256").hexdigest())

    sources = {name: each if isinstance(each, bytes) else identity(each) for name, each in files.items()}
    path = cached(CACHE / "layers" / hashlib.sha256(repr((sources, links)).encode()).hexdigest()[:16], build)
    return Blob("layer.v1.tar", f"sha256:{(path / 'sha256').read_text()}", path / "layer.tar")


def identity(path: Path) -> str:
    """Changes when the file does, and costs less than its checksum."""
    status = path.stat()
    return f"{path.resolve()} {status.st_size} {status.st_mtime_ns}"


def image(name: str, layers: Sequence[Blob], **settings: Any) -> Image:
    """The name goes into a label, so that each has a digest of its own."""
    config = Blob.of(
        "config.v1+json",
        {
            "architecture": ARCH,
            "os": "linux",
            "config": {"Env": ["PATH=/usr/local/bin:/usr/sbin:/bin"], "Labels": {"name": name}, **settings},
            "rootfs": {"type": "layers", "diff_ids": [each.digest for each in layers]},
        },
    )
    manifest = Blob.of(
        "manifest.v1+json",
        {
            "schemaVersion": 2,
            "mediaType": f"{_OCI}.manifest.v1+json",
            "config": config.descriptor,
            "layers": [each.descriptor for each in layers],
        },
    )
    return Image(manifest, (*layers, config, manifest))


def qualified(name: str) -> str:
    """A name as containerd stores it, which always has a registry."""
    first, slash, _ = name.partition("/")
    if slash and (first == "localhost" or {".", ":"} & set(first)):
        return name
    return f"docker.io/{name}" if slash else f"docker.io/library/{name}"


def archive(images: Mapping[str, Image]) -> bytes:
    """The images by name, as `k0s airgap bundle-artifacts` packs them."""
    manifests = [
        {**each.manifest.descriptor, "annotations": {"io.containerd.image.name": qualified(name)}}
        for name, each in images.items()
    ]
    files = {f"blobs/{b.digest.replace(':', '/')}": b.content for each in images.values() for b in each.blobs}
    files["index.json"] = json.dumps({"schemaVersion": 2, "manifests": manifests}).encode()
    files["oci-layout"] = b'{"imageLayoutVersion": "1.0.0"}'
    output = io.BytesIO()
    _tar(output, files, {})
    return output.getvalue()


def _tar(output: IO[bytes], files: Mapping[str, bytes | Path], links: Mapping[str, str]) -> None:
    with tarfile.open(fileobj=output, mode="w") as packed:
        for name, content in files.items():
            data = content if isinstance(content, bytes) else content.read_bytes()
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(data), 0o755
            packed.addfile(entry, io.BytesIO(data))
        for name, target in links.items():
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = tarfile.SYMTYPE, target
            packed.addfile(entry)
