"""The fields of ClusterConfig and Chart: one table serves strict validation and the CRDs."""

from .release import since


class Keyed(list):
    """A list that server-side apply merges by `name`. A plain list, such as `charts`, is atomic."""


class Unique(list):
    """A list that server-side apply merges as a set."""


ANY = "any object"
ARGS = "a map of strings"
DURATION = "a string or a number"


def _strings(names: str) -> dict:
    return dict.fromkeys(names.split(), str)


def _from(version: str, fields: dict) -> dict:
    return fields if since(version) else {}


_IMAGE = _strings("image version")
_ARGS = {"extraArgs": ARGS, **_from("1.34", {"rawArgs": [str]})}
_CA = _from("1.33", {"ca": _strings("expiresAfter certificatesExpireAfter")})
_CHART_OPTIONS = {"order": int, **_from("1.31", {"forceUpgrade": bool})}

CLUSTER_SPEC = {
    "api": {
        **_strings("address externalAddress"),
        **_ARGS,
        **_CA,
        **_from("1.31", {"onlyBindToAddress": bool}),
        "k0sApiPort": int,
        "port": int,
        "sans": Unique([str]),
    },
    "controllerManager": _ARGS,
    "extensions": {
        "storage": ANY,
        "helm": {
            "concurrencyLevel": int,
            "repositories": [
                {**_strings("name url caFile certFile keyfile username password"), "insecure": bool}
            ],
            "charts": [
                {**_strings("name chartname version values namespace"), "timeout": DURATION, **_CHART_OPTIONS}
            ],
        },
    },
    "featureGates": Keyed([{"name": str, "enabled": bool, "components": Unique([str])}]),
    "images": {
        **_strings("repository default_pull_policy"),
        **dict.fromkeys(("konnectivity", "pushgateway", "metricsserver", "kubeproxy", "coredns"), _IMAGE),
        **_from("1.34", {"windows": ANY}),
        "pause": _IMAGE,
        "calico": ANY,
        "kuberouter": ANY,
    },
    "installConfig": {"users": ARGS},
    "konnectivity": {"adminPort": int, "agentPort": int},
    "network": {
        **_strings("podCIDR serviceCIDR provider clusterDomain"),
        **_from("1.30", {"controlPlaneLoadBalancing": ANY}),
        **_from("1.34", {"primaryAddressFamily": str}),
        "calico": ANY,
        "dualStack": {"enabled": bool, **_strings("IPv6podCIDR IPv6serviceCIDR")},
        "kubeProxy": {
            **_strings("mode metricsBindAddress"),
            **dict.fromkeys(("iptables", "ipvs", "nftables"), ANY),
            **_ARGS,
            "disabled": bool,
            "nodePortAddresses": [str],
        },
        "kuberouter": ANY,
        "nodeLocalLoadBalancing": {"enabled": bool, "type": str, "envoyProxy": ANY},
    },
    "scheduler": _ARGS,
    "storage": {
        "type": str,
        "etcd": {"peerAddress": str, "externalCluster": ANY, **_ARGS, **_CA},
        "kine": {"dataSource": str},
    },
    "telemetry": {"enabled": bool},
    "workerProfiles": Keyed([{"name": str, "values": ANY}]),
}
CLUSTER_CONFIG = {**_strings("apiVersion kind"), "metadata": ANY, "spec": CLUSTER_SPEC, "status": ANY}

CHART_SPEC = {**_strings("chartName releaseName values version namespace timeout"), **_CHART_OPTIONS}
CHART_STATUS = {
    **_strings("releaseName appVersion version updated namespace valuesHash error"),
    "revision": int,
}


# k0s decodes these sections by hand, and so drops their unknown fields in silence.
_LENIENT = (".spec.api.", ".spec.images.", ".spec.network.", ".spec.storage.")


def problems(value, shape, path: str = ""):
    """Yield what a strict decoder would refuse."""
    if value is None:
        return
    if isinstance(shape, dict) and isinstance(value, dict):
        for key, item in value.items():
            if key in shape:
                yield from problems(item, shape[key], f"{path}.{key}")
            # k0s forgives these two, which old releases had.
            elif key not in ("interval", "podSecurityPolicy") and not f"{path}.".startswith(_LENIENT):
                yield f'unknown field "{key}"'
    elif isinstance(shape, list) and isinstance(value, list):
        for item in value:
            yield from problems(item, shape[0], path)
    elif shape == ARGS and isinstance(value, dict):
        yield from problems(list(value.values()), [str], path)
    elif shape == ANY and isinstance(value, dict) and path.startswith(_LENIENT):
        # Their fields are not listed here, but none of them is a list of lists.
        for key, item in value.items():
            if isinstance(item, dict) or (isinstance(item, list) and list in map(type, item)):
                yield from problems(item, ANY, f"{path}.{key}")
    elif type(value) not in _accepted(shape):
        yield f"cannot unmarshal {type(value).__name__} into field {path.lstrip('.') or 'ClusterConfig'}"


def _accepted(shape) -> tuple:
    if isinstance(shape, type):
        return (shape,)
    return (dict,) if shape == ANY else (str, int) if shape == DURATION else ()


def _open_api(shape) -> dict:
    if isinstance(shape, dict):
        return {"type": "object", "properties": {key: _open_api(item) for key, item in shape.items()}}
    if isinstance(shape, list):
        array = {"type": "array", "items": _open_api(shape[0])}
        if isinstance(shape, Keyed):
            array["items"]["required"] = ["name"]
            array |= {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]}
        elif isinstance(shape, Unique):
            array["x-kubernetes-list-type"] = "set"
        return array
    return {
        str: {"type": "string"},
        int: {"type": "integer"},
        bool: {"type": "boolean"},
        ANY: {"type": "object", "x-kubernetes-preserve-unknown-fields": True},
        ARGS: {"type": "object", "additionalProperties": {"type": "string"}},
        DURATION: {"x-kubernetes-int-or-string": True},
    }[shape]


def crd(group: str, kind: str, spec: dict, status: dict) -> dict:
    plural = f"{kind.lower()}s"
    version = {
        "name": "v1beta1",
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "schema": {"openAPIV3Schema": _open_api({"spec": spec, "status": status})},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [version],
        },
    }
