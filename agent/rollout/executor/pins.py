"""Images whose version the cluster's config sets, and which an upgrade therefore leaves behind."""

from collections import defaultdict

from agent.api.configpatch import merged, path_of, removed_fields
from agent.api.units import some
from agent.api.waits import Code, Wait
from agent.k0s.images import KUBE_PROXY, pins
from agent.k0s.version import Minor
from agent.rollout.executor.rollout import Rollout

KUBE_PROXY_VERSION = f"{KUBE_PROXY}.version"
# How many minors kube-proxy may be behind the API server. It may never be ahead.
KUBE_PROXY_MAY_LAG = 3


def kube_proxy_too_old(rollout: Rollout, host: str, api_server: Minor) -> Wait | None:
    """Return a wait if a pinned kube-proxy would be too far behind the API server.

    A pin is harmless in a cluster that runs no kube-proxy.
    """
    if not any(each.name == "kube-proxy" for each in rollout.snapshot.system.daemon_sets):
        return None
    for (field, version), places in sorted(pinned_images(rollout).items()):
        pinned = Minor.of(version) if field == KUBE_PROXY_VERSION else None
        if pinned and api_server.minor - pinned.minor > KUBE_PROXY_MAY_LAG:
            reason = f"cannot go to {api_server} while {field} is pinned to {version} in {some(places)}"
            remedy = (
                f"kube-proxy may not be over {KUBE_PROXY_MAY_LAG} minors behind an API server. "
                "Remove the pin, or set a newer version in spec.config."
            )
            return Wait(Code.VERSION_SKEW, reason, remedy, host)
    return None


def pinned_images(rollout: Rollout) -> dict[tuple[str, str], list[str]]:
    """Return the places that will pin each (field, version) once the run has applied its own config."""
    snapshot, change = rollout.snapshot, rollout.spec.config.change if rollout.spec.config else {}
    found, changed = defaultdict(list), pins(merged({}, change))
    removed = tuple(f"{path_of(each)}." for each in removed_fields(change))
    # With dynamic config, k0s.yaml only seeds the ClusterConfig. Without it, k0s ignores a leftover one.
    static = [
        each
        for each in snapshot.controllers
        if not (each.status.machine and each.status.machine.dynamic_config)
    ]
    places = {f"k0s.yaml on {member.name}": member.status.pins for member in static}
    if snapshot.cluster_config and not static:
        places["the ClusterConfig"] = pins(snapshot.cluster_config.spec)
    for place, pinned in places.items():
        for field, version in pinned.items():
            if field not in changed and not f"{field}.".startswith(removed):
                found[field, version].append(place)
    for field, version in changed.items():
        found[field, version].append("spec.config")
    return found
