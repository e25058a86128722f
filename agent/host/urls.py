"""Which addresses a host may download from, and how they are shown."""

import re
from collections.abc import Sequence

import httpx

from agent.api.errors import BadInput
from agent.paths import CONFIG_FILE


def shown(url: str) -> str:
    """The URL without its credentials and query, which may hold a token."""
    return re.split("[?#]", re.sub("//[^/]*@", "//", url, count=1))[0]


def parse(url: str) -> httpx.URL:
    """The URL as the HTTP client reads it, so that what is checked is what is requested."""
    try:
        parsed = httpx.URL(url)
        remote = parsed.scheme in ("https", "http") and parsed.host
        local = parsed.scheme == "file" and parsed.host in ("", "localhost") and parsed.path.startswith("/")
    except (httpx.InvalidURL, ValueError):
        remote = local = False
    if not (remote or local) or "\0" in parsed.path:
        # In a malformed URL, a password may hold a slash.
        raise BadInput(
            f"{shown(re.sub('//.*@', '//', url))} is not a URL that can be downloaded",
            "Write https://host/path, http://host/path or file:///path.",
        )
    return parsed


def check_allowed(url: str, prefixes: Sequence[str]) -> None:
    """Refuse a URL that is under none of the prefixes. With no prefixes, any will do."""
    parsed = parse(url)
    if prefixes and not any(is_under(parsed, parse(prefix)) for prefix in prefixes):
        raise BadInput(
            f"{shown(url)} is not among this host's allowed URLs ({', '.join(map(shown, prefixes))})",
            f"Use an allowed URL, or add this one to allowedUrls in {CONFIG_FILE}.",
        )


def is_under(url: httpx.URL, prefix: httpx.URL) -> bool:
    segments, wanted = _segments(url), _segments(prefix)
    # Plain dot segments are resolved by now. Encoded ones are not, and a server may resolve them.
    if any(segment.partition(";")[0] == ".." for segment in segments):
        return False
    return _origin(url) == _origin(prefix) and segments[: len(wanted)] == wanted


def _origin(url: httpx.URL) -> tuple[str, str, int | None]:
    return url.scheme, url.host, url.port or {"https": 443, "http": 80}.get(url.scheme)


def _segments(url: httpx.URL) -> list[str]:
    return [segment for segment in re.split(r"[/\\]", url.path) if segment]
