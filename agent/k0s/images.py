"""The fields of k0s's config that set the images of its system pods."""

from collections.abc import Iterator
from typing import Any

from agent.api.meta import Json

KUBE_PROXY = "images.kubeproxy"
_BALANCER = "network.nodeLocalLoadBalancing"
_KUBE_ROUTER = ("images.kuberouter.cni", "images.kuberouter.cniInstaller")
_CALICO = ("images.calico.cni", "images.calico.node", "images.calico.kubecontrollers")
PUSHGATEWAY = "images.pushgateway"
_FIELDS = (
    *(KUBE_PROXY, "images.coredns", "images.konnectivity", "images.metricsserver", "images.pause"),
    *(PUSHGATEWAY, *_KUBE_ROUTER, *_CALICO, f"{_BALANCER}.envoyProxy.image", f"{_BALANCER}.traefik.image"),
)


def pins(spec: Json) -> dict[str, str]:
    """Return the image versions that a ClusterConfig's `spec` pins, by field.

    An upgrade does not change these.
    """
    found = ((f"{field}.version", _at(spec, f"{field}.version")) for field in _FIELDS)
    return {field: str(version) for field, version in found if version}


def may_pull(spec: Json) -> bool:
    return bool(_at(spec, "images.default_pull_policy") != "Never")


def unused(spec: Json, disabled: set[str]) -> Iterator[str]:
    """Yield the config fields of the images that no pod will run, though `k0s airgap list-images` may list them."""
    provider = "" if "network-provider" in disabled else _at(spec, "network.provider") or "kuberouter"
    yield from _KUBE_ROUTER if provider != "kuberouter" else ()
    yield from _CALICO if provider != "calico" else ()
    if "kube-proxy" in disabled or _at(spec, "network.kubeProxy.disabled"):
        yield KUBE_PROXY
    components = {
        "coredns": "coredns",
        "konnectivity-server": "konnectivity",
        "metrics-server": "metricsserver",
    }
    yield from (f"images.{field}" for component, field in components.items() if component in disabled)


def _at(spec: Json, path: str) -> Any:
    found: Any = spec
    for key in path.split("."):
        found = found.get(key) if isinstance(found, dict) else None
    return found
