"""The ConfigMaps that a k0s worker must fetch at every start, and which releases mishandle them."""

from agent.k0s.version import Minor, Version

NAMESPACE = "kube-system"

# For each minor version, the first patch in which a controller writes the worker config for its own minor
# even when it is not the leader. Later minor versions always do so, and earlier ones never do.
_FIRST_FIXED_PATCH = {Minor(1, 27): 14, Minor(1, 28): 10, Minor(1, 29): 5, Minor(1, 30): 1}


def writes_config_without_leading(version: Version) -> bool:
    """Whether a controller on this version writes its own minor's worker config even when it is not the leader."""
    if version.minor in _FIRST_FIXED_PATCH:
        return version.patch >= _FIRST_FIXED_PATCH[version.minor]
    return version.minor > max(_FIRST_FIXED_PATCH)


def config_map_name(profile: str, minor: Minor) -> str:
    return f"worker-config-{profile}-{minor}"
