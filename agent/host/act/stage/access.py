"""How this host reaches a mirror: the CAs that it trusts, its proxy, and its logins."""

import base64
import re
import ssl
from contextlib import suppress
from pathlib import Path

import httpx

from agent import __version__
from agent.api.errors import AgentError
from agent.config import Downloads, Proxy
from agent.files import as_text, open_regular
from agent.host.act.stage.urls import is_under, parse
from agent.paths import CONFIG_FILE

SECRET_LIMIT = 1 << 14
# A bundled Python looks for certificates under its own prefix, and not where the distribution keeps them.
_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
)
_REMEDY = f"Correct that file, or `downloads` in {CONFIG_FILE}."


def new_client(settings: Downloads, timeout: float) -> httpx.Client:
    tls, proxy = _trust(settings), settings.proxy
    headers = {"User-Agent": f"k0s-agent/{__version__}", "Accept-Encoding": "identity"}
    try:
        return httpx.Client(
            verify=tls,
            timeout=timeout,
            headers=headers,
            trust_env=proxy is None,
            proxy=_through(proxy, tls) if proxy else None,
            mounts=dict.fromkeys(map(_pattern, proxy.bypass if proxy else ())),
        )
    except (ValueError, ImportError, httpx.InvalidURL):
        # The error's own text may hold the proxy's password.
        variables = "HTTPS_PROXY, HTTP_PROXY, ALL_PROXY and NO_PROXY"
        where = f"downloads.proxy in {CONFIG_FILE}" if proxy else variables
        raise AgentError(
            "the agent's proxy settings cannot be used", f"Check {where}. SOCKS is not supported."
        ) from None


def _trust(settings: Downloads) -> ssl.SSLContext:
    tls = ssl.create_default_context()
    # Python 3.13 would refuse many a company's CA that curl accepts.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    for bundle in _SYSTEM_BUNDLES:
        with suppress(OSError):
            tls.load_verify_locations(bundle)
    for path in settings.ca_files:
        try:
            # OpenSSL would wait for ever on a pipe.
            open_regular(Path(path)).close()
            tls.load_verify_locations(path)
        except ssl.SSLError:
            raise AgentError(f"{path} holds no certificate in PEM", _REMEDY) from None
        except OSError as error:
            raise AgentError(f"cannot read the CA file {path}: {error.strerror}", _REMEDY) from None
    return tls


def _through(proxy: Proxy, tls: ssl.SSLContext) -> httpx.Proxy:
    login = (proxy.username, _secret(proxy.password_file)) if proxy.username else None
    return httpx.Proxy(proxy.url, auth=login, ssl_context=tls if proxy.url.startswith("https") else None)


def _pattern(host: str) -> str:
    if host.count(":") > 1:
        return f"all://[{host}]"
    return f"all://*{host}" if host.startswith(".") else f"all://{host}"


def authorization(url: httpx.URL, settings: Downloads) -> str:
    """The header for the longest prefix that the URL is under. Empty if there is none."""
    matching = [each for each in settings.credentials if is_under(url, parse(each.url))]
    if not matching:
        return ""
    login = max(matching, key=lambda each: len(parse(each.url).path))
    if not login.token_file:
        pair = f"{login.username}:{_secret(login.password_file)}"
        return f"Basic {base64.b64encode(pair.encode()).decode()}"
    # The HTTP library would refuse a token with other characters, and quote it in its error.
    if not re.fullmatch("[!-~]+", token := _secret(login.token_file).strip()):
        raise AgentError(f"{login.token_file} holds more than a token", _REMEDY)
    return f"Bearer {token}"


def _secret(path: str) -> str:
    """Read at each use, so that it can be renewed with no restart."""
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
