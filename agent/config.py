"""The agent's own settings on one host. An ordinary host needs none."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from agent import paths
from agent.api import constraints
from agent.api.documents import convert, load_written, read_text, refusal
from agent.api.errors import BadInput
from agent.api.meta import Data
from agent.api.units import seconds
from agent.api.validation import text_fault

FORMAT = 1

_ADDRESS = re.compile(r"(\[[0-9a-fA-F:.]+\]|[-A-Za-z0-9.]*):([0-9]{1,5})")
_URL_PREFIX = re.compile(r"(https?://[^/\s?#@]+|file://(?=/))(/\S*)?")


class Metrics(Data, frozen=True):
    # host:port, or "" for no metrics.
    address: str = "0.0.0.0:9853"


class Config(Data, frozen=True):
    format: int = FORMAT
    metrics: Metrics = Metrics()
    # Prefixes. With none, any URL is allowed.
    allowed_urls: tuple[str, ...] = ()
    allowed_directories: tuple[str, ...] = ("/etc/kubernetes", "/var/lib", "/var/log", "/opt", "/srv", "/mnt")
    # Paths of PEM public keys. With any, a binary needs a signature.
    trusted_keys: tuple[str, ...] = ()
    # A duration, for `agent.api.units.seconds`.
    hook_timeout: str = "5m"


def load_config(path: Path | None) -> Config:
    """The settings in that file, or else in the default file, which alone may be missing."""
    if path is None:
        # A dangling link is a lost config, and to go on would lift its restrictions.
        if not os.path.lexists(paths.CONFIG_FILE):
            return Config()
        path = paths.CONFIG_FILE
    source = str(path)
    documents = load_written(read_text(path), source)
    if len(documents) > 1:
        raise BadInput(f"{source} has {len(documents)} YAML documents", "Merge them into one.")
    document = documents[0] if documents else {}
    # Before the other fields, which a newer format may have renamed.
    stated = {"format": document.get("format")} if isinstance(document, dict) else document
    if (found := convert(stated, Config, source).format) != FORMAT:
        raise BadInput(
            f"{source} has format {found}, and this agent knows only {FORMAT}",
            f"Upgrade k0s-agent, or write the file in format {FORMAT}.",
        )
    config = convert(document, Config, source)
    # Someone who blanks the address may mean "off", and the default listens on every interface.
    if (document.get("metrics") or {}).get("address", "") is None:
        raise BadInput(f"{source}: metrics.address has no value", 'Write host:port, or "" for no metrics.')
    if faults := [fault for fault in _faults(config) if fault]:
        raise refusal(faults, source)
    address = config.metrics.address
    return replace(
        config,
        metrics=Metrics(f"0.0.0.0{address}" if address.startswith(":") else address),
        # Without its slash, https://mirror.example would also allow https://mirror.example.net.
        allowed_urls=tuple(url if url.count("/") > 2 else f"{url}/" for url in config.allowed_urls),
        allowed_directories=tuple(
            os.path.normpath(f"/{each.lstrip('/')}") for each in config.allowed_directories
        ),
        trusted_keys=tuple(str(path.absolute().parent / key) for key in config.trusted_keys),
    )


def _faults(config: Config) -> Iterator[str]:
    address = _ADDRESS.fullmatch(config.metrics.address)
    if config.metrics.address and not (address and 0 < int(address[2]) < 65536):
        yield f'metrics.address must be host:port, or "" for no metrics, not {config.metrics.address!r}'
    for at, url in enumerate(config.allowed_urls):
        if not _URL_PREFIX.fullmatch(url) or "*" in url:
            yield (
                f"allowedUrls[{at}] must start with https://, http:// or file:///, "
                "and have no wildcard, space or password"
            )
    for at, directory in enumerate(config.allowed_directories):
        if not directory.startswith("/") or ".." in directory.split("/") or "*" in directory:
            yield f"allowedDirectories[{at}] must be an absolute path with no `..` or `*`, not {directory!r}"
    for at, key in enumerate(config.trusted_keys):
        if not key or "-----" in key:
            yield f"trustedKeys[{at}] must be the path of a file that holds a PEM public key"
    if fault := text_fault(constraints.DURATION, config.hook_timeout, "hookTimeout"):
        yield fault
    elif config.hook_timeout == "0" or not 0 < seconds(config.hook_timeout) <= 24 * 3600:
        yield "hookTimeout must be longer than zero, and at most 24h"
