"""Fetches a list of k0s releases, or of proven ones, with the same access settings and restrictions as a download."""

from typing import Any
from urllib.parse import parse_qsl

import msgspec
from msgspec.structs import replace

from agent.api import formats
from agent.api.errors import BadInput, refusal
from agent.api.masking import is_secret_name, mask, without_login
from agent.api.meta import Data
from agent.api.proven import Proven, proven_in
from agent.api.rules import Rule, enforce, repeats
from agent.api.specrules import lacks_checksum
from agent.api.upgrade import Binary, Bundle, Release, UnusableEntry
from agent.host.downloads.remote import Remote, is_html
from agent.k0s.version import Version
from agent.runtime.config import Config
from agent.runtime.documents import convert, decode, load_written
from agent.runtime.paths import CONFIG_FILE

SIZE_LIMIT = 1 << 20


class _Download(Data):
    arch: str = ""
    os: str = "linux"
    url: str = msgspec.field(default="", name="k0s")
    sha256: str = msgspec.field(default="", name="k0sSha256")
    airgap_bundle: str = ""
    airgap_sha256: str = ""


class _Index(Data):
    """Autopilot's index.yaml."""

    version: str
    downloads: tuple[_Download, ...] = msgspec.field(default=(), name="downloadURLs")


def read_releases(url: str, config: Config) -> tuple[Release, ...]:
    return releases_in(Remote(config.allowed_urls, config.downloads).read(url, SIZE_LIMIT), mask(url))


def read_proven(url: str, config: Config) -> Proven:
    """Download the list of k0s releases that another cluster has completed, for an Upgrade's `provenBy`."""
    data = Remote(config.allowed_urls, config.downloads).read(url, SIZE_LIMIT)
    return proven_in(decode(data, mask(url)), mask(url))


def releases_in(data: bytes, source: str) -> tuple[Release, ...]:
    """Parse a list of releases, which is either k0s's versions.json or Autopilot's index.yaml."""
    if is_html(data):
        raise BadInput(f"{source} is an HTML page, not a list of releases")
    match load_written(decode(data, source), source):
        case [list() as entries] if found := _official(entries):
            return found
        case [dict() as index]:
            return (_indexed(convert(index, _Index, source, ignore_unknown=True), source),)
    raise BadInput(f"{source} is neither an index.yaml nor a versions.json that names a release")


def _official(entries: list[Any]) -> tuple[Release, ...]:
    """Return the releases in k0s's versions.json, skipping entries that are not versions, such as `head`."""
    versions = (Version.of(str(each.get("version"))) for each in entries if isinstance(each, dict))
    return tuple(Release(str(each)) for each in sorted(set(filter(None, versions))))


def _public(url: str, source: str) -> str:
    """Return the URL without its login, so that it can be copied into the Upgrade's status and the Hosts' specs."""
    address = without_login(url)
    if any(is_secret_name(name) for name, _ in parse_qsl(address.partition("?")[2])):
        # Refuse the URL instead of removing the token: the server would answer 403, which would hide the cause.
        raise BadInput(
            f"{source} names {mask(address)}, whose query holds a token that would be copied into the Upgrade's status",
            f"List the URL without the token, and give each host a login in downloads.credentials in {CONFIG_FILE}.",
        )
    return address


def _indexed(index: _Index, source: str) -> Release:
    """Return the release of an index.yaml. A faulty entry leaves the entries of other architectures usable."""
    version = enforce(formats.VERSION, index.version, f"{source}: version")
    binaries: list[Binary] = []
    bundles: list[Bundle] = []
    unusable: list[UnusableEntry] = []
    for entry in (each for each in index.downloads if each.os == "linux" and formats.ARCH.fits(each.arch)):
        faults: list[str] = []
        binary, bundle = _files(entry, version, source, faults)
        if faults:
            unusable.append(UnusableEntry(binary.arch, mask(", and ".join(faults))))
        else:
            binaries.append(binary)
            bundles += [bundle] if bundle else []
    if not binaries:
        causes = "".join(f": it {each.problem}" for each in unusable[:1])
        raise BadInput(f"{source} names no binary of {version} for Linux{causes}")
    if repeated := repeats((each.arch for each in binaries), f"{source}: downloadURLs"):
        raise refusal(repeated)
    # One problem for each architecture keeps the Upgrade's status small, however long the list is.
    return Release(
        version, tuple(binaries), tuple(bundles), tuple({each.arch: each for each in unusable}.values())
    )


def _files(entry: _Download, version: str, source: str, faults: list[str]) -> tuple[Binary, Bundle | None]:
    """Return an entry's binary and bundle, and append to `faults` whatever makes the entry unusable."""
    arch = formats.plain_arch(entry.arch)

    def value(rule: Rule, text: str, key: str) -> str:
        if not text:
            faults.append(f"gives no {key} for {version} on {arch}")
            return text
        canonical: str = rule.check(text, f"has a fault for {arch}: {key}", faults)
        return canonical

    binary = Binary(arch, value(formats.URL, _public(entry.url, source), "k0s URL"))
    if entry.sha256 or lacks_checksum(binary, version):
        binary = replace(binary, sha256=value(formats.SHA256, entry.sha256, "k0sSha256"))
    if not (entry.airgap_bundle and entry.airgap_sha256):
        return binary, None
    url = value(formats.URL, _public(entry.airgap_bundle, source), "airgapBundle")
    return binary, Bundle(arch, url, value(formats.SHA256, entry.airgap_sha256, "airgapSha256"))
