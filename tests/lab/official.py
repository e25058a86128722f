"""Download official k0s releases into a folder for `--k0s`, verified as a host with `trustedKeys` verifies them.

It runs in the checkout's venv, as `python -m tests.lab.official DIR RELEASE...`, and executes nothing that it fetches.
"""

import argparse
import contextlib
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

from agent.api.errors import AgentError, BadInput
from agent.api.host import Source
from agent.host.downloads.names import partial_file
from agent.host.downloads.remote import Remote
from agent.host.downloads.signature import check_signature
from agent.host.downloads.transfer import (
    BINARY,
    BUNDLE,
    DownloadKind,
    check_architecture,
    expected_sha256,
    fetch,
)
from agent.k0s.skew import newest_of
from agent.k0s.version import RELEASES, Minor, Version, official_source
from agent.runtime.config import Config
from agent.runtime.files import sha256_of

from . import airgap
from .base import ARCH, say

_KEY_SINCE = Minor(1, 35)
_KEY_LIMIT = 1 << 16


def release(text: str) -> Version:
    """A version in full, or a minor for the newest release of it that the agent knows."""
    minor = Minor.of(text)
    if minor is None or str(minor) != text.removeprefix("v"):
        return Version.parse(text)
    if newest := newest_of(minor):
        return newest
    raise BadInput(f"the agent knows no release of {minor}", "Name one in full, such as v1.36.3+k0s.2.")


def download(folder: Path, versions: list[Version], origin: str, keys: list[Path]) -> None:
    """A file has its release's name only while it is whole, signed and of this architecture."""
    remote = Remote((), Config().downloads)
    sources = {version: _source(version, origin) for version in versions}
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        keys = keys or _published_keys(sources, Path(scratch), remote)
        for version, source in sources.items():
            path = folder / f"k0s-{version}-{ARCH}"
            _download(source, path, keys, remote)
            say(f"{path} matches its checksum and its signature")


def download_bundles(folder: Path, versions: list[Version], origin: str) -> None:
    """Download each release's airgap bundle. Only the release's checksum file vouches for it."""
    remote = Remote((), Config().downloads)
    for version in versions:
        binary, path = _source(version, origin), folder / airgap.file_name(str(version))
        url = f"{binary.url.rpartition('/')[0]}/{quote(path.name)}"
        sha256 = expected_sha256(Source(url, checksums_url=binary.checksums_url), remote)
        with _fetched(url, sha256, path, remote, BUNDLE) as partial:
            partial.chmod(0o644)
        say(f"{path} matches its checksum")


def _source(version: Version, origin: str) -> Source:
    official = official_source(str(version), ARCH)
    if not official.checksums_url:
        raise BadInput(f"k0s published no checksums for {version}", "Choose a later release.")
    url, checksums = (
        each.replace(RELEASES, origin.rstrip("/")) for each in (official.url, official.checksums_url)
    )
    return Source(url, checksums_url=checksums)


def _published_keys(sources: dict[Version, Source], folder: Path, remote: Remote) -> list[Path]:
    keys = []
    for version, source in sources.items():
        if version.minor >= _KEY_SINCE:
            keys.append(folder / f"cosign.pub of {version}")
            keys[-1].write_bytes(remote.read(f"{source.url.rpartition('/')[0]}/cosign.pub", _KEY_LIMIT))
    if not keys:
        raise BadInput(f"no release before {_KEY_SINCE} comes with k0s's key", "Give it with --key.")
    return keys


def _download(source: Source, path: Path, keys: list[Path], remote: Remote) -> None:
    sha256 = expected_sha256(source, remote)
    with _fetched(source.url, sha256, path, remote, BINARY) as partial:
        check_signature(source.url, sha256, keys, remote, b"", partial)
        check_architecture(partial, source.url, ARCH)
        partial.chmod(0o755)


@contextlib.contextmanager
def _fetched(url: str, sha256: str, path: Path, remote: Remote, kind: DownloadKind) -> Iterator[Path]:
    """Yield a file that has this checksum, and rename it to `path` unless the caller refuses it."""
    partial = partial_file(path)
    if path.exists():
        path.replace(partial)
    try:
        if not (partial.exists() and sha256_of(partial) == sha256):
            say(f"downloading {path.name}")
            fetch(remote, url, sha256, partial, lambda *_: None, kind)
        yield partial
    except BadInput:
        partial.unlink(missing_ok=True)
        raise
    partial.replace(path)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.lab.official", description=__doc__.splitlines()[0])
    parser.add_argument("folder", metavar="DIR", type=Path)
    parser.add_argument("releases", metavar="RELEASE", nargs="+", help="such as v1.36.3+k0s.2, or 1.36")
    parser.add_argument(
        "--from", dest="origin", metavar="URL", default=RELEASES, help="a mirror of %(default)s"
    )
    parser.add_argument(
        "--key",
        type=Path,
        action="append",
        default=[],
        help="trust this, and not the releases' own cosign.pub",
    )
    parser.add_argument("--bundles", action="store_true", help="also the airgap bundles, for --default-pods")
    args = parser.parse_args(argv)
    try:
        versions = [release(each) for each in args.releases]
        download(args.folder, versions, args.origin, args.key)
        if args.bundles:
            download_bundles(args.folder, versions, args.origin)
    except (AgentError, OSError) as error:
        say(str(error))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
