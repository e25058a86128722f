"""Images whose version the cluster's config sets. An upgrade leaves them behind, so it says so."""

from collections import defaultdict
from collections.abc import Iterator

from agent.api.units import some
from agent.releases.images import KUBE_PROXY, pins
from agent.releases.version import Minor
from agent.rollout.executor.rollout import Rollout

# How many minors kube-proxy may be behind the API server. It may never be ahead.
_MAY_LAG = 3


def pin_warnings(rollout: Rollout) -> Iterator[str]:
    target = rollout.target
    if target is None or rollout.run.rollback:
        return
    for (field, version), places in sorted(_pins(rollout).items()):
        said = f"{field} is pinned to {version} in {some(places)}, so {target} will not change that image."
        minor = Minor.of(version) if field == f"{KUBE_PROXY}.version" else None
        if minor and not target.minor.minor - _MAY_LAG <= minor.minor <= target.minor.minor:
            said += (
                f" That breaks Kubernetes's skew policy: kube-proxy may not be ahead of the API server, nor over "
                f"{_MAY_LAG} minors behind. Remove the pin, or change it."
            )
        yield said


def _pins(rollout: Rollout) -> dict[tuple[str, str], list[str]]:
    snapshot, change = rollout.snapshot, rollout.spec.config.spec if rollout.spec.config else {}
    found, changed = defaultdict(list), pins(change)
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
            if field not in changed:
                found[field, version].append(place)
    for field, version in changed.items():
        found[field, version].append("spec.config")
    return found
