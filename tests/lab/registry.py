"""What the lab's registry holds. server.py serves it, as a mirror of every other registry."""

import os
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from urllib.parse import quote

from . import oci
from .network import REGISTRY


def publish(name: str, image: oci.Image) -> None:
    for blob in image.blobs:
        _put(REGISTRY / "blobs" / blob.digest, blob.content)
    _put(_entry("tags", name), REGISTRY / "blobs" / image.manifest.digest)


def publish_unpacked(manifests: Mapping[str, Path], blobs: Iterable[Path]) -> None:
    """Publish the images of a bundle, given as files that are named by their digests."""
    for blob in blobs:
        _put(REGISTRY / "blobs" / blob.name, blob)
    for name, manifest in manifests.items():
        _put(_entry("tags", name), manifest)


def withhold(name: str) -> None:
    _put(_entry("withheld", name), b"")


def restore(name: str) -> None:
    _entry("withheld", name).unlink(missing_ok=True)


def _entry(folder: str, name: str) -> Path:
    return REGISTRY / folder / quote(oci.qualified(name), safe="")


def _put(path: Path, content: bytes | Path) -> None:
    """A file, or a link to one. It appears at once, since a pull may be under way."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{os.getpid()}-{threading.get_ident()}")
    if isinstance(content, bytes):
        partial.write_bytes(content)
    else:
        partial.symlink_to(content)
    partial.replace(path)
