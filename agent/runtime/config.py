"""The agent's config file on a host. An ordinary host needs no such file."""

import posixpath
import re
from typing import Annotated

from msgspec import field

from agent.api.formats import duration
from agent.api.meta import Data
from agent.api.rules import AllOf, Require, Respell, Rule, Text, obeys

FORMAT = 1

_LONGEST = 4096


def _text(pattern: str, wanted: str) -> Rule:
    """A format whose messages do not quote the value, which could be a misplaced secret."""
    return Text(pattern, _LONGEST, wanted, secret=True)


def _file(content: str = "", *, optional: bool = False) -> Rule:
    """A file's path, and not PEM content that was pasted in its place."""
    return Require(
        lambda text: (text or optional) and "-----" not in text and "\0" not in text,
        f"must be the path of a file{content}",
    )


def _url_prefix(start: str, schemes: str) -> Rule:
    """A URL prefix that begins with the pattern `start`. `schemes` describes that pattern in the error message."""
    return Require(
        lambda url: re.fullmatch(rf"({start})(/\S*)?", url) and "*" not in url,
        f"must start with {schemes}, and have no wildcard, space or password",
    )


def _has_valid_port(address: str) -> bool:
    return not address or 0 < int(address.rpartition(":")[2]) < 65536


def _is_command(words: tuple[str, ...]) -> bool:
    """Whether the list is empty, or begins with a program's absolute path or bare name and has no NUL."""
    return not words or (re.fullmatch(r"/.+|[^\s/]+", words[0]) is not None and "\0" not in "".join(words))


_SERVER = r"https?://[^/\s?#@]+"
_ANY_PREFIX = _url_prefix(f"{_SERVER}|file://(?=/)", "https://, http:// or file:///")
_ADDRESS = AllOf(
    Text(r"((\[[0-9a-fA-F:.]+\]|[-A-Za-z0-9.]*):[0-9]{1,5})?", _LONGEST, 'host:port, or "" for no metrics'),
    Require(_has_valid_port, "must be host:port, with a port from 1 to 65535"),
    Respell(lambda address: f"0.0.0.0{address}" if address.startswith(":") else address),
)
_DIRECTORY = Text(
    r"(?!(?s:.*)/\.\.(/|\Z))/[^*]*",
    _LONGEST,
    "an absolute path with no `..` or `*`",
    canonical=lambda path: posixpath.normpath(f"/{path.lstrip('/')}"),
)

# Without its slash, https://mirror.example would also allow https://mirror.example.net.
_AllowedUrl = Annotated[
    str, obeys(_ANY_PREFIX, Respell(lambda url: url if url.count("/") > 2 else f"{url}/"))
]
_PemFile = Annotated[str, obeys(_file(" in PEM form"))]
_SecretFile = Annotated[str, obeys(_file(optional=True))]
_ProxiedHost = Annotated[str, obeys(_text("[-A-Za-z0-9.:]+", "a host's name or address, or .domain"))]
_Command = Annotated[
    tuple[str, ...],
    obeys(Require(_is_command, "must list a program and then each argument, as in [systemctl, reboot]")),
]


class Tls(Data):
    """The paths of the PEM files with which the metrics are served over TLS."""

    certificate: _PemFile
    key: _PemFile
    # If set, a client needs a certificate that one of these authorities signed.
    client_ca: _PemFile | None = field(default=None, name="clientCA")


class Metrics(Data):
    # The host:port to listen on, or "" to serve no metrics.
    address: Annotated[str, obeys(_ADDRESS)] = "0.0.0.0:9853"
    tls: Tls | None = None


class Proxy(Data):
    url: Annotated[
        str, obeys(_text(f"{_SERVER}/?", "http://host:port or https://host:port, with no password"))
    ]
    username: str = ""
    password_file: _SecretFile = ""
    # Hosts that are reached without the proxy. A name with a leading dot stands for a whole domain.
    bypass: tuple[_ProxiedHost, ...] = ()

    RULES = (
        Require(
            lambda proxy: bool(proxy.username) == bool(proxy.password_file),
            "needs both username and passwordFile, or neither",
        ),
    )


class Credential(Data):
    """A login for the URLs under a prefix. Secrets stay in files, so that this config holds none."""

    url: Annotated[str, obeys(_url_prefix(_SERVER, "https:// or http://"))]
    username: str = ""
    password_file: _SecretFile = ""
    token_file: _SecretFile = ""

    RULES = (
        Require(
            lambda login: bool(login.username) == bool(login.password_file) != bool(login.token_file),
            "needs either username and passwordFile, or tokenFile",
        ),
    )


class Downloads(Data):
    # If set, this replaces any proxy that the environment names.
    proxy: Proxy | None = None
    # Certificates that are trusted in addition to the system's.
    ca_files: tuple[_PemFile, ...] = ()
    credentials: tuple[Credential, ...] = ()


class RebootSettings(Data):
    # The command that reboots the host. If empty, the init system's own command is used.
    command: _Command = ()
    # These add to the usual signals that a reboot is needed: a file that then exists, or a command that then
    # exits 0.
    signal_file: Annotated[str, obeys(_text(r"(/[^\x00]*)?", "an absolute path"))] = ""
    signal_command: _Command = ()


class Config(Data):
    format: int = FORMAT
    metrics: Metrics = Metrics()
    # The URL prefixes that the host may download from. If empty, any URL is allowed.
    allowed_urls: tuple[_AllowedUrl, ...] = ()
    allowed_directories: tuple[Annotated[str, obeys(_DIRECTORY)], ...] = (
        "/etc/kubernetes",
        "/var/lib",
        "/var/log",
        "/opt",
        "/srv",
        "/mnt",
    )
    # Public keys. If any is listed, binaries and image bundles need a signature.
    trusted_keys: tuple[_PemFile, ...] = ()
    downloads: Downloads = Downloads()
    hook_timeout: Annotated[str, obeys(duration(most_hours=24))] = "5m"
    # An image bundle whose URL has one of these prefixes needs no signature.
    unsigned_bundle_urls: tuple[Annotated[str, obeys(_ANY_PREFIX)], ...] = ()
    reboot: RebootSettings = RebootSettings()
