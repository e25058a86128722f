"""Downloads image bundles outside k0s's images folder, moves them in, and waits until they are imported."""

import errno
import os
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from agent.api.errors import AgentError, BadInput
from agent.api.host import Source
from agent.api.masking import mask
from agent.api.units import some, spoken
from agent.host.act.placement import explained, make_staging_folder, staging_folder
from agent.host.act.stage import StagedBundle, bundle_file
from agent.host.act.stage.archive import images_in
from agent.host.act.stage.checksums import Unsigned
from agent.host.act.stage.download import BUNDLE, Progress, arriving, fetch
from agent.host.act.stage.generations import images_folder, placed_in, places_for
from agent.host.act.stage.proof import Proof
from agent.host.act.stage.remote import Remote
from agent.host.urls import check_allowed, is_listed
from agent.k0s.identity import this_arch
from agent.k0s.init.programs import Finished, run
from agent.k0s.install import Install
from agent.k0s.version import Version
from agent.runtime.config import Config
from agent.runtime.files import sha256_of, sync_folder
from agent.runtime.paths import CONFIG_FILE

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


def fetch_bundle(
    source: Source, install: Install, config: Config, progress: Progress, run: str
) -> StagedBundle:
    """Download and verify a bundle. BadInput deletes the download; after other errors a retry resumes it."""
    if socket := install.flag("cri-socket"):
        raise BadInput(
            f"k0s imports no bundles on this host, which has its own container runtime ({socket})",
            "Load the images into that runtime yourself, and leave this host or spec.bundles out.",
        )
    check_allowed(source.url, config.allowed_urls)
    images = images_folder(install.data_dir)
    remote, proof = Remote(config.allowed_urls, config.downloads), Proof(source, run, staging_folder(images))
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
    lacking = _lacking(wanted, install, k0s)
    for bundle in ordered:
        target = folder / places[bundle.sha256].name
        # An earlier attempt may already have moved the bundle.
        source = Path(bundle.path) if Path(bundle.path).exists() else target
        absent = bool(lacking & bundle.images.keys())
        if absent and Version.parse(running) < WATCHES_SINCE:
            _import(source, install, k0s, patience)
        with explained(f"put a bundle into {folder}"):
            if source != target:
                _place(source, target)
            elif absent:
                # k0s retries an import only when the file changes, so touch the file.
                os.utime(target)
    deadline = time.monotonic() + patience
    while lacking := _lacking(wanted, install, k0s):
        if time.monotonic() >= deadline:
            raise AgentError(
                f"after {spoken(patience)}, containerd still lacks {some(sorted(lacking))}",
                f"See the lines about OCI bundles in k0s's log, and the free space in {install.data_dir}.",
            )
        time.sleep(_PAUSE)
    return True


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
    finished = _ctr(install, k0s, "images", "import", "--no-unpack", str(path), timeout=timeout)
    if finished.status:
        raise AgentError(
            f"`k0s ctr images import` failed: {finished.complaint}",
            f"Check the bundle, and the free space in {install.data_dir}.",
        )


def _lacking(wanted: dict[str, str], install: Install, k0s: Path) -> set[str]:
    """Return the wanted images that containerd lacks, has only in part, or has with a different digest."""
    finished = _ctr(install, k0s, "images", "check", timeout=_CTR_TIMEOUT)
    # The command also fails if an unrelated image is damaged, but in that case it still prints the table.
    if finished.status and not finished.out:
        raise AgentError(
            f"cannot ask containerd for its images: {finished.complaint}", "Try `k0s ctr images check` here."
        )
    rows = (line.split() for line in finished.out.splitlines())
    # The columns are REF, TYPE, DIGEST and STATUS.
    whole = {row[0]: row[2] for row in rows if row[3:4] == ["complete"]}
    return {name for name, digest in wanted.items() if name not in whole or digest not in ("", whole[name])}


def _ctr(install: Install, k0s: Path, *words: str, timeout: float) -> Finished:
    address = str(install.run_dir / "containerd.sock")
    return run(str(k0s), "ctr", "--address", address, "--namespace", "k8s.io", *words, timeout=timeout)
