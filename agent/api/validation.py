"""Validates the spec of an Upgrade or a Freeze, and normalises an Upgrade's values to one spelling."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence, Sized
from datetime import UTC
from functools import lru_cache
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from agent.api import constraints as c
from agent.api.configpatch import MERGED_BY_NAME, PROFILES, Field, parse_path, path_of, value_at
from agent.api.constraints import EVERY_HOST, FIXED_NETWORK_FIELDS
from agent.api.freeze import LONGEST_REASON, FreezeSpec
from agent.api.meta import Json, Selector, to_json
from agent.api.profiles import FILLED_IN_BY_K0S
from agent.api.units import moment, seconds
from agent.api.upgrade import (
    LONGEST_RETRY,
    Binary,
    Bundle,
    ConfigChange,
    Directory,
    Drain,
    Follow,
    Gate,
    HostSelection,
    Reboot,
    ResourceGate,
    Restart,
    Upgrade,
    UpgradeSpec,
    Window,
    Workers,
)
from agent.runtime.documents import nearest, refusal

# Validation helpers shared by the checkers for each part of a spec.


T = TypeVar("T")


def text_fault(rule: c.Text, text: str, path: str) -> str:
    """Return the error message for a text that breaks the rule, or an empty string if the text is valid."""
    if rule.fits(text):
        return ""
    if len(text) > rule.longest:
        return f"{path} has {len(text)} characters, and must be {rule.wanted} (at most {rule.longest})"
    # Do not quote these values: a URL may hold a password or a token, and someone may have pasted a private
    # key in place of a certificate.
    quoted = "" if rule in (c.URL, c.SERVER_URL, c.CERTIFICATES) else f", not {text!r}"
    return f"{path} must be {rule.wanted}{quoted}"


class Checker:
    """Base class for validators.

    Each method appends its error messages to `faults`. A method that returns a value returns it normalised,
    as far as its errors allow.
    """

    def __init__(self, faults: list[str]) -> None:
        self.faults = faults

    def _fits(self, rule: c.Text, text: str | None, path: str) -> bool:
        if fault := "" if text is None else text_fault(rule, text, path):
            self.faults.append(fault)
        return not fault

    def _at_most(self, items: Sized, path: str, most: int = c.MOST_ITEMS) -> None:
        if len(items) > most:
            self.faults.append(f"{path} has {len(items)} entries, and may have {most}")

    def _entries(self, items: Sequence[T], path: str, most: int = c.MOST_ITEMS) -> list[tuple[T, str]]:
        """Checks the length of a list, and returns each entry with its path."""
        self._at_most(items, path, most)
        return [(item, f"{path}[{at}]") for at, item in enumerate(items)]

    def _unique(self, keys: Iterable[str], path: str) -> None:
        self.faults += [f"{path} lists {key} more than once" for key, n in Counter(keys).items() if n > 1]

    def _selector(self, selector: Selector | None, path: str) -> None:
        if selector is None:
            return
        self._at_most(selector.match_labels, f"{path}.matchLabels")
        requirements = self._entries(selector.match_expressions, f"{path}.matchExpressions")
        for key, value in selector.match_labels.items():
            if self._fits(c.LABEL_KEY, key, f"a key of {path}.matchLabels"):
                self._fits(c.LABEL_VALUE, value, f"{path}.matchLabels.{key}")
        for requirement, here in requirements:
            self._fits(c.LABEL_KEY, requirement.key, f"{here}.key")
            self._at_most(requirement.values, f"{here}.values", c.MOST_NAMES)
            for value in requirement.values:
                self._fits(c.LABEL_VALUE, value, f"{here}.values")
            if requirement.operator.endswith("In") != bool(requirement.values):
                need = "takes no" if requirement.values else "needs"
                self.faults.append(f"{here}: the operator {requirement.operator} {need} values")

    def _duration(
        self, duration: str, path: str, may_be_zero: bool = False, hours: int = c.LONGEST_HOURS
    ) -> str:
        if not self._fits(c.DURATION, duration, path):
            return duration
        duration = "0s" if duration == "0" else duration
        if seconds(duration) > hours * 3600:
            self.faults.append(f"{path} must be at most {hours}h")
        elif not seconds(duration) and not may_be_zero:
            self.faults.append(f"{path} must be longer than zero")
        return duration


# Checks the windows and gates of a spec.


class GateChecker(Checker):
    def windows(self, windows: tuple[Window, ...]) -> tuple[Window, ...]:
        return tuple(self._window(each, path) for each, path in self._entries(windows, "spec.windows"))

    def gates(self, gates: tuple[Gate, ...]) -> tuple[Gate, ...]:
        entries = self._entries(gates, "spec.gates", c.MOST_GATES)
        self._unique((gate.name for gate in gates), "spec.gates")
        for gate, path in entries:
            self._fits(c.NAME, gate.name, f"{path}.name")
            self._duration(gate.timeout, f"{path}.timeout")
            if (gate.resource is None) == (gate.prometheus is None):
                self.faults.append(f"{path} needs either resource or prometheus")
            if gate.resource is not None:
                self._resource(gate.resource, f"{path}.resource")
            if gate.prometheus is not None:
                self._fits(c.SERVER_URL, gate.prometheus.url, f"{path}.prometheus.url")
                self._fits(c.QUERY, gate.prometheus.query, f"{path}.prometheus.query")
                self._fits(c.CERTIFICATES, gate.prometheus.ca, f"{path}.prometheus.ca")
        return gates

    def _window(self, window: Window, path: str) -> Window:
        self._fits(c.START, window.start, f"{path}.start")
        self._fits(c.END, window.end, f"{path}.end")
        start, end = window.start.zfill(5), window.end.zfill(5)
        if start == end:
            self.faults.append(f"{path} starts when it ends: a whole day is 00:00 to 24:00")
        if window.days == ():
            self.faults.append(f"{path}.days is empty: name a day, or leave the list out for every day")
        for day, here in self._entries(window.days or (), f"{path}.days", len(c.DAYS)):
            self._fits(c.DAY, day, here)
        if self._fits(c.TIME_ZONE, window.time_zone, f"{path}.timeZone"):
            # Imported late, to keep it out of a worker's memory.
            from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

            try:
                ZoneInfo(window.time_zone)
            except (ZoneInfoNotFoundError, ValueError, OSError):
                self.faults.append(f"{path}.timeZone must be {c.TIME_ZONE.wanted}, not {window.time_zone!r}")
        days = window.days and tuple(day[:3].title() for day in window.days)
        return replace(window, start=start, end=end, days=days)

    def _resource(self, resource: ResourceGate, path: str) -> None:
        self._fits(c.API_VERSION, resource.api_version, f"{path}.apiVersion")
        self._fits(c.KIND, resource.kind, f"{path}.kind")
        self._fits(c.NAME, resource.namespace, f"{path}.namespace")
        self._fits(c.OBJECT_NAME, resource.name, f"{path}.name")
        self._fits(c.CONDITION, resource.condition, f"{path}.condition")
        self._fits(c.FIELD, resource.path, f"{path}.field")
        self._fits(c.VALUE, resource.equals, f"{path}.equals")
        self._fits(c.VALUE, resource.not_equals, f"{path}.notEquals")
        for value in resource.one_of or ():
            self._fits(c.VALUE, value, f"{path}.in")
        # The Upgrade's status shows whether the gate is open, which would leak the Secret's data.
        if (resource.api_version, resource.kind) == ("v1", "Secret"):
            self.faults.append(f"{path}: a gate may not read Secrets")
        self._selector(resource.selector, f"{path}.selector")
        if resource.selector is not None and resource.name is not None:
            self.faults.append(f"{path} takes a name or a selector, not both")
        if (resource.condition is None) == (resource.path is None):
            self.faults.append(f"{path} needs either condition or field")
        given = sum(each is not None for each in (resource.equals, resource.not_equals, resource.one_of))
        if given > 1 or (not given and resource.path is not None):
            self.faults.append(f"{path} needs one of equals, notEquals and in")
        if resource.one_of == ():
            self.faults.append(f"{path}.in is empty, so the gate could never open")
        self._at_most(resource.one_of or (), f"{path}.in")


# Finds the keys under `spec.hosts` that a manifest leaves without a value.
#
# YAML reads such a key as null. Most likely its last entry was commented out, and treating the key as absent
# would select more hosts than the author meant.


LAST_APPLIED_ANNOTATION = "kubectl.kubernetes.io/last-applied-configuration"

KeyPath = tuple[str, ...]


class _AppliedSpec(msgspec.Struct):
    hosts: Any = msgspec.UNSET


class _Applied(msgspec.Struct):
    spec: _AppliedSpec


def faults_as_written(spec: object) -> list[str]:
    """Return an error message for each null key in a manifest's spec. Call this before the nulls are dropped."""
    return [_fault(path) for path in _null_keys(spec)]


def faults_as_applied(upgrade: Upgrade) -> list[str]:
    """Return an error message for each null key in the manifest from which a stored Upgrade was applied.

    `kubectl apply` drops nulls before it sends the object, so only the last-applied annotation shows them. A
    key that someone has filled in since then is not reported.
    """
    paths = _applied_null_keys(upgrade.metadata.annotations.get(LAST_APPLIED_ANNOTATION))
    stored = {"hosts": to_json(upgrade.spec.hosts)} if paths else {}
    return [_fault(path) for path in paths if _at(stored, path) in (None, {}, [])]


@lru_cache(maxsize=64)
def _applied_null_keys(annotation: str | None) -> list[KeyPath]:
    try:
        hosts = msgspec.json.decode(annotation or "", type=_Applied).spec.hosts
    except (msgspec.DecodeError, RecursionError):
        return []
    return _null_keys({"hosts": hosts})


def _null_keys(spec: object) -> list[KeyPath]:
    selector = ("hosts", "selector")
    labels = _at(spec, (*selector, "matchLabels"))
    paths = [
        ("hosts",),
        (*selector, "matchLabels"),
        (*selector, "matchExpressions"),
        *((*selector, "matchLabels", key) for key in (labels if isinstance(labels, dict) else ())),
    ]
    return [path for path in paths if _at(spec, path, absent=msgspec.UNSET) is None]


def _at(value: object, path: KeyPath, absent: object = None) -> object:
    for key in path:
        if not isinstance(value, dict) or key not in value:
            return absent
        value = value[key]
    return value


def _fault(path: KeyPath) -> str:
    return f"spec.{'.'.join(map(str, path))} is empty: fill it in or remove it. {EVERY_HOST}"


# The paths that `spec.config.remove` may not name.


_FIXED = (("network",), *(("network", name) for name in FIXED_NETWORK_FIELDS))
# These lists do not merge by name. A path into one would match nothing, and so would look already removed.
_PLAIN_LISTS = (("api", "sans"), ("featureGates",))


def refused_removal(field: Field, wanted: Json) -> str | None:
    """Return why a change that also sets `wanted` may not remove the field, or None if it may.

    The reason is worded to follow the field's path in an error message.
    """
    if field in _FIXED:
        return "cannot be changed in a cluster that exists"
    if _is_set(field, wanted):
        return "is also set by spec.config.spec: give the field in only one of them"
    for parent in (field[:depth] for depth in range(1, len(field))):
        if parent in _PLAIN_LISTS or parent[-1] == "rawArgs":
            return f"is inside a list: set {path_of(parent)} to the entries that are to stay"
    return _refused_in_named_list(field) or _refused_in_profile(field)


def _is_set(field: Field, wanted: Json) -> bool:
    parents = (field[:depth] for depth in range(1, len(field)) if field[:depth] not in MERGED_BY_NAME)
    replaced = any(not isinstance(value_at(wanted, parent), dict | None) for parent in parents)
    return replaced or value_at(wanted, field) is not None


def _refused_in_named_list(field: Field) -> str | None:
    for named in MERGED_BY_NAME:
        if named[: len(field)] == field:
            return f"would remove every entry of {path_of(named)}: name each, as in {path_of(named)}.NAME"
        if field[:-2] == named and field[-1] == "name":
            return f"identifies its entry: to remove the entry, give {path_of(field[:-1])}"
    return None


def _refused_in_profile(field: Field) -> str | None:
    if field[:1] != PROFILES or field[2:3] != ("values",):
        return None
    if len(field) == 3:
        return f"would remove every value: name each, as in {path_of(field)}.maxPods"
    if field[3] in FILLED_IN_BY_K0S:
        return "would get a value from k0s, which cannot be verified: set the value that it should have"
    return None


# Validates the spec of an Upgrade or a Freeze, and normalises an Upgrade's values to one spelling.


_Source = TypeVar("_Source", Binary, Bundle)

DEEPEST = 64
# The sections of a ClusterConfig's spec. A newer k0s may add more, so an unknown name is refused only if it
# looks like a misspelling of one of these.
_SECTIONS = (
    *("api", "controllerManager", "extensions", "featureGates", "images", "installConfig"),
    *("konnectivity", "network", "scheduler", "storage", "telemetry", "workerProfiles"),
)


def checked(spec: UpgradeSpec, *, need_checksums: bool = True) -> UpgradeSpec:
    """Return the normalised spec, or raise BadInput with every error in it."""
    checker = _Checker([])
    normal = checker.spec(spec)
    if need_checksums and normal.version and c.VERSION.fits(normal.version):
        checker.faults += [
            f"spec.binaries[{at}].sha256 is missing: only the official release of "
            f"{binary.version or normal.version} is installed without a checksum, so add the file's, from `sha256sum`"
            for at, binary in enumerate(normal.binaries)
            if lacks_checksum(binary, normal.version)
        ]
    if checker.faults:
        raise refusal(checker.faults)
    return normal


def checked_upgrade(upgrade: Upgrade) -> UpgradeSpec:
    """Like `checked`, for a stored Upgrade. It also checks the last applied manifest for null keys under `hosts`."""
    refuse_empty_hosts(upgrade)
    return checked(upgrade.spec)


def refuse_empty_hosts(upgrade: Upgrade) -> None:
    if faults := faults_as_applied(upgrade):
        raise refusal(faults, "the manifest that kubectl last applied")


def freeze_faults(spec: FreezeSpec) -> list[str]:
    checker = _Checker([])
    checker.freeze(spec)
    return checker.faults


def lacks_checksum(binary: Binary, version: str) -> bool:
    """Return whether the binary cannot be verified. An official release needs no sha256: it has a checksum file."""
    version = binary.version or version
    official = f"{c.RELEASES}/{version}/k0s-{version}-{binary.arch}"
    return not binary.sha256 and re.sub("%2[Bb]", "+", binary.url) != official


def _rank(version: str) -> tuple[int | str, ...]:
    """Return a sort key that orders versions as agent.k0s does.

    This layer may not import agent.k0s, so a test keeps the two orders equal.
    """
    release, _, build = version.removeprefix("v").partition("+k0s.")
    numbers, _, early = release.partition("-")
    stage, _, count = early.partition(".")
    suffix = build.lstrip("0123456789")
    padded = re.sub("[0-9]+", lambda number: number[0].zfill(16), suffix)
    own = (not early, stage, int(count or 0), int(build.removesuffix(suffix)), padded, suffix)
    return (*map(int, numbers.split(".")), *own)


class _Checker(Checker):
    def spec(self, spec: UpgradeSpec) -> UpgradeSpec:
        if spec.version is None and spec.binaries:
            self.faults.append("spec.version is missing, and spec.binaries needs it")
        elif spec.version is None and not any(
            (spec.bundles, spec.directories, spec.config, spec.restart, spec.reboot, spec.follow)
        ):
            self.faults.append(
                "spec asks for nothing: give version, follow, bundles, directories, config, restart or reboot"
            )
        if spec.follow and spec.version is not None:
            self.faults.append("spec.follow chooses the version itself: remove it, or spec.version")
        if spec.config is not None:
            self._config_change(spec.config)
        if spec.max_downloads is not None and spec.max_downloads < 1:
            self.faults.append("spec.maxDownloads must be at least 1, or left out for no limit")
        if len(spec.retry or "") > LONGEST_RETRY:
            self.faults.append(f"spec.retry may have at most {LONGEST_RETRY} characters")
        for name, path in self._entries(spec.restart_only or (), "spec.restartOnly", c.MOST_NAMES):
            self._fits(c.HOST_NAME, name, path)
        version = None if spec.version is None else self._version(spec.version, "spec.version")
        self._fits(c.MINOR, spec.allow_removed_apis, "spec.allowRemovedApis")
        gating = GateChecker(self.faults)
        return replace(
            spec,
            version=version,
            binaries=self._binaries(spec.binaries, version),
            bundles=self._bundles(spec.bundles),
            hosts=None if spec.hosts is None else self._hosts(spec.hosts),
            workers=self._workers(spec.workers),
            probation=self._duration(spec.probation, "spec.probation", may_be_zero=True),
            health_timeout=self._duration(spec.health_timeout, "spec.healthTimeout"),
            prepare_timeout=self._duration(spec.prepare_timeout, "spec.prepareTimeout"),
            drain=self._drain(spec.drain),
            windows=gating.windows(spec.windows),
            gates=gating.gates(spec.gates),
            directories=self._directories(spec.directories),
            restart=spec.restart and self._restart(spec.restart),
            reboot=spec.reboot and self._reboot(spec.reboot),
            allow_removed_apis=spec.allow_removed_apis and spec.allow_removed_apis.removeprefix("v"),
            follow=spec.follow and self._follow(spec.follow),
        )

    def _period(self, spec: FreezeSpec) -> None:
        times = {"spec.from": spec.start, "spec.until": spec.until}
        if zoneless := [path for path, time in times.items() if time and time.tzinfo is None]:
            self.faults += [f"{path} must be {c.MOMENT.wanted}" for path in zoneless]
        elif spec.start and spec.until and spec.until <= spec.start:
            self.faults.append("spec.until must be later than spec.from")

    def freeze(self, spec: FreezeSpec) -> None:
        self._period(spec)
        if len(spec.reason) > LONGEST_REASON:
            self.faults.append(f"spec.reason may have at most {LONGEST_REASON} characters")
        if spec.upgrades == ():
            self.faults.append("spec.upgrades is empty: name an Upgrade, or leave the list out to hold all")
        for name, path in self._entries(spec.upgrades or (), "spec.upgrades"):
            self._fits(c.NAME, name, path)

    def _follow(self, follow: Follow) -> Follow:
        self._fits(c.MINOR, follow.minor, "spec.follow.minor")
        self._fits(c.URL, follow.url, "spec.follow.url")
        return replace(
            follow,
            minor=follow.minor and follow.minor.removeprefix("v"),
            soak=self._duration(follow.soak, "spec.follow.soak", may_be_zero=True),
            every=self._duration(follow.every, "spec.follow.every"),
        )

    def _restart(self, restart: Restart) -> Restart:
        if restart == Restart():
            self.faults.append("spec.restart needs after or certificatesExpireWithin")
        if (within := restart.certificates_expire_within) is not None:
            self._duration(within, "spec.restart.certificatesExpireWithin", hours=c.LONGEST_LIFE_HOURS)
        return replace(restart, after=self._moment(restart.after, "spec.restart.after"))

    def _reboot(self, reboot: Reboot) -> Reboot:
        if reboot == Reboot():
            self.faults.append("spec.reboot needs after or whenNeeded")
        return replace(reboot, after=self._moment(reboot.after, "spec.reboot.after"))

    def _moment(self, text: str | None, path: str) -> str | None:
        if text is None or not self._fits(c.MOMENT, text, path):
            return text
        try:
            return moment(text).astimezone(UTC).isoformat().replace("+00:00", "Z")
        except ValueError as error:
            self.faults.append(f"{path} is not a real date and time: {error}")
            return text

    def _version(self, version: str, path: str) -> str:
        if self._fits(c.VERSION, version, path):
            return f"v{version.removeprefix('v')}"
        # Suggest a correction for a Kubernetes version, a Node's kubelet version, or the tag of a k0s image.
        if found := re.fullmatch(r"[vV]?(\d+\.\d+\.\d+)(?:[-+ ]k0s(?:\.(\d+))?)?", version):
            self.faults[-1] += f": did you mean v{found[1]}+k0s.{found[2] or 0}?"
        return version

    def _binaries(self, binaries: tuple[Binary, ...], target: str | None) -> tuple[Binary, ...]:
        normal = []
        for binary, path in self._entries(binaries, "spec.binaries", c.MOST_BINARIES):
            stop = None if binary.version is None else self._version(binary.version, f"{path}.version")
            if stop and target and all(map(c.VERSION.fits, (stop, target))) and _rank(stop) > _rank(target):
                self.faults.append(f"{path}.version is above spec.version, so {stop} is not on the way")
            source = self._source(binary, c.SHA256, path)
            normal.append(replace(source, version=None if stop == target else stop))
        keys = (f"{each.arch} for {each.version}" if each.version else each.arch for each in normal)
        self._unique(keys, "spec.binaries")
        return tuple(normal)

    def _bundles(self, bundles: tuple[Bundle, ...]) -> tuple[Bundle, ...]:
        entries = self._entries(bundles, "spec.bundles")
        normal = tuple(self._source(each, c.GIVEN_SHA256, path) for each, path in entries)
        self._unique((f"{each.sha256} for {each.arch}" for each in normal), "spec.bundles")
        return normal

    def _source(self, source: _Source, checksum: c.Text, path: str) -> _Source:
        self._fits(c.ARCH, source.arch, f"{path}.arch")
        self._fits(c.URL, source.url, f"{path}.url")
        self._fits(checksum, source.sha256, f"{path}.sha256")
        scheme, colon, rest = source.url.partition(":")
        return replace(
            source,
            arch=c.plain_arch(source.arch),
            url=scheme.lower() + colon + rest,
            sha256=source.sha256.lower().removeprefix("sha256:"),
        )

    def _workers(self, workers: Workers) -> Workers:
        zones = self._entries(workers.zone_order, "spec.workers.zoneOrder")
        self._unique(workers.zone_order, "spec.workers.zoneOrder")
        if (workers.max_absent or 0) < 0:
            self.faults.append("spec.workers.maxAbsent must be at least 0")
        for zone, path in zones:
            self._fits(c.LABEL_VALUE, zone, path)
        return replace(
            workers,
            max_unavailable=self._budget(workers.max_unavailable),
            probation=self._duration(workers.probation, "spec.workers.probation", may_be_zero=True),
        )

    def _drain(self, drain: Drain) -> Drain:
        self._duration(drain.timeout, "spec.drain.timeout")
        if drain.grace_period is not None:
            # A grace period of zero would delete a pod from the API while its containers still run.
            self._duration(drain.grace_period, "spec.drain.gracePeriod")
        if drain.skip_wait_for_delete_timeout is not None:
            self._duration(drain.skip_wait_for_delete_timeout, "spec.drain.skipWaitForDeleteTimeout")
        self._selector(drain.pod_selector, "spec.drain.podSelector")
        self._selector(drain.wait_for, "spec.drain.waitFor")
        self._duration(drain.wait_timeout, "spec.drain.waitTimeout")
        return drain

    def _hosts(self, hosts: HostSelection) -> HostSelection:
        if hosts.names == ():
            self.faults.append("spec.hosts.names is empty: name a host, or leave the list out")
        elif hosts.names is None and hosts.selector is None:
            self.faults.append(
                "spec.hosts is empty: give names or a selector, or leave it out for every host"
            )
        for name, path in self._entries(hosts.names or (), "spec.hosts.names", c.MOST_NAMES):
            self._fits(c.HOST_NAME, name, path)
        self._selector(hosts.selector, "spec.hosts.selector")
        return hosts

    def _budget(self, budget: int | str) -> int | str:
        text = str(budget)
        valid = self._fits(c.BUDGET, text, "spec.workers.maxUnavailable")
        # Convert a count to an int, because `Workers.budget` would read the string "2" as 2%.
        return int(text) if valid and "%" not in text else budget

    def _directories(self, directories: tuple[Directory, ...]) -> tuple[Directory, ...]:
        entries = self._entries(directories, "spec.directories")
        normal = tuple(self._directory(each, path) for each, path in entries)
        self._unique((each.path for each in normal), "spec.directories")
        return normal

    def _directory(self, directory: Directory, path: str) -> Directory:
        self._fits(c.OWNER, directory.owner, f"{path}.owner")
        files = self._entries(directory.must_contain, f"{path}.mustContain")
        mode = directory.mode
        return replace(
            directory,
            path=self._path(c.ABSOLUTE_PATH, directory.path, f"{path}.path"),
            mode=f"{int(mode, 8):04o}" if self._fits(c.MODE, mode, f"{path}.mode") else mode,
            must_contain=tuple(self._path(c.RELATIVE_PATH, name, here) for name, here in files),
        )

    def _path(self, rule: c.Text, text: str, path: str) -> str:
        parts = [part for part in text.split("/") if part not in ("", ".")]
        if ".." in parts:
            self.faults.append(f"{path} must not contain `..`")
        elif self._fits(rule, text, path):
            return ("/" if text.startswith("/") else "") + "/".join(parts)
        return text

    def _config_change(self, config: ConfigChange) -> None:
        if config.spec is not None:
            self._config(config.spec)
        elif not config.remove:
            self.faults.append("spec.config needs spec or remove")
        for text, path in self._entries(config.remove or (), "spec.config.remove"):
            if self._fits(c.CONFIG_PATH, text, path):
                field = parse_path(text)
                self._section_name(field[0], f"{path}: {field[0]}")
                if refusal := refused_removal(field, config.spec or {}):
                    self.faults.append(f"{path}: {text} {refusal}")

    def _section_name(self, key: str, path: str) -> None:
        if key in ("apiVersion", "kind", "metadata", "spec"):
            self.faults.append(f"{path} does not belong here: give only what is under `spec`")
        elif key not in _SECTIONS and (meant := nearest(key, _SECTIONS, cutoff=0.8)):
            self.faults.append(f"{path} is an unknown field: did you mean {meant}?")

    def _config(self, change: Json) -> None:
        path = "spec.config.spec"
        if not change:
            self.faults.append(f"{path} is empty: name the fields to change")
        for key in change:
            self._section_name(key, f"{path}.{key}")
        self._values(change, path)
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
            # YAML has already read an unquoted 1.10 as 1.1, so the spelling cannot be restored.
            if not isinstance(chart.get("version", ""), str | None):
                self.faults.append(
                    f"{path}.extensions.helm.charts: the version of {chart['name']} must be text, in quotes"
                )

    def _values(self, value: Any, path: str, depth: int = 0) -> None:
        if value is None:
            self.faults.append(f"{path} is null: give it a value, or list the field in spec.config.remove")
        elif depth > DEEPEST:
            self.faults.append(f"{path[:60]}... is nested more than {DEEPEST} levels deep")
        elif isinstance(value, dict):
            for key, item in value.items():
                self._values(item, f"{path}.{key}", depth + 1)
        elif isinstance(value, list):
            for at, item in enumerate(value):
                self._values(item, f"{path}[{at}]", depth + 1)

    def _section(self, parent: Json, key: str, path: str) -> Json:
        section = parent.get(key)
        if not isinstance(section, dict | None):
            self.faults.append(f"{path}.{key} must be a mapping")
        return section if isinstance(section, dict) else {}

    def _named(self, parent: Json, key: str, path: str) -> list[Json]:
        """Validate a list that merges by name, and return the entries that have a name."""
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
