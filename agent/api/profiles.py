"""Compares the values of a worker profile with the kubelet configuration that k0s writes."""

import re
from collections.abc import Iterator
from typing import Any

from agent.api.configpatch import REMOVED, same
from agent.api.meta import Json
from agent.api.units import DURATION_PATTERN, seconds

# k0s omits these fields when they are false or 0. For any other boolean or number, absent means the default.
_OMITTED_IF_ZERO = (
    *("enableContentionProfiling", "eventBurst", "evictionMaxPodGracePeriod", "kernelMemcgNotification"),
    *("kubeAPIBurst", "maxOpenFiles", "maxPods", "nodeLeaseDurationSeconds", "podsPerCore"),
    *("protectKernelDefaults", "readOnlyPort", "registryBurst", "rotateCertificates", "runOnce"),
    "serverTLSBootstrap",
)
# k0s fills in its own values for these fields, so the agent could not verify that a removal has reached the
# kubelet.
FILLED_IN_BY_K0S = (
    *("authentication", "authorization", "cgroupsPerQOS", "clusterDNS", "clusterDomain"),
    *("containerRuntimeEndpoint", "eventRecordQPS", "failSwapOn", "kubeReservedCgroup", "kubeletCgroups"),
    *("logging", "resolvConf", "rotateCertificates", "serverTLSBootstrap", "tlsCipherSuites"),
    *("tlsMinVersion", "volumePluginDir"),
)


def profiles_in(change: Json | None) -> Json:
    """Return the values that a ClusterConfig change sets in each worker profile, by profile name."""
    listed = (change or {}).get("workerProfiles") or ()
    return {
        each["name"]: each["values"]
        for each in listed
        if isinstance(each.get("values"), dict) and each["values"]
    }


def lacking(actual: Json, wanted: Json) -> list[str]:
    """Return the dotted paths of the `wanted` profile values that the kubelet configuration `actual` does not have."""
    return list(_unmet_fields(actual, wanted, ""))


def _unmet_fields(actual: Json, wanted: Json, parent: str) -> Iterator[str]:
    """Yield the path of each field below `parent` in which the kubelet configuration differs from `wanted`."""
    for key, value in wanted.items():
        field, found = parent + key, actual.get(key)
        if isinstance(value, dict) and value != REMOVED:
            yield from _unmet_fields(found if isinstance(found, dict) else {}, value, f"{field}.")
        elif not _satisfies(field, found, value):
            yield field


def _satisfies(field: str, found: Any, wanted: Any) -> bool:
    """Whether the value `found` in the kubelet's configuration is what k0s writes for the profile's `wanted`."""
    if found is None:
        return _means_absent(field, wanted)
    # k0s writes an unset duration as 0s, and an unset section as an empty mapping.
    return found in ("0s", {}) if wanted == REMOVED else _equal(found, wanted)


def _means_absent(field: str, value: Any) -> bool:
    """Return whether k0s omits the field from the kubelet's configuration when a profile gives it this value."""
    if field in _OMITTED_IF_ZERO:
        return not value or value == REMOVED
    # An empty resolvConf is not the same as an absent one: it turns off the use of the resolver's file.
    return value in (REMOVED, []) or (value == "" and field != "resolvConf")


def _equal(one: Any, other: Any) -> bool:
    """Compare two values, treating durations by their length, since k0s writes 1m as 1m0s."""
    if all(isinstance(each, str) and re.fullmatch(DURATION_PATTERN, each) for each in (one, other)):
        return seconds(one) == seconds(other)
    return same(one, other)


def undoing(actual: Json, wanted: Json) -> Json:
    """Return the change that undoes `wanted`, by giving each of its fields the value that it has in `actual`."""
    return {
        key: undoing(actual[key], value)
        if isinstance(value, dict) and value != REMOVED and isinstance(actual.get(key), dict)
        else actual.get(key, REMOVED)
        for key, value in wanted.items()
    }
