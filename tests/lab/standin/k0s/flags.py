"""Command-line flags, read as k0s's flag library reads them."""

import re

from .common import Failure
from .release import since

# A flag's default also gives its kind: a bool takes no separate value, and a list may repeat.
COMMON = {"data-dir": "/var/lib/k0s", "status-socket": "", "debug": False, "verbose": False}
CONFIG = {"config": ""}
WORKER = {
    "cri-socket": "",
    "enable-cloud-provider": False,
    "iptables-mode": "",
    "kubelet-extra-args": "",
    "labels": [],
    "logging": [],
    "profile": "default",
    "taints": [],
    "token-file": "",
    **({"kubelet-root-dir": ""} if since("1.31.8") else {}),
}
CONTROLLER = {
    **WORKER,
    **CONFIG,
    "disable-components": [],
    "enable-dynamic-config": False,
    "enable-k0s-cloud-provider": False,
    "enable-metrics-scraper": False,
    "enable-worker": False,
    "kube-controller-manager-extra-args": "",
    "no-taints": False,
    "single": False,
}
_SHORT = {"c": "config", "d": "debug", "e": "env", "l": "logging", "o": "out", "v": "verbose"}
_BOOLEANS = {"1": True, "t": True, "true": True, "0": False, "f": False, "false": False}


class Flags:
    def __init__(self, argv: list[str], known: dict) -> None:
        self.defaults = COMMON | known
        self.given: dict = {}
        self.words: list[str] = []
        rest = list(argv)
        while rest:
            word = rest.pop(0)
            if word.startswith("--"):
                name, equals, value = word[2:].partition("=")
                self._take(name, value if equals else None, rest)
            elif word.startswith("-") and word != "-":
                name = _SHORT.get(word[1], word[1])
                name = "output" if name == "out" and "output" in known else name
                self._take(name, word[2:].removeprefix("=") or None, rest)
            else:
                self.words.append(word)

    def __getitem__(self, name: str):
        return self.given.get(name, self.defaults.get(name))

    def _take(self, name: str, value: str | None, rest: list[str]) -> None:
        if name not in self.defaults:
            raise Failure(f"unknown flag: --{name}")
        default = self.defaults[name]
        if isinstance(default, bool):
            text = "true" if value is None else value.lower()
            if text not in _BOOLEANS:
                raise Failure(f'invalid argument "{value}" for "--{name}" flag')
            self.given[name] = _BOOLEANS[text]
            return
        if value is None:
            if not rest:
                raise Failure(f"flag needs an argument: --{name}")
            value = rest.pop(0)
        if isinstance(default, list):
            items = [value] if name == "env" else [item for item in value.split(",") if item]
            self.given.setdefault(name, []).extend(items)
        else:
            self.given[name] = value


def extra_args(text: str) -> dict[str, str]:
    """`--v=2 --a` as {"v": "2", "a": "true"}."""
    pairs = (word.lstrip("-").partition("=") for word in text.split())
    return {name: value if equals else "true" for name, equals, value in pairs}


def seconds(duration: str) -> float:
    units = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
    part = r"(\d+(?:\.\d+)?)(ms|s|m|h)"
    if not re.fullmatch(f"0|({part})+", duration):
        raise Failure(f'time: invalid duration "{duration}"')
    return sum(float(count) * units[unit] for count, unit in re.findall(part, duration))
