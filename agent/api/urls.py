"""Helpers for the URLs of release lists and of the files in them, shared by the coordinator and the hosts."""

import re

_LOGIN = re.compile(r"^([A-Za-z]+://)[^/?#]*@")


def without_login(url: str) -> str:
    """Return the URL without its user name and password. A host supplies its own, from `downloads.credentials`."""
    return _LOGIN.sub(r"\1", url)


def address_of(url: str) -> str:
    """Return only the scheme, host and path, which identify a release list without revealing its credentials."""
    return re.split("[?#]", without_login(url), maxsplit=1)[0]


def is_plain_http(url: str | None) -> bool:
    """Whether anyone on the network could alter what this URL returns."""
    return url is not None and url.lower().startswith("http:")
