"""Chooses the proxy for a download: from the agent's config, else its environment, else k0s's environment."""

import ipaddress
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import httpx

from agent.k0s.service import service_environment
from agent.runtime.config import Downloads
from agent.runtime.paths import CONFIG_FILE

_SCHEMES = ("http", "https")


class Proxies(NamedTuple):
    # Where the settings came from, for error messages.
    origin: str
    # The proxy's URL for each scheme of download URL. A proxy's URL may contain a password.
    urls: dict[str, str]
    # Entries of NO_PROXY.
    no_proxy: tuple[str, ...] = ()
    # Entries of `downloads.proxy.bypass`. Unlike in NO_PROXY, a plain name does not match its subdomains.
    bypass: tuple[str, ...] = ()

    def url_for(self, url: httpx.URL) -> str:
        """Return the URL of the proxy to use, or "" if the host is reached directly."""
        bypassed = any(
            url.host.endswith(each) if each[0] == "." else url.host == each for each in self.bypass
        )
        if bypassed or any(_covers(entry, url) for entry in self.no_proxy):
            return ""
        return self.urls.get(url.scheme, "")


def find_proxies(settings: Downloads) -> Proxies:
    if proxy := settings.proxy:
        origin, bypass = f"downloads.proxy in {CONFIG_FILE}", tuple(map(str.lower, proxy.bypass))
        return Proxies(origin, dict.fromkeys(_SCHEMES, proxy.url), bypass=bypass)
    # The agent's own environment is read with curl's precedence: lower case first, then ALL_PROXY.
    names = {each: (f"{each}_proxy", f"{each.upper()}_PROXY", "all_proxy", "ALL_PROXY") for each in _SCHEMES}
    own = {scheme: url for scheme in _SCHEMES if (url := _first(os.environ, *names[scheme]))}
    no_proxy = _entries(_first(os.environ, "no_proxy", "NO_PROXY"))
    if own:
        return Proxies("the agent's environment", own, no_proxy)
    # k0s's environment is read as Go, and therefore Autopilot, reads it: upper case first, no ALL_PROXY, and
    # no proxy for loopback.
    env = service_environment()
    urls = {scheme: _first(env, f"{scheme.upper()}_PROXY", f"{scheme}_proxy") for scheme in _SCHEMES}
    no_proxy += (*_entries(_first(env, "NO_PROXY", "no_proxy")), "localhost", "127.0.0.0/8", "::1")
    return Proxies("the environment of k0s's service", urls, no_proxy)


def _first(env: Mapping[str, str], *names: str) -> str:
    return next(filter(None, map(env.get, names)), "")


def _entries(text: str) -> tuple[str, ...]:
    return tuple(text.lower().replace(",", " ").split())


def _covers(entry: str, url: httpx.URL) -> bool:
    entry = entry.removeprefix(f"{url.scheme}://")
    if found := re.fullmatch(r"(\[.*\]|[^:]*):([0-9]{1,5})", entry):
        if int(found[2]) != (url.port or {"http": 80, "https": 443}.get(url.scheme)):
            return False
        entry = found[1]
    with suppress(ValueError):
        network = ipaddress.ip_network(entry.strip("[]"), strict=False)
        return ipaddress.ip_address(url.host) in network
    domain = entry.removeprefix("*")
    return entry == "*" or url.host == domain or url.host.endswith(f".{domain.removeprefix('.')}")
