"""The worker ConfigMaps: what controllers write, and how a starting worker loads its own."""

import ipaddress
import json

from . import config, stacks
from .common import Failure, log, merged, pause, write
from .kube import ApiError, Client
from .layout import Layout
from .release import FIXED, MINOR, VERSION, since

# Unfixed releases share one stack and one Role among all minors, so their leader prunes the others.
_SUFFIX = f"-{MINOR}" if FIXED else ""
STACK = f"k0s-worker-config{_SUFFIX}"
_ROLE = f"system:bootstrappers:worker-config{_SUFFIX}"
_TRIES = 10


def _name(profile: str) -> str:
    return f"worker-config-{profile}-{MINOR}"


def _metadata(name: str, extra_labels: dict) -> dict:
    labels = {
        "app.kubernetes.io/name": "k0s",
        "app.kubernetes.io/managed-by": "k0s",
        "app.kubernetes.io/component": "worker-config",
        "app.kubernetes.io/version": VERSION.replace("+", "-"),
    }
    return {"name": name, "namespace": "kube-system", "labels": labels | extra_labels}


def objects(spec: dict, api_addresses: list[str]) -> list[dict]:
    network = spec["network"]
    kubelet = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "clusterDNS": [str(ipaddress.ip_network(network["serviceCIDR"], strict=False)[10])],
        "clusterDomain": network["clusterDomain"],
        "eventRecordQPS": 0,
        "failSwapOn": False,
        "rotateCertificates": True,
    }
    if gates := config.feature_gates(spec, "kubelet"):
        kubelet["featureGates"] = gates
    shared = {
        "apiServerAddresses": api_addresses,
        "konnectivity": {"agentPort": spec["konnectivity"]["agentPort"]},
        "nodeLocalLoadBalancing": network["nodeLocalLoadBalancing"],
        "pauseImage": spec["images"]["pause"],
        "dualStackEnabled": since("1.31") and network["dualStack"]["enabled"],
    }
    profiles = {"default": {}, "default-windows": {"cgroupsPerQOS": False}}
    profiles |= {profile["name"]: profile.get("values") or {} for profile in spec.get("workerProfiles", [])}

    items = []
    for profile, values in profiles.items():
        data = shared | {"kubeletConfiguration": merged(kubelet, values)}
        items.append(
            {
                "apiVersion": "v1",
                "kind": "ConfigMap",
                "metadata": _metadata(_name(profile), {"k0s.k0sproject.io/worker-profile": profile}),
                "data": {
                    key: json.dumps(value, separators=(",", ":")) for key, value in data.items() if value
                },
            }
        )
    rule = {
        "apiGroups": [""],
        "resources": ["configmaps"],
        "verbs": ["get", "list", "watch"],
        "resourceNames": sorted(map(_name, profiles)),
    }
    role = {"apiVersion": stacks.RBAC, "kind": "Role", "rules": [rule]}
    binding = stacks.binding("Role", _ROLE, _ROLE, "system:bootstrappers", "system:nodes")
    return items + [item | {"metadata": _metadata(_ROLE, {})} for item in (role, binding)]


def load(api: Client, layout: Layout, profile: str) -> dict:
    """Fetch this minor's profile. The cached copy never replaces the fetch: there is no offline start."""
    for attempt in range(1, _TRIES + 1):
        try:
            found = api.call("GET", f"/api/v1/namespaces/kube-system/configmaps/{_name(profile)}")
            break
        except ApiError as error:
            log(f"Failed to load configuration for worker profile in attempt #{attempt}: {error}", "debug")
            if attempt < _TRIES:
                pause(0.25 * 2**attempt)
            elif error.code == 401:
                raise Failure(
                    f"the worker's credentials are invalid, the node needs to be rejoined: {error}"
                ) from None
            else:
                raise
    data = found.get("data", {})
    write(layout.data / "worker-profile.yaml", config.dump({"name": profile, "data": data}))
    try:
        return {key: json.loads(value) for key, value in data.items()}
    except ValueError as error:
        raise Failure(f"failed to parse {_name(profile)}: {error}") from None
