"""What the coordinator and the hosts both need to know about the URL of a list of releases, or a URL in one."""

import re

_LOGIN = re.compile(r"^([A-Za-z]+://)[^/?#]*@")


def without_login(url: str) -> str:
    """The same URL with no user name or password. A host supplies its own, from `downloads.credentials`."""
    return _LOGIN.sub(r"\1", url)


def address_of(url: str) -> str:
    """The scheme, host and path: enough to identify a list, and not enough to log in to its server."""
    return re.split("[?#]", without_login(url), maxsplit=1)[0]


def is_plain_http(url: str | None) -> bool:
    """Whether anyone on the network could alter what this URL returns."""
    return url is not None and url.lower().startswith("http:")
