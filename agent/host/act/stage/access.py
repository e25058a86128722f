"""The HTTP client for mirrors: the CAs that this host trusts, its proxy, and its credentials."""

import base64
import re
import ssl
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import httpx

from agent import __version__
from agent.api.errors import AgentError
from agent.host.act.stage.proxies import find_proxies
from agent.host.urls import is_under, parse
from agent.runtime.config import Downloads
from agent.runtime.files import as_text, open_regular
from agent.runtime.paths import CONFIG_FILE

SECRET_LIMIT = 1 << 14
# A bundled Python looks for certificates under its own prefix, and not where the distribution keeps them.
_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
)
_REMEDY = f"Correct that file, or `downloads` in {CONFIG_FILE}."


class ProxyTransport(httpx.BaseTransport):
    """A transport that chooses the proxy for each request, since a redirect may lead to a host with another
    proxy.
    """

    def __init__(self, settings: Downloads) -> None:
        self._settings, self._proxies = settings, find_proxies(settings)
        # Keyed by the proxy's URL, and by whether the request is https.
        self._transports: dict[tuple[str, bool], httpx.HTTPTransport] = {}
        # A phrase for error messages that names the last request's proxy. Empty if no proxy was used.
        self.way = ""

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        url, secure = self._proxies.url_for(request.url), request.url.scheme == "https"
        try:
            proxy = self._proxy(url) if url else None
            if (url, secure) not in self._transports:
                # Plain http gets an empty TLS context, which avoids loading the system's certificates.
                tls = (
                    self._tls
                    if secure or self._settings.ca_files
                    else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
                )
                self._transports[url, secure] = httpx.HTTPTransport(verify=tls, proxy=proxy)
        except (ValueError, ImportError, httpx.InvalidURL):
            # The original error is dropped, because its text may contain the proxy's password.
            raise AgentError(
                f"the proxy settings in {self._proxies.origin} cannot be used",
                "Correct the proxy's URL, with any special character of its password percent-encoded. "
                "SOCKS is not supported.",
            ) from None
        self.way = ""
        if proxy:
            address = f"{proxy.url.scheme}://{proxy.url.netloc.decode()}"
            self.way = f" (through the proxy {address}, from {self._proxies.origin})"
        return self._transports[url, secure].handle_request(request)

    def close(self) -> None:
        for transport in self._transports.values():
            transport.close()

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return _trust(self._settings)

    def _proxy(self, text: str) -> httpx.Proxy:
        url, own = httpx.URL(text if "://" in text else f"http://{text}"), self._settings.proxy
        if b"@" in url.raw_path or "@" in url.fragment:
            raise ValueError("a part of the password was taken for the address")
        login = (own.username, _secret(own.password_file)) if own and own.username else None
        return httpx.Proxy(url, auth=login, ssl_context=self._tls if url.scheme == "https" else None)


def new_client(settings: Downloads, timeout: float, router: ProxyTransport | None = None) -> httpx.Client:
    headers = {"User-Agent": f"k0s-agent/{__version__}", "Accept-Encoding": "identity"}
    return httpx.Client(
        transport=router or ProxyTransport(settings), timeout=timeout, headers=headers, trust_env=False
    )


def _trust(settings: Downloads) -> ssl.SSLContext:
    tls = ssl.create_default_context()
    # Python 3.13's strict mode rejects many corporate CAs that curl accepts.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    for bundle in _SYSTEM_BUNDLES:
        with suppress(OSError):
            tls.load_verify_locations(bundle)
    for path in settings.ca_files:
        try:
            # Check that this is a regular file first, because OpenSSL would block for ever on a pipe.
            open_regular(Path(path)).close()
            tls.load_verify_locations(path)
        except ssl.SSLError:
            raise AgentError(f"{path} holds no certificate in PEM", _REMEDY) from None
        except OSError as error:
            raise AgentError(f"cannot read the CA file {path}: {error.strerror}", _REMEDY) from None
    return tls


def authorization(url: httpx.URL, settings: Downloads) -> str:
    """Return the Authorization header from the credentials with the longest matching URL prefix, or ""."""
    matching = [each for each in settings.credentials if is_under(url, parse(each.url))]
    if not matching:
        return ""
    login = max(matching, key=lambda each: len(parse(each.url).path))
    if not login.token_file:
        pair = f"{login.username}:{_secret(login.password_file)}"
        return f"Basic {base64.b64encode(pair.encode()).decode()}"
    # Check the token here, because the HTTP library would quote an invalid token in its error.
    if not re.fullmatch("[!-~]+", token := _secret(login.token_file).strip()):
        raise AgentError(f"{login.token_file} holds more than a token", _REMEDY)
    return f"Bearer {token}"


def _secret(path: str) -> str:
    """Read a password or token. The file is read at each use, so that it can be rotated without a restart."""
    try:
        with open_regular(Path(path)) as file:
            data = file.read(SECRET_LIMIT + 1)
        secret = as_text(data, "strict").rstrip("\r\n")
    except OSError as error:
        raise AgentError(f"cannot read {path}: {error.strerror}", _REMEDY) from None
    except UnicodeDecodeError:
        secret = ""
    if not secret or "\n" in secret or len(data) > SECRET_LIMIT:
        raise AgentError(f"{path} is not one line of text of at most {SECRET_LIMIT >> 10} KiB", _REMEDY)
    return secret
