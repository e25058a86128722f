"""Checks an Upgrade's spec, and gives each value its one spelling."""

import re
from collections import Counter
from collections.abc import Iterable, Sized
from typing import Any

from msgspec.structs import replace

from agent.api import constraints as c
from agent.api.documents import nearest, refusal
from agent.api.meta import Json, Selector
from agent.api.units import seconds
from agent.api.upgrade import Binary, Directory, HostSelection, UpgradeSpec

# The sections of a ClusterConfig's spec. A newer k0s may have more, so only near misses are refused.
_SECTIONS = (
    *("api", "controllerManager", "extensions", "featureGates", "images", "installConfig"),
    *("konnectivity", "network", "scheduler", "storage", "telemetry", "workerProfiles"),
)


def checked(spec: UpgradeSpec, *, need_checksums: bool = True) -> UpgradeSpec:
    """The spec, normalised. Raises BadInput naming every fault."""
    checker = _Checker()
    normal = checker.spec(spec)
    if need_checksums and normal.version and c.VERSION.fits(normal.version):
        checker.faults += [
            f"spec.binaries[{at}].sha256 is missing: only the official release of {normal.version} "
            "is installed without a checksum, so add the file's, from `sha256sum`"
            for at, binary in enumerate(normal.binaries)
            if lacks_checksum(binary, normal.version)
        ]
    if checker.faults:
        raise refusal(checker.faults)
    return normal


def lacks_checksum(binary: Binary, version: str) -> bool:
    """Whether nothing could verify the binary. The official release has a checksum file beside it."""
    official = f"{c.RELEASES}/{version}/k0s-{version}-{binary.arch}"
    return not binary.sha256 and re.sub("%2[Bb]", "+", binary.url) != official


def text_fault(rule: c.Text, text: str, path: str) -> str:
    """Why the text does not fit the rule. Empty if it does."""
    if rule.fits(text):
        return ""
    if len(text) > rule.longest:
        return f"{path} has {len(text)} characters, and must be {rule.wanted} (at most {rule.longest})"
    # A URL may hold a password or a token.
    return f"{path} must be {rule.wanted}" + ("" if rule is c.URL else f", not {text!r}")


class _Checker:
    """Each method notes the faults of one part, and returns that part normalised as far as it can be."""

    def __init__(self) -> None:
        self.faults: list[str] = []

    def spec(self, spec: UpgradeSpec) -> UpgradeSpec:
        if spec.version is None and spec.binaries:
            self.faults.append("spec.version is missing, and spec.binaries needs it")
        elif spec.version is None and not spec.directories and spec.config is None:
            self.faults.append("spec asks for nothing: give version, directories or config")
        if spec.config is not None:
            self._config(spec.config.spec)
        return replace(
            spec,
            version=None if spec.version is None else self._version(spec.version),
            binaries=self._binaries(spec.binaries),
            hosts=None if spec.hosts is None else self._hosts(spec.hosts),
            workers=replace(
                spec.workers,
                max_unavailable=self._budget(spec.workers.max_unavailable),
                probation=self._duration(spec.workers.probation, "spec.workers.probation", may_be_zero=True),
            ),
            probation=self._duration(spec.probation, "spec.probation", may_be_zero=True),
            health_timeout=self._duration(spec.health_timeout, "spec.healthTimeout"),
            prepare_timeout=self._duration(spec.prepare_timeout, "spec.prepareTimeout"),
            drain=replace(spec.drain, timeout=self._duration(spec.drain.timeout, "spec.drain.timeout")),
            directories=self._directories(spec.directories),
        )

    def _fits(self, rule: c.Text, text: str, path: str) -> bool:
        if fault := text_fault(rule, text, path):
            self.faults.append(fault)
        return not fault

    def _at_most(self, items: Sized, most: int, path: str) -> None:
        if len(items) > most:
            self.faults.append(f"{path} has {len(items)} entries, and may have {most}")

    def _unique(self, keys: Iterable[str], path: str) -> None:
        self.faults += [f"{path} lists {key} more than once" for key, n in Counter(keys).items() if n > 1]

    def _version(self, version: str) -> str:
        if self._fits(c.VERSION, version, "spec.version"):
            return f"v{version.removeprefix('v')}"
        # A Kubernetes version, a Node's, or the tag of a k0s image.
        if found := re.fullmatch(r"[vV]?(\d+\.\d+\.\d+)(?:[-+ ]k0s(?:\.(\d+))?)?", version):
            self.faults[-1] += f": did you mean v{found[1]}+k0s.{found[2] or 0}?"
        return version

    def _binaries(self, binaries: tuple[Binary, ...]) -> tuple[Binary, ...]:
        normal = []
        for at, binary in enumerate(binaries):
            path = f"spec.binaries[{at}]"
            self._fits(c.ARCH, binary.arch, f"{path}.arch")
            self._fits(c.URL, binary.url, f"{path}.url")
            self._fits(c.SHA256, binary.sha256, f"{path}.sha256")
            known = (arch for arch, names in c.ARCHITECTURES.items() if binary.arch.lower() in names)
            scheme, colon, rest = binary.url.partition(":")
            normal.append(
                replace(
                    binary,
                    arch=next(known, binary.arch),
                    url=scheme.lower() + colon + rest,
                    sha256=binary.sha256.lower().removeprefix("sha256:"),
                )
            )
        self._unique((binary.arch for binary in normal), "spec.binaries")
        return tuple(normal)

    def _hosts(self, hosts: HostSelection) -> HostSelection:
        if hosts.names == ():
            self.faults.append("spec.hosts.names is empty: name a host, or leave the list out")
        elif hosts.names is None and hosts.selector is None:
            self.faults.append(
                "spec.hosts is empty: give names or a selector, or leave it out for every host"
            )
        self._at_most(hosts.names or (), c.MOST_NAMES, "spec.hosts.names")
        for at, name in enumerate(hosts.names or ()):
            self._fits(c.HOST_NAME, name, f"spec.hosts.names[{at}]")
        if hosts.selector is not None:
            self._selector(hosts.selector, "spec.hosts.selector")
        return hosts

    def _selector(self, selector: Selector, path: str) -> None:
        self._at_most(selector.match_labels, c.MOST_ITEMS, f"{path}.matchLabels")
        self._at_most(selector.match_expressions, c.MOST_ITEMS, f"{path}.matchExpressions")
        for key, value in selector.match_labels.items():
            if self._fits(c.LABEL_KEY, key, f"a key of {path}.matchLabels"):
                self._fits(c.LABEL_VALUE, value, f"{path}.matchLabels.{key}")
        for at, requirement in enumerate(selector.match_expressions):
            here = f"{path}.matchExpressions[{at}]"
            self._fits(c.LABEL_KEY, requirement.key, f"{here}.key")
            self._at_most(requirement.values, c.MOST_NAMES, f"{here}.values")
            for value in requirement.values:
                self._fits(c.LABEL_VALUE, value, f"{here}.values")
            if requirement.operator.endswith("In") != bool(requirement.values):
                need = "takes no" if requirement.values else "needs"
                self.faults.append(f"{here}: the operator {requirement.operator} {need} values")

    def _budget(self, budget: int | str) -> int | str:
        text = str(budget)
        # Left as text, "2" would be taken for 2%.
        return (
            int(text)
            if self._fits(c.BUDGET, text, "spec.workers.maxUnavailable") and "%" not in text
            else budget
        )

    def _duration(self, duration: str, path: str, may_be_zero: bool = False) -> str:
        if not self._fits(c.DURATION, duration, path):
            return duration
        duration = "0s" if duration == "0" else duration
        if seconds(duration) > c.LONGEST_HOURS * 3600:
            self.faults.append(f"{path} must be at most {c.LONGEST_HOURS}h")
        elif not seconds(duration) and not may_be_zero:
            self.faults.append(f"{path} must be longer than zero")
        return duration

    def _directories(self, directories: tuple[Directory, ...]) -> tuple[Directory, ...]:
        self._at_most(directories, c.MOST_ITEMS, "spec.directories")
        normal = tuple(
            self._directory(each, f"spec.directories[{at}]") for at, each in enumerate(directories)
        )
        self._unique((each.path for each in normal), "spec.directories")
        return normal

    def _directory(self, directory: Directory, path: str) -> Directory:
        self._fits(c.OWNER, directory.owner, f"{path}.owner")
        self._at_most(directory.must_contain, c.MOST_ITEMS, f"{path}.mustContain")
        mode = directory.mode
        return replace(
            directory,
            path=self._path(c.ABSOLUTE_PATH, directory.path, f"{path}.path"),
            mode=f"{int(mode, 8):04o}" if self._fits(c.MODE, mode, f"{path}.mode") else mode,
            must_contain=tuple(
                self._path(c.RELATIVE_PATH, name, f"{path}.mustContain[{at}]")
                for at, name in enumerate(directory.must_contain)
            ),
        )

    def _path(self, rule: c.Text, text: str, path: str) -> str:
        parts = [part for part in text.split("/") if part not in ("", ".")]
        if ".." in parts:
            self.faults.append(f"{path} must not contain `..`")
        elif self._fits(rule, text, path):
            return ("/" if text.startswith("/") else "") + "/".join(parts)
        return text

    def _config(self, change: Json) -> None:
        path = "spec.config.spec"
        if not change:
            self.faults.append(f"{path} is empty: name the fields to change")
        for key in change:
            if key in ("apiVersion", "kind", "metadata", "spec"):
                self.faults.append(f"{path}.{key} does not belong here: give only what is under `spec`")
            elif key not in _SECTIONS and (meant := nearest(key, _SECTIONS, cutoff=0.8)):
                self.faults.append(f"{path}.{key} is an unknown field: did you mean {meant}?")
        self._no_nulls(change, path)
        network = self._section(change, "network", path)
        self.faults += [
            f"{path}.network.{key} cannot be changed in a cluster that exists"
            for key in c.FIXED_NETWORK_FIELDS
            if key in network
        ]
        self._named(change, "workerProfiles", path)
        helm = self._section(self._section(change, "extensions", path), "helm", f"{path}.extensions")
        self._named(helm, "repositories", f"{path}.extensions.helm")
        for chart in self._named(helm, "charts", f"{path}.extensions.helm"):
            # By now 1.10 has become 1.1, so it cannot be mended here.
            if not isinstance(chart.get("version", ""), str | None):
                self.faults.append(
                    f"{path}.extensions.helm.charts: the version of {chart['name']} must be text, in quotes"
                )

    def _no_nulls(self, value: Any, path: str) -> None:
        if value is None:
            self.faults.append(f"{path} is null: give it a value, since a change cannot remove a field")
        elif isinstance(value, dict):
            for key, item in value.items():
                self._no_nulls(item, f"{path}.{key}")
        elif isinstance(value, list):
            for at, item in enumerate(value):
                self._no_nulls(item, f"{path}[{at}]")

    def _section(self, parent: Json, key: str, path: str) -> Json:
        section = parent.get(key)
        if not isinstance(section, dict | None):
            self.faults.append(f"{path}.{key} must be a mapping")
        return section if isinstance(section, dict) else {}

    def _named(self, parent: Json, key: str, path: str) -> list[Json]:
        """The entries of a list that merges by name."""
        entries = parent.get(key)
        if not isinstance(entries, list | None):
            self.faults.append(f"{path}.{key} must be a list")
            return []
        named = []
        for at, entry in enumerate(entries or ()):
            if isinstance(entry, dict) and isinstance(entry.get("name"), str) and entry["name"]:
                named.append(entry)
            else:
                self.faults.append(f"{path}.{key}[{at}] needs a name, since this list merges by name")
        self._unique((entry["name"] for entry in named), f"{path}.{key}")
        return named
