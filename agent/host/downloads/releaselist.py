"""Fetches and parses a list of k0s releases, with the same access settings and restrictions as a download."""

from typing import Any
from urllib.parse import parse_qsl

import msgspec

from agent.api import formats
from agent.api.errors import BadInput
from agent.api.masking import is_secret_name, mask, without_login
from agent.api.meta import Data
from agent.api.specrules import lacks_checksum
from agent.api.upgrade import Binary, Bundle, Release, UpgradeSpec
from agent.api.validation import checked
from agent.host.downloads.remote import Remote
from agent.host.downloads.transfer import is_html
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


def releases_in(data: bytes, source: str) -> tuple[Release, ...]:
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
    usable = [each for each in index.downloads if each.os == "linux" and formats.ARCH.fits(each.arch)]
    binaries = tuple(Binary(each.arch, _public(each.url, source), each.sha256) for each in usable)
    packed = (each for each in usable if each.airgap_bundle and each.airgap_sha256)
    bundles = tuple(
        Bundle(each.arch, _public(each.airgap_bundle, source), each.airgap_sha256) for each in packed
    )
    spec = _checked_spec(UpgradeSpec(index.version, binaries, bundles), source)
    version = spec.version or ""
    if not binaries:
        raise BadInput(f"{source} names no binary of {version} for Linux")
    if unproven := [each.arch for each in spec.binaries if lacks_checksum(each, version)]:
        raise BadInput(f"{source} gives no k0sSha256 for {version} on {unproven[0]}")
    return Release(version, spec.binaries, spec.bundles)


def _checked_spec(spec: UpgradeSpec, source: str) -> UpgradeSpec:
    """Validate a listed release as an Upgrade's spec, and report any fault under the list's own field names."""
    try:
        return checked(spec, need_checksums=False)
    except BadInput as error:
        cause = error.cause.replace("spec.binaries", "downloadURLs").replace("spec.", "")
        raise BadInput(f"{source}: {mask(cause)}") from None
