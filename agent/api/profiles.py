"""Comparing the values of a worker profile with a kubelet's configuration, as k0s writes it."""

import re
from collections.abc import Iterator
from typing import Any

from agent.api.configpatch import REMOVED, same
from agent.api.meta import Json
from agent.api.units import DURATION_PATTERN, seconds

# k0s leaves these out when they are false or 0. Any other switch or number that is absent has its default.
_OMITTED_IF_ZERO = (
    *("enableContentionProfiling", "eventBurst", "evictionMaxPodGracePeriod", "kernelMemcgNotification"),
    *("kubeAPIBurst", "maxOpenFiles", "maxPods", "nodeLeaseDurationSeconds", "podsPerCore"),
    *("protectKernelDefaults", "readOnlyPort", "registryBurst", "rotateCertificates", "runOnce"),
    "serverTLSBootstrap",
)
# k0s gives a kubelet values of its own for these, so nothing would show that a removal has reached the kubelet.
FILLED_IN_BY_K0S = (
    *("authentication", "authorization", "cgroupsPerQOS", "clusterDNS", "clusterDomain"),
    *("containerRuntimeEndpoint", "eventRecordQPS", "failSwapOn", "kubeReservedCgroup", "kubeletCgroups"),
    *("logging", "resolvConf", "rotateCertificates", "serverTLSBootstrap", "tlsCipherSuites"),
    *("tlsMinVersion", "volumePluginDir"),
)


def profiles_in(change: Json | None) -> Json:
    """By name, the values that a change to the ClusterConfig gives worker profiles."""
    listed = (change or {}).get("workerProfiles") or ()
    return {
        each["name"]: each["values"]
        for each in listed
        if isinstance(each.get("values"), dict) and each["values"]
    }


def lacking(actual: Json, wanted: Json) -> list[str]:
    """The fields of `wanted` that `actual` does not have, with dots between their parts."""
    return list(_lacking(actual, wanted, ""))


def _lacking(actual: Json, wanted: Json, parent: str) -> Iterator[str]:
    for key, value in wanted.items():
        field, found = parent + key, actual.get(key)
        if isinstance(value, dict) and value != REMOVED:
            yield from _lacking(found if isinstance(found, dict) else {}, value, f"{field}.")
        elif not _satisfies(field, found, value):
            yield field


def _satisfies(field: str, found: Any, wanted: Any) -> bool:
    if found is None:
        return _means_absent(field, wanted)
    # k0s writes a duration that is not set as 0s, and a section that is not set as an empty one.
    return found in ("0s", {}) if wanted == REMOVED else _equal(found, wanted)


def _means_absent(field: str, value: Any) -> bool:
    if field in _OMITTED_IF_ZERO:
        return not value or value == REMOVED
    # An empty resolvConf turns the resolver's file off.
    return value in (REMOVED, []) or (value == "" and field != "resolvConf")


def _equal(one: Any, other: Any) -> bool:
    """k0s writes the duration 1m as 1m0s."""
    if all(isinstance(each, str) and re.fullmatch(DURATION_PATTERN, each) for each in (one, other)):
        return seconds(one) == seconds(other)
    return same(one, other)


def undoing(actual: Json, wanted: Json) -> Json:
    """The values that give those fields what they have in `actual` again."""
    return {
        key: undoing(actual[key], value)
        if isinstance(value, dict) and value != REMOVED and isinstance(actual.get(key), dict)
        else actual.get(key, REMOVED)
        for key, value in wanted.items()
    }
