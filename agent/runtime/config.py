"""The agent's config file on a host. An ordinary host needs no such file."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from msgspec import field
from msgspec.structs import replace

from agent.api import constraints
from agent.api.errors import BadInput
from agent.api.meta import Data, Json
from agent.api.units import seconds
from agent.api.validation import text_fault
from agent.runtime import paths
from agent.runtime.documents import convert, load_written, read_text, refusal

FORMAT = 1

_ADDRESS = re.compile(r"(\[[0-9a-fA-F:.]+\]|[-A-Za-z0-9.]*):([0-9]{1,5})")
_PROXY = re.compile(r"https?://[^/\s?#@]+/?")
_HOST = re.compile(r"[-A-Za-z0-9.:]+")
_URL_PREFIX = re.compile(r"(https?://[^/\s?#@]+|file://(?=/))(/\S*)?")


class Tls(Data):
    """The paths of the PEM files with which the metrics are served over TLS."""

    certificate: str
    key: str
    # If set, a client needs a certificate that one of these authorities signed.
    client_ca: str | None = field(default=None, name="clientCA")


class Metrics(Data):
    # The host:port to listen on, or "" to serve no metrics.
    address: str = "0.0.0.0:9853"
    tls: Tls | None = None


class Proxy(Data):
    url: str
    username: str = ""
    password_file: str = ""
    # Hosts that are reached without the proxy. A name with a leading dot stands for a whole domain.
    bypass: tuple[str, ...] = ()


class Credential(Data):
    """A login for the URLs under a prefix. Secrets stay in files, so that this config holds none."""

    url: str
    username: str = ""
    password_file: str = ""
    token_file: str = ""


class Downloads(Data):
    # If set, this replaces any proxy that the environment names.
    proxy: Proxy | None = None
    # Paths of PEM certificates that are trusted in addition to the system's.
    ca_files: tuple[str, ...] = ()
    credentials: tuple[Credential, ...] = ()


class RebootSettings(Data):
    # The command that reboots the host. If empty, the init system's own command is used.
    command: tuple[str, ...] = ()
    # These add to the usual signals that a reboot is needed: a file that then exists, or a command that then
    # exits 0.
    signal_file: str = ""
    signal_command: tuple[str, ...] = ()


class Config(Data):
    format: int = FORMAT
    metrics: Metrics = Metrics()
    # The URL prefixes that the host may download from. If empty, any URL is allowed.
    allowed_urls: tuple[str, ...] = ()
    allowed_directories: tuple[str, ...] = ("/etc/kubernetes", "/var/lib", "/var/log", "/opt", "/srv", "/mnt")
    # Paths of PEM public keys. If any is listed, binaries and image bundles need a signature.
    trusted_keys: tuple[str, ...] = ()
    downloads: Downloads = Downloads()
    # A duration, as `agent.api.units.seconds` parses it.
    hook_timeout: str = "5m"
    # An image bundle whose URL has one of these prefixes needs no signature.
    unsigned_bundle_urls: tuple[str, ...] = ()
    reboot: RebootSettings = RebootSettings()


def load_config(path: Path | None) -> Config:
    """Load and validate the config at `path`, or else at the default path.

    Only the default file may be missing.
    """
    if path is None:
        # A dangling symlink is an error: falling back to the defaults would lift its restrictions.
        if not os.path.lexists(paths.CONFIG_FILE):
            return Config()
        path = paths.CONFIG_FILE
    source = str(path)
    documents = load_written(read_text(path), source)
    if len(documents) > 1:
        raise BadInput(f"{source} has {len(documents)} YAML documents", "Merge them into one.")
    document = documents[0] if documents else {}
    # Check the format before the other fields, which a newer format may have renamed.
    stated = {"format": document.get("format")} if isinstance(document, dict) else document
    if (found := convert(stated, Config, source).format) != FORMAT:
        raise BadInput(
            f"{source} has format {found}, and this agent knows only {FORMAT}",
            f"Upgrade k0s-agent, or write the file in format {FORMAT}.",
        )
    config = convert(document, Config, source)
    if faults := [
        *_blanks(document.get("metrics") or {}),
        *_faults(config),
        *_download_faults(config.downloads),
        *_reboot_faults(config.reboot),
    ]:
        raise refusal(faults, source)
    return _normalised(config, path.absolute().parent)


def _normalised(config: Config, folder: Path) -> Config:
    """Return the config with each value in canonical form, and with relative paths resolved against `folder`."""

    def path(file: str) -> str:
        return file and str(folder / file)

    address, tls, proxy = config.metrics.address, config.metrics.tls, config.downloads.proxy
    return replace(
        config,
        metrics=Metrics(
            address=f"0.0.0.0{address}" if address.startswith(":") else address,
            tls=tls and Tls(path(tls.certificate), path(tls.key), tls.client_ca and path(tls.client_ca)),
        ),
        # Without its slash, https://mirror.example would also allow https://mirror.example.net.
        allowed_urls=tuple(url if url.count("/") > 2 else f"{url}/" for url in config.allowed_urls),
        allowed_directories=tuple(
            os.path.normpath(f"/{each.lstrip('/')}") for each in config.allowed_directories
        ),
        trusted_keys=tuple(map(path, config.trusted_keys)),
        downloads=Downloads(
            proxy=proxy and replace(proxy, password_file=path(proxy.password_file)),
            ca_files=tuple(map(path, config.downloads.ca_files)),
            credentials=tuple(
                replace(each, password_file=path(each.password_file), token_file=path(each.token_file))
                for each in config.downloads.credentials
            ),
        ),
    )


def _blanks(metrics: Json) -> Iterator[str]:
    """Report the keys under `metrics` that are present but have no value.

    Such a key would get its default, which serves anyone on every interface. The author may not have meant
    that.
    """
    if metrics.get("address", "") is None:
        yield 'metrics.address has no value: write host:port, or "" for no metrics'
    if metrics.get("tls", {}) is None:
        yield "metrics.tls has no value: give it a certificate and a key, or remove it"
    elif metrics.get("tls", {}).get("clientCA", "") is None:
        yield "metrics.tls.clientCA has no value: give it a path, or remove it"


def _faults(config: Config) -> Iterator[str]:
    address = _ADDRESS.fullmatch(config.metrics.address)
    if config.metrics.address and not (address and 0 < int(address[2]) < 65536):
        yield f'metrics.address must be host:port, or "" for no metrics, not {config.metrics.address!r}'
    if tls := config.metrics.tls:
        for name, file in (("certificate", tls.certificate), ("key", tls.key), ("clientCA", tls.client_ca)):
            if file is not None and not _is_path(file):
                yield f"metrics.tls.{name} must be the path of a PEM file"
    prefixes = {"allowedUrls": config.allowed_urls, "unsignedBundleUrls": config.unsigned_bundle_urls}
    for name, urls in prefixes.items():
        for at, url in enumerate(urls):
            if not _URL_PREFIX.fullmatch(url) or "*" in url:
                yield (
                    f"{name}[{at}] must start with https://, http:// or file:///, "
                    "and have no wildcard, space or password"
                )
    for at, directory in enumerate(config.allowed_directories):
        if not directory.startswith("/") or ".." in directory.split("/") or "*" in directory:
            yield f"allowedDirectories[{at}] must be an absolute path with no `..` or `*`, not {directory!r}"
    for at, key in enumerate(config.trusted_keys):
        if not _is_path(key):
            yield f"trustedKeys[{at}] must be the path of a file that holds a PEM public key"
    if fault := text_fault(constraints.DURATION, config.hook_timeout, "hookTimeout"):
        yield fault
    elif config.hook_timeout == "0" or not 0 < seconds(config.hook_timeout) <= 24 * 3600:
        yield "hookTimeout must be longer than zero, and at most 24h"


def _download_faults(downloads: Downloads) -> Iterator[str]:
    """Report what is wrong under `downloads`.

    No message quotes a value, which could be a misplaced secret.
    """
    files = {f"downloads.caFiles[{at}]": file or "\0" for at, file in enumerate(downloads.ca_files)}
    if proxy := downloads.proxy:
        files["downloads.proxy.passwordFile"] = proxy.password_file
        if not _PROXY.fullmatch(proxy.url):
            yield "downloads.proxy.url must be http://host:port or https://host:port, with no password"
        if bool(proxy.username) != bool(proxy.password_file):
            yield "downloads.proxy needs both username and passwordFile, or neither"
        for at, host in enumerate(proxy.bypass):
            if not _HOST.fullmatch(host):
                yield f"downloads.proxy.bypass[{at}] must be a host's name or address, or .domain"
    for at, each in enumerate(downloads.credentials):
        name = f"downloads.credentials[{at}]"
        files |= {f"{name}.passwordFile": each.password_file, f"{name}.tokenFile": each.token_file}
        if not (each.url.startswith("http") and _URL_PREFIX.fullmatch(each.url)) or "*" in each.url:
            yield f"{name}.url must start with https:// or http://, and have no wildcard, space or password"
        if not bool(each.username) == bool(each.password_file) != bool(each.token_file):
            yield f"{name} needs either username and passwordFile, or tokenFile"
    yield from (
        f"{name} must be the path of a file" for name, file in files.items() if file and not _is_path(file)
    )


def _reboot_faults(reboot: RebootSettings) -> Iterator[str]:
    for name, words in (("command", reboot.command), ("signalCommand", reboot.signal_command)):
        if words and (not re.fullmatch(r"/.+|[^\s/]+", words[0]) or "\0" in "".join(words)):
            yield f"reboot.{name} must list a program and then each argument, as in [systemctl, reboot]"
    if reboot.signal_file and not (reboot.signal_file.startswith("/") and _is_path(reboot.signal_file)):
        yield "reboot.signalFile must be an absolute path"


def _is_path(text: str) -> bool:
    """Whether the text could be a file's path, and is not PEM content that was pasted in its place."""
    return bool(text) and "-----" not in text and "\0" not in text
