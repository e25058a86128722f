"""Which moves between versions the Kubernetes skew policy allows."""

from agent.k0s.version import Minor, Version

KUBELET_MAY_LAG = 3


def refused_move(running: Version, target: Version, controller: bool) -> str:
    """Return why a host cannot move directly between these versions, with the remedy, or "" if it can."""
    if target < running:
        return (
            f"{running} to {target} is a downgrade, which k0s does not support. Ask for {running} or later."
        )
    if target.minor.major != running.minor.major:
        return f"{running} to {target} changes the major version, which this agent cannot do."
    if controller and target.minor.minor - running.minor.minor > 1:
        minors = range(running.minor.minor, target.minor.minor + 1)
        path = " -> ".join(str(Minor(target.minor.major, minor)) for minor in minors)
        return (
            f"{running} to {target} skips a minor version, which no controller may. "
            f"Go {path}: list a binary of each in spec.binaries, with its version."
        )
    return ""


def kubelet_fits(kubelet: Minor, api_server: Minor) -> bool:
    """Whether the skew policy allows this pair: a kubelet may be older than the API server, but never newer."""
    return kubelet.major == api_server.major and 0 <= api_server.minor - kubelet.minor <= KUBELET_MAY_LAG


def controllers_fit(one: Minor, other: Minor) -> bool:
    return one.major == other.major and abs(one.minor - other.minor) <= 1
