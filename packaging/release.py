"""Signs the packages in a folder, and makes that folder an apt and a dnf repository.

The folder can then be copied to any web server. It may hold several versions, and can be signed again.
It runs on Debian, and installs the programs that it lacks.
"""

import argparse
import shutil
import sys
from pathlib import Path

from builder.tools import CHECKOUT, BuildError, provide, run, say, write_checksums

PUBLIC_KEY = "k0s-agent.asc"
_NEEDS = {
    "gpg": ["gpg", "gpg-agent"],
    "rpmsign": ["rpm"],
    "apt-ftparchive": ["apt-utils"],
    "createrepo_c": ["createrepo-c"],
}
_RSA = "1"


def release(folder: Path, key: str) -> None:
    if not (any(folder.glob("*.deb")) and any(folder.glob("*.rpm"))):
        raise BuildError(f"{folder} must hold a deb and an rpm; `make packages` builds them")
    provide(_NEEDS)
    fingerprint = _fingerprint(key)
    (folder / PUBLIC_KEY).write_text(run("gpg", "--armor", "--export", fingerprint))
    # An rpm's signature is inside the file, so this comes before anything that holds its checksum.
    macros = (f"--define=_gpg_name {fingerprint}", f"--define=__gpg {shutil.which('gpg')}")
    run("rpmsign", "--resign", "--digest-algo=sha256", *macros, *sorted(folder.glob("*.rpm")))
    _index_for_apt(folder, fingerprint)
    _index_for_dnf(folder, fingerprint)
    write_checksums(folder)
    _sign(fingerprint, "--detach-sign", folder / "SHA256SUMS", folder / "SHA256SUMS.asc")
    say(f"{folder} is signed with {fingerprint}")


def _fingerprint(key: str) -> str:
    listed = run("gpg", "--list-secret-keys", "--with-colons", "--", key)
    records = [line.split(":") for line in listed.splitlines()]
    if sum(record[0] == "sec" for record in records) != 1:
        raise BuildError(f"several secret keys match {key!r}; give the fingerprint of one")
    signing = [record for record in records if record[0] in ("sec", "ssb") and "s" in record[11]]
    if any(record[3] != _RSA for record in signing):
        raise BuildError(f"{key} must be an RSA key, since rpm on RHEL 8 checks no newer kind")
    return next(record[9] for record in records if record[0] == "fpr")


def _index_for_apt(folder: Path, fingerprint: str) -> None:
    """A flat repository, whose indexes lie beside the packages."""
    # apt-ftparchive would list an earlier Release in the new one.
    for name in ("Release", "InRelease"):
        (folder / name).unlink(missing_ok=True)
    (folder / "Packages").write_text(run("apt-ftparchive", "packages", ".", cwd=folder))
    names = (f"--option=APT::FTPArchive::Release::{field}=k0s-agent" for field in ("Origin", "Label"))
    (folder / "Release").write_text(run("apt-ftparchive", *names, "release", ".", cwd=folder))
    _sign(fingerprint, "--clearsign", folder / "Release", folder / "InRelease")


def _index_for_dnf(folder: Path, fingerprint: str) -> None:
    shutil.rmtree(folder / "repodata", ignore_errors=True)
    run("createrepo_c", "--no-database", "--general-compress-type=gz", folder)
    _sign(fingerprint, "--detach-sign", folder / "repodata/repomd.xml", folder / "repodata/repomd.xml.asc")


def _sign(fingerprint: str, how: str, source: Path, signature: Path) -> None:
    options = ("--yes", "--armor", "--digest-algo=SHA256", "--local-user", fingerprint)
    run("gpg", *options, "--output", signature, how, source)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--key", required=True, help="the fingerprint or address of an RSA key that gpg has")
    parser.add_argument("folder", nargs="?", type=Path, default=CHECKOUT / "dist", help="default: dist")
    args = parser.parse_args()
    if not args.key:
        parser.error("--key is empty")
    try:
        release(args.folder.resolve(), args.key)
    except BuildError as error:
        sys.exit(f"release: {error}")
