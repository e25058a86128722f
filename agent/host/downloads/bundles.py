"""Downloads image bundles outside k0s's images folder, moves them in, and waits until they are imported."""

import errno
import os
import posixpath
import shutil
import tarfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import field
from msgspec.structs import replace

from agent.api.errors import AgentError, BadInput
from agent.api.host import Source
from agent.api.masking import mask
from agent.api.meta import Data
from agent.api.units import some, spoken
from agent.host.downloads.names import bundle_file, images_folder, placed_in, places_for
from agent.host.downloads.remote import Remote
from agent.host.downloads.signature import Unsigned
from agent.host.downloads.transfer import BUNDLE, Progress, Verifier, arriving, fetch
from agent.host.downloads.urls import check_allowed, is_listed
from agent.host.files.placement import explained, make_staging_folder, staging_folder
from agent.host.state.values import StagedBundle
from agent.k0s.install import Install
from agent.k0s.settings import this_arch
from agent.k0s.version import Version
from agent.runtime.config import Config
from agent.runtime.files import sha256_of, sync_folder
from agent.runtime.paths import CONFIG_FILE
from agent.runtime.programs import Finished, run

# From this version k0s watches its images folder. Older versions read the folder only at startup, and fail to
# start if a file there is invalid.
WATCHES_SINCE = Version.parse("v1.29.5+k0s.0")
# An import gets IMPORT_TIMEOUT seconds, plus the time to write the bundles at the speed of an SD card.
IMPORT_TIMEOUT = 120.0
_BYTES_A_SECOND = 2 << 20
_CTR_TIMEOUT = 60
_PAUSE = 1.0
_SIGN_OR_TRUST = (
    "k0s does not sign its bundles. Sign this one yourself, "
    f"or add its URL's prefix to unsignedBundleUrls in {CONFIG_FILE}."
)
T = TypeVar("T")
# The size limit for an archive's index, and for each manifest and config in it.
INDEX_LIMIT = 4 << 20
MOST_FILES = 50_000
MOST_IMAGES = 1000
MOST_NESTING = 4
_NAME_ANNOTATIONS = ("io.containerd.image.name", "org.opencontainers.image.ref.name")
_ARCHIVE_REMEDY = "Give an uncompressed archive, as `k0s airgap bundle-artifacts` or `docker save` writes it."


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


class _BadArchive(Exception):
    """The archive is unusable. The message completes a sentence that starts with the archive's URL."""


class _Bounded(tarfile.TarInfo):
    """Limits the size of extended headers, which tarfile would read into memory whatever size they claim."""

    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        if self.type not in (tarfile.REGTYPE, tarfile.AREGTYPE) and self.size > INDEX_LIMIT:
            raise _BadArchive(f"has a header larger than {INDEX_LIMIT >> 20} MiB")
        return super()._proc_member(archive)  # type: ignore[misc,no-any-return]


def fetch_bundle(
    source: Source, install: Install, config: Config, progress: Progress, run: str
) -> StagedBundle:
    """Download and verify a bundle. BadInput deletes the download; after other errors a retry resumes it."""
    if socket := install.flag("cri-socket"):
        raise BadInput(
            f"k0s imports no bundles on this host, which has its own container runtime ({socket})",
            "Load the images into that runtime yourself. "
            "Then leave this host out of the Upgrade, or remove spec.bundles.",
        )
    check_allowed(source.url, config.allowed_urls)
    images = images_folder(install.data_dir)
    remote, proof = (
        Remote(config.allowed_urls, config.downloads),
        Verifier(source, run, staging_folder(images)),
    )
    unsigned = is_listed(source.url, config.unsigned_bundle_urls)
    if unsigned:
        config = replace(config, trusted_keys=())
    try:
        sha256, signature = proof.obtain(config, remote)
    except Unsigned as error:
        raise BadInput(error.cause, _SIGN_OR_TRUST) from None
    path = bundle_file(install, sha256, unsigned)
    with arriving(path) as partial:
        make_staging_folder(images)
        held = [path, *(images / each.name for each in placed_in(images) if each.sha256 == sha256)]
        found = next((each for each in held if each.is_file() and sha256_of(each) == sha256), None)
        if found is None:
            fetch(remote, source.url, sha256, partial, progress, BUNDLE)
        signature = proof.confirm(found or partial, sha256, signature, config, remote)
        if found is None:
            found = partial.replace(path)
            sync_folder(path.parent)
        listed = images_in(found, mask(source.url), this_arch())
        proof.save(sha256, signature)
        return StagedBundle(str(found), sha256, found.stat().st_size, listed)


def import_bundles(
    bundles: Sequence[StagedBundle], version: str, install: Install, k0s: Path, running: str
) -> bool:
    """Move the bundles into k0s's images folder, and wait until containerd has every image.

    `k0s` is the executable of the `running` version.
    """
    folder = images_folder(install.data_dir)
    places = places_for((each.sha256 for each in bundles), version, placed_in(folder))
    # Sort the bundles by file name, which is the order in which k0s imports them.
    ordered = sorted(bundles, key=lambda each: places[each.sha256].name)
    wanted = {name: digest for each in ordered for name, digest in each.images.items()}
    patience = IMPORT_TIMEOUT + sum(each.size for each in bundles) // _BYTES_A_SECOND
    missing = _missing_images(wanted, install, k0s)
    for bundle in ordered:
        target = folder / places[bundle.sha256].name
        # An earlier attempt may already have moved the bundle.
        source = Path(bundle.path) if Path(bundle.path).exists() else target
        absent = bool(missing & bundle.images.keys())
        if absent and Version.parse(running) < WATCHES_SINCE:
            _import(source, install, k0s, patience)
        with explained(f"put a bundle into {folder}"):
            if source != target:
                _place(source, target)
            elif absent:
                # k0s retries an import only when the file changes, so touch the file.
                os.utime(target)
    _await_import(wanted, install, k0s, patience)
    return True


def _await_import(wanted: dict[str, str], install: Install, k0s: Path, patience: float) -> None:
    """Wait up to `patience` seconds until containerd has every wanted image."""
    deadline = time.monotonic() + patience
    while missing := _missing_images(wanted, install, k0s):
        if time.monotonic() >= deadline:
            raise AgentError(
                f"after {spoken(patience)}, containerd still lacks {some(sorted(missing))}",
                f"See the lines about OCI bundles in k0s's log, and the free space in {install.data_dir}.",
            )
        time.sleep(_PAUSE)


def _place(source: Path, target: Path) -> None:
    """Move a bundle into the images folder atomically, because k0s imports any file that appears there."""
    try:
        source.replace(target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        _copy_unnamed(source, target)
        sync_folder(target.parent)
        source.unlink()
    sync_folder(target.parent)


def _copy_unnamed(source: Path, target: Path) -> None:
    """Copy a bundle into an images folder on another file system. The copy has no name until it is complete."""
    folder = os.open(target.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        unnamed = os.open(target.parent, os.O_WRONLY | os.O_TMPFILE, 0o600)
        with open(unnamed, "wb") as new, open(source, "rb") as old:
            shutil.copyfileobj(old, new)
            new.flush()
            os.fsync(unnamed)
            target.unlink(missing_ok=True)
            os.link(f"/proc/self/fd/{unnamed}", target.name, dst_dir_fd=folder, follow_symlinks=True)
    finally:
        os.close(folder)


def _import(path: Path, install: Install, k0s: Path, timeout: float) -> None:
    """Import a bundle with `k0s ctr`, for a k0s that is too old to watch its images folder."""
    finished = _ctr(install, k0s, "images", "import", "--no-unpack", str(path), timeout=timeout)
    if finished.status:
        raise AgentError(
            f"`k0s ctr images import` failed: {finished.complaint}",
            f"Check the bundle, and the free space in {install.data_dir}.",
        )


def _missing_images(wanted: dict[str, str], install: Install, k0s: Path) -> set[str]:
    """Return the wanted images that containerd lacks, has only in part, or has with a different digest."""
    finished = _ctr(install, k0s, "images", "check", timeout=_CTR_TIMEOUT)
    # The command also fails if an unrelated image is damaged, but in that case it still prints the table.
    if finished.status and not finished.out:
        raise AgentError(
            f"cannot ask containerd for its images: {finished.complaint}",
            "Try `k0s ctr images check` on that host.",
        )
    rows = (line.split() for line in finished.out.splitlines())
    # The columns are REF, TYPE, DIGEST and STATUS.
    whole = {row[0]: row[2] for row in rows if row[3:4] == ["complete"]}
    return {name for name, digest in wanted.items() if name not in whole or digest not in ("", whole[name])}


def _ctr(install: Install, k0s: Path, *words: str, timeout: float) -> Finished:
    address = str(install.run_dir / "containerd.sock")
    return run(str(k0s), "ctr", "--address", address, "--namespace", "k8s.io", *words, timeout=timeout)


def images_in(path: Path, origin: str, arch: str) -> dict[str, str]:
    """Return each image's digest by name. The digests are "" for Docker's old format, which has none."""
    try:
        with tarfile.open(path, "r:", tarinfo=_Bounded) as archive:
            return _ArchiveReader(archive, arch).images()
    except (tarfile.TarError, ValueError, RecursionError):
        raise BadInput(f"{origin} is not a whole, uncompressed tar archive", _ARCHIVE_REMEDY) from None
    except _BadArchive as fault:
        raise BadInput(f"{origin} {fault}", _ARCHIVE_REMEDY) from None


class _ArchiveReader:
    """Lists the images in an OCI or Docker archive, and refuses one that is incomplete for this architecture."""

    def __init__(self, archive: tarfile.TarFile, arch: str) -> None:
        self._archive, self._arch = archive, arch
        self._files: dict[str, tarfile.TarInfo] = {}
        self._runnable: dict[str, bool] = {}
        for count, member in enumerate(archive):
            if count >= MOST_FILES:
                raise _BadArchive(f"has more than {MOST_FILES} files")
            self._files[posixpath.normpath(member.name)] = member

    def images(self) -> dict[str, str]:
        if "oci-layout" in self._files:
            return self._oci_images()
        if "manifest.json" in self._files:
            return self._docker_images()
        raise _BadArchive("is not an image archive: it has neither oci-layout nor manifest.json")

    def _oci_images(self) -> dict[str, str]:
        entries = self._read("index.json", _Manifest).manifests or ()
        images = {name: each.digest for each in entries if (name := _image_name(each))}
        _check_count(images)
        self._refuse_incomplete([name for name, digest in images.items() if not self._runs_here(digest, 0)])
        return images

    def _docker_images(self) -> dict[str, str]:
        saved = self._read("manifest.json", list[_DockerImage])
        tagged = {_in_full(tag): each for each in saved for tag in each.tags or ()}
        images = dict.fromkeys(tagged, "")
        _check_count(images)
        self._refuse_incomplete(
            [name for name, each in tagged.items() if not self._is_whole(each.config, each.layers)]
        )
        return images

    def _refuse_incomplete(self, names: list[str]) -> None:
        # Importing an incomplete image would take the name away from a working one, such as the pod sandbox
        # image.
        if names:
            raise _BadArchive(
                f"does not hold all of {names[0][:200]} for this host's architecture, {self._arch}"
            )

    def _runs_here(self, digest: str, depth: int) -> bool:
        """Whether the archive holds a complete image for this host's architecture under this digest."""
        if depth > MOST_NESTING:
            raise _BadArchive(f"nests its indexes more than {MOST_NESTING} deep")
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
        """Whether the archive has an image's config and all its layers, and the image is for this architecture."""
        whole = all(name in self._files for name in (config, *layers))
        return whole and self._read(config, _Config).architecture in ("", self._arch)

    def _read(self, name: str, kind: type[T]) -> T:
        member = self._files.get(name)
        if not (member and member.isreg() and (file := self._archive.extractfile(member))):
            raise _BadArchive(f"has no {name[:200]}")
        if member.size > INDEX_LIMIT:
            raise _BadArchive(f"has a {name[:200]} larger than {INDEX_LIMIT >> 20} MiB")
        try:
            return msgspec.json.decode(file.read(), type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise _BadArchive(f"has a malformed {name[:200]}") from None


def _check_count(images: dict[str, str]) -> None:
    if not images:
        raise _BadArchive("names no image")
    if len(images) > MOST_IMAGES:
        raise _BadArchive(f"names more than {MOST_IMAGES} images")


def _image_name(entry: _Descriptor) -> str | None:
    return next(filter(None, map((entry.annotations or {}).get, _NAME_ANNOTATIONS)), None)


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
