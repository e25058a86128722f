"""Lists the images in an image archive under the names that containerd would give them. Nothing is extracted."""

import posixpath
import tarfile
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import field

from agent.api.errors import BadInput
from agent.api.meta import Data

T = TypeVar("T")

# The size limit for an archive's index, and for each manifest and config in it.
INDEX_LIMIT = 4 << 20
MOST_FILES = 50_000
MOST_IMAGES = 1000
MOST_NESTING = 4

_NAMES = ("io.containerd.image.name", "org.opencontainers.image.ref.name")
_REMEDY = "Give an uncompressed archive, as `k0s airgap bundle-artifacts` or `docker save` writes it."


class _Descriptor(Data, frozen=True):
    digest: str
    annotations: dict[str, str] | None = None


class _Manifest(Data, frozen=True):
    """An OCI index, which has `manifests`, or an image manifest, which has `config` and `layers`."""

    manifests: tuple[_Descriptor, ...] | None = None
    config: _Descriptor | None = None
    layers: tuple[_Descriptor, ...] | None = None


class _Config(Data, frozen=True):
    architecture: str = ""


class _DockerImage(Data, frozen=True):
    config: str = field(name="Config")
    tags: tuple[str, ...] | None = field(name="RepoTags", default=None)
    layers: tuple[str, ...] = field(name="Layers", default=())


class _Unfit(Exception):
    """The archive is unusable. The message completes a sentence that starts with the archive's URL."""


class _Bounded(tarfile.TarInfo):
    """Limits the size of extended headers, which tarfile would read into memory whatever size they claim."""

    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        if self.type not in (tarfile.REGTYPE, tarfile.AREGTYPE) and self.size > INDEX_LIMIT:
            raise _Unfit(f"has a header larger than {INDEX_LIMIT >> 20} MiB")
        return super()._proc_member(archive)  # type: ignore[misc,no-any-return]


def images_in(path: Path, origin: str, arch: str) -> dict[str, str]:
    """Return each image's digest by name. The digests are "" for Docker's old format, which has none."""
    try:
        with tarfile.open(path, "r:", tarinfo=_Bounded) as archive:
            return _Reader(archive, arch).images()
    except (tarfile.TarError, ValueError, RecursionError):
        raise BadInput(f"{origin} is not a whole, uncompressed tar archive", _REMEDY) from None
    except _Unfit as fault:
        raise BadInput(f"{origin} {fault}", _REMEDY) from None


class _Reader:
    def __init__(self, archive: tarfile.TarFile, arch: str) -> None:
        self._archive, self._arch = archive, arch
        self._files: dict[str, tarfile.TarInfo] = {}
        self._runnable: dict[str, bool] = {}
        for count, member in enumerate(archive):
            if count >= MOST_FILES:
                raise _Unfit(f"has more than {MOST_FILES} files")
            self._files[posixpath.normpath(member.name)] = member

    def images(self) -> dict[str, str]:
        if "oci-layout" in self._files:
            entries = self._read("index.json", _Manifest).manifests or ()
            images = {name: each.digest for each in entries if (name := _name(each))}
            _check_count(images)
            lacking = [name for name, digest in images.items() if not self._runs_here(digest, 0)]
        elif "manifest.json" in self._files:
            saved = self._read("manifest.json", list[_DockerImage])
            tagged = {_in_full(tag): each for each in saved for tag in each.tags or ()}
            images = dict.fromkeys(tagged, "")
            _check_count(images)
            lacking = [name for name, each in tagged.items() if not self._is_whole(each.config, each.layers)]
        else:
            raise _Unfit("is not an image archive: it has neither oci-layout nor manifest.json")
        # Importing an incomplete image would take the name away from a working one, such as the pod sandbox
        # image.
        if lacking:
            raise _Unfit(
                f"does not hold all of {lacking[0][:200]} for this host's architecture, {self._arch}"
            )
        return images

    def _runs_here(self, digest: str, depth: int) -> bool:
        """Whether the archive holds a complete image for this host's architecture under this digest."""
        if depth > MOST_NESTING:
            raise _Unfit(f"nests its indexes more than {MOST_NESTING} deep")
        # A missing manifest is not an error: k0s's own bundles list every platform, but contain only one.
        if digest not in self._runnable and _blob(digest) in self._files:
            found = self._read(_blob(digest), _Manifest)
            layers = tuple(_blob(each.digest) for each in found.layers or ())
            self._runnable[digest] = (
                self._is_whole(_blob(found.config.digest), layers)
                if found.config
                else any(self._runs_here(each.digest, depth + 1) for each in found.manifests or ())
            )
        return self._runnable.get(digest, False)

    def _is_whole(self, config: str, layers: tuple[str, ...]) -> bool:
        whole = all(name in self._files for name in (config, *layers))
        return whole and self._read(config, _Config).architecture in ("", self._arch)

    def _read(self, name: str, kind: type[T]) -> T:
        member = self._files.get(name)
        if not (member and member.isreg() and (file := self._archive.extractfile(member))):
            raise _Unfit(f"has no {name[:200]}")
        if member.size > INDEX_LIMIT:
            raise _Unfit(f"has a {name[:200]} larger than {INDEX_LIMIT >> 20} MiB")
        try:
            return msgspec.json.decode(file.read(), type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise _Unfit(f"has a malformed {name[:200]}") from None


def _check_count(images: dict[str, str]) -> None:
    if not images:
        raise _Unfit("names no image")
    if len(images) > MOST_IMAGES:
        raise _Unfit(f"names more than {MOST_IMAGES} images")


def _name(entry: _Descriptor) -> str:
    return next(filter(None, map((entry.annotations or {}).get, _NAMES)), "")


def _blob(digest: str) -> str:
    return f"blobs/{digest.replace(':', '/')}"


def _in_full(tag: str) -> str:
    """Return the fully qualified image name: `busybox:1` becomes `docker.io/library/busybox:1`."""
    registry, slash, rest = tag.partition("/")
    if not slash or not (registry == "localhost" or "." in registry or ":" in registry):
        registry, rest = "docker.io", tag
    if registry in ("docker.io", "index.docker.io"):
        return f"docker.io/{rest if '/' in rest else f'library/{rest}'}"
    return tag
