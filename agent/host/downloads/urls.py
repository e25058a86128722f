"""Which addresses a host may download from."""

import re
from collections.abc import Sequence

import httpx

from agent.api.errors import BadInput
from agent.api.masking import is_plain_http, mask
from agent.runtime.config import Config
from agent.runtime.paths import CONFIG_FILE


def parse(url: str) -> httpx.URL:
    """The URL as the HTTP client reads it, so that what is checked is what is requested."""
    try:
        parsed = httpx.URL(url)
        remote = parsed.scheme in ("https", "http") and parsed.host
        local = parsed.scheme == "file" and parsed.host in ("", "localhost") and parsed.path.startswith("/")
    except (httpx.InvalidURL, ValueError):
        remote = local = False
    if not (remote or local) or "\0" in parsed.path:
        # In a malformed URL, a password may hold a space, where `mask` would take it to end.
        address = re.sub("^([^/]*//).*@", r"\1", url)
        raise BadInput(
            f"{mask(address)} is not a URL that can be downloaded",
            "Write https://host/path, http://host/path or file:///path.",
        )
    return parsed


def check_allowed(url: str, prefixes: Sequence[str]) -> None:
    """Refuse a URL that is under none of the prefixes. With no prefixes, any will do."""
    parse(url)
    if prefixes and not is_listed(url, prefixes):
        raise BadInput(
            f"{mask(url)} is not among this host's allowed URLs ({', '.join(map(mask, prefixes))})",
            f"Use an allowed URL, or add this one to allowedUrls in {CONFIG_FILE}.",
        )


def is_listed(url: str, prefixes: Sequence[str]) -> bool:
    return any(is_under(parse(url), parse(prefix)) for prefix in prefixes)


def check_list_trusted(release_list: str | None, config: Config, bundle: str | None = None) -> None:
    """Refuse a binary, or the bundle at that URL, which anyone on the network could have chosen.

    A checksum proves nothing here, because it comes from the same list as the URL. A list that is read over https
    cannot be redirected to http: see `Remote.read`.
    """
    if not (release_list and is_plain_http(release_list)) or is_listed(release_list, config.allowed_urls):
        return
    exempt = bundle is not None and is_listed(bundle, config.unsigned_bundle_urls)
    if config.trusted_keys and not exempt:
        return
    sign = (
        "sign the bundle and take it out of unsignedBundleUrls"
        if exempt
        else "set trustedKeys to require a signature"
    )
    raise BadInput(
        f"the list of releases {mask(release_list)} is read over plain http, so anyone on the network could choose "
        f"{'the images that run' if bundle else 'what runs as root'} on this host",
        f"Use https in spec.follow.url. Or, in {CONFIG_FILE} on each host, {sign}, or name the list and its downloads "
        "in allowedUrls; then restart k0s-agent and run `agentctl retry`.",
    )


def is_under(url: httpx.URL, prefix: httpx.URL) -> bool:
    """Whether the URL has the prefix's scheme, host and port, and its path begins with the prefix's whole segments."""
    segments, wanted = _segments(url), _segments(prefix)
    # Plain dot segments are resolved by now. Encoded ones are not, and a server may resolve them.
    if any(segment.partition(";")[0] == ".." for segment in segments):
        return False
    return _origin(url) == _origin(prefix) and segments[: len(wanted)] == wanted


def _origin(url: httpx.URL) -> tuple[str, str, int | None]:
    return url.scheme, url.host, url.port or {"https": 443, "http": 80}.get(url.scheme)


def _segments(url: httpx.URL) -> list[str]:
    return [segment for segment in re.split(r"[/\\]", url.path) if segment]
