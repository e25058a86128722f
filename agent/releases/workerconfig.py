"""The ConfigMaps that a k0s worker must fetch at every start, and which releases mishandle them."""

from agent.releases.version import Minor, Version

NAMESPACE = "kube-system"

# The first patch of each minor in which a controller writes its own minor's worker config even if it does
# not lead. Later minors always do, earlier ones never.
_FIRST_FIXED_PATCH = {Minor(1, 27): 14, Minor(1, 28): 10, Minor(1, 29): 5, Minor(1, 30): 1}


def is_fixed(version: Version) -> bool:
    if version.minor in _FIRST_FIXED_PATCH:
        return version.patch >= _FIRST_FIXED_PATCH[version.minor]
    return version.minor > max(_FIRST_FIXED_PATCH)


def config_map_name(profile: str, minor: Minor) -> str:
    return f"worker-config-{profile}-{minor}"
