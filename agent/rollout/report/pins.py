"""Warns about images whose version the cluster's config pins, since an upgrade does not change them."""

from collections.abc import Iterator

from agent.api.units import some
from agent.k0s.version import Minor
from agent.rollout.executor.images import KUBE_PROXY_MAY_LAG, KUBE_PROXY_VERSION, pinned_images
from agent.rollout.executor.rollout import Rollout


def pin_warnings(rollout: Rollout) -> Iterator[str]:
    target = rollout.target
    if target is None or rollout.rules.repair:
        return
    for (field, version), places in sorted(pinned_images(rollout).items()):
        said = f"{field} is pinned to {version} in {some(places)}, so {target} will not change that image."
        minor = Minor.of(version) if field == KUBE_PROXY_VERSION else None
        if minor and not target.minor.minor - KUBE_PROXY_MAY_LAG <= minor.minor <= target.minor.minor:
            said += (
                f" That breaks Kubernetes's skew policy: kube-proxy may not be ahead of the API server, nor over "
                f"{KUBE_PROXY_MAY_LAG} minors behind. Remove the pin, or change it."
            )
        yield said
