"""The manifests of kube-proxy and CoreDNS. Every controller writes its own, and the leader's are applied."""

import hashlib
import ipaddress
import json
import math
import shutil

from . import config, images, stacks
from .common import write
from .kube import Client
from .layout import Layout

LINUX_NODES = "labelSelector=kubernetes.io/os%3Dlinux"
_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
_LINUX = {"kubernetes.io/os": "linux"}


def write_kube_proxy(layout: Layout, spec: dict) -> None:
    if spec["network"]["kubeProxy"].get("disabled"):
        shutil.rmtree(layout.manifests / "kubeproxy", ignore_errors=True)
    else:
        _write(layout, "kubeproxy/kube-proxy.yaml", _kube_proxy(spec))


def write_coredns(api: Client, layout: Layout, spec: dict) -> None:
    nodes = len(api.call("GET", f"/api/v1/nodes?{LINUX_NODES}")["items"])
    _write(layout, "coredns/coredns.yaml", _coredns(spec, 1 if nodes <= 1 else 1 + math.ceil(nodes / 10)))


def _write(layout: Layout, name: str, items: list[dict]) -> None:
    path, text = layout.manifests / name, "---\n".join(map(config.dump, items))
    if not path.exists() or path.read_text() != text:
        write(path, text)


def _object(version: str, kind: str, name: str, labels: dict | None = None, **fields) -> dict:
    metadata = {"name": name, "labels": labels or {}}
    if not kind.startswith("Cluster"):
        metadata["namespace"] = "kube-system"
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **fields}


def _account(name: str, binding: str, role: str) -> list[dict]:
    subject = {"kind": "ServiceAccount", "name": name, "namespace": "kube-system"}
    granted = stacks.binding("ClusterRole", binding, role) | {"subjects": [subject]}
    return [_object("v1", "ServiceAccount", name), granted]


def _container(spec: dict, name: str, key: str, **fields) -> dict:
    settings = spec["images"]
    policy = settings["default_pull_policy"]
    return {"name": name, "image": images.uri(settings[key]), "imagePullPolicy": policy, **fields}


def _kube_proxy_files(spec: dict) -> dict:
    # Without an external address, this differs among controllers. A new leader then rolls kube-proxy.
    cluster = {"server": config.api_url(spec), "certificate-authority": f"{_ACCOUNT}/ca.crt"}
    kubeconfig = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "default", "cluster": cluster}],
        "contexts": [{"name": "default", "context": {"cluster": "default", "user": "default"}}],
        "current-context": "default",
        "users": [{"name": "default", "user": {"tokenFile": f"{_ACCOUNT}/token"}}],
    }
    settings = {
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "clientConnection": {"kubeconfig": "/var/lib/kube-proxy/kubeconfig.conf"},
        "clusterCIDR": spec["network"]["podCIDR"],
        "conntrack": {"maxPerCore": 0},
        "featureGates": config.feature_gates(spec, "kube-proxy"),
        "mode": spec["network"]["kubeProxy"]["mode"],
    }
    return {"kubeconfig.conf": config.dump(kubeconfig), "config.conf": config.dump(settings)}


def _kube_proxy(spec: dict) -> list[dict]:
    labels, files, proxy = {"k8s-app": "kube-proxy"}, _kube_proxy_files(spec), spec["network"]["kubeProxy"]
    options = {"config": "/var/lib/kube-proxy/config.conf", "hostname-override": "$(NODE_NAME)"}
    options |= proxy.get("extraArgs", {})
    container = _container(
        spec,
        "kube-proxy",
        "kubeproxy",
        command=["/usr/local/bin/kube-proxy"],
        args=[*(f"--{name}={value}" for name, value in options.items()), *proxy.get("rawArgs", [])],
        env=[{"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}],
        securityContext={"privileged": True},
        volumeMounts=[{"name": "kube-proxy", "mountPath": "/var/lib/kube-proxy"}],
    )
    summed = hashlib.sha256(json.dumps(files).encode()).hexdigest()
    template = {
        "metadata": {"labels": labels, "annotations": {"k0sproject.io/config-hash": summed}},
        "spec": {
            "containers": [container],
            "hostNetwork": True,
            "nodeSelector": _LINUX,
            "priorityClassName": "system-node-critical",
            "serviceAccountName": "kube-proxy",
            "tolerations": [{"operator": "Exists", "effect": each} for each in ("NoExecute", "NoSchedule")],
            "volumes": [{"name": "kube-proxy", "configMap": {"name": "kube-proxy"}}],
        },
    }
    owner = {"selector": {"matchLabels": labels}, "updateStrategy": {"type": "RollingUpdate"}}
    return [
        *_account("kube-proxy", "node-proxier", "system:node-proxier"),
        _object("v1", "ConfigMap", "kube-proxy", labels, data=files),
        _object("apps/v1", "DaemonSet", "kube-proxy", labels, spec=owner | {"template": template}),
    ]


def _probe(path: str, port: int, delay: int, period: int) -> dict:
    return {"httpGet": {"path": path, "port": port}, "initialDelaySeconds": delay, "periodSeconds": period}


def _coredns_pod(spec: dict) -> dict:
    container = _container(
        spec,
        "coredns",
        "coredns",
        args=["-conf", "/etc/coredns/Corefile"],
        livenessProbe=_probe("/health", 8080, 60, 10),
        # k0s waits 30 s.
        readinessProbe=_probe("/ready", 8181, 1, 2),
        resources={"requests": {"cpu": "100m", "memory": "70Mi"}},
        securityContext={"readOnlyRootFilesystem": True, "runAsNonRoot": True},
        volumeMounts=[{"name": "config-volume", "mountPath": "/etc/coredns", "readOnly": True}],
    )
    roles = [f"node-role.kubernetes.io/{role}" for role in ("master", "control-plane")]
    return {
        "containers": [container],
        "dnsPolicy": "Default",
        "nodeSelector": _LINUX,
        "priorityClassName": "system-cluster-critical",
        "serviceAccountName": "coredns",
        "tolerations": [{"key": role, "operator": "Exists", "effect": "NoSchedule"} for role in roles],
        "volumes": [{"name": "config-volume", "configMap": {"name": "coredns"}}],
    }


def _coredns(spec: dict, replicas: int) -> list[dict]:
    network, labels = spec["network"], {"k8s-app": "kube-dns"}
    selector, pod, strategy = {"matchLabels": labels}, _coredns_pod(spec), {"type": "RollingUpdate"}
    budget = []
    if replicas > 1:
        apart = [{"topologyKey": "kubernetes.io/hostname", "labelSelector": selector}]
        pod["affinity"] = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": apart}}
        half = {"minAvailable": "50%", "selector": selector}
        budget = [_object("policy/v1", "PodDisruptionBudget", "coredns", labels, spec=half)]
    if replicas in (2, 3):
        strategy["rollingUpdate"] = {"maxUnavailable": 1}
    owner = {"replicas": replicas, "selector": selector, "strategy": strategy}
    owner["template"] = {"metadata": {"labels": labels}, "spec": pod}

    plugins = ("errors", "health", "ready", f"kubernetes {network['clusterDomain']} in-addr.arpa ip6.arpa")
    corefile = "\n".join([".:53 {", *plugins, "forward . /etc/resolv.conf", "cache 30", "loop", "}\n"])
    reads = {"": ["endpoints", "namespaces", "pods", "services"], "discovery.k8s.io": ["endpointslices"]}
    rules = [{"apiGroups": [g], "resources": names, "verbs": ["list", "watch"]} for g, names in reads.items()]
    service = {
        "clusterIP": str(ipaddress.ip_network(network["serviceCIDR"], strict=False)[10]),
        "ports": [{"name": n, "port": 53, "protocol": p} for n, p in (("dns", "UDP"), ("dns-tcp", "TCP"))],
        "selector": labels,
    }
    return [
        *_account("coredns", "system-coredns", "system-coredns"),
        _object(stacks.RBAC, "ClusterRole", "system-coredns", rules=rules),
        _object("v1", "ConfigMap", "coredns", data={"Corefile": corefile}),
        _object("apps/v1", "Deployment", "coredns", labels, spec=owner),
        *budget,
        _object("v1", "Service", "kube-dns", labels, spec=service),
    ]
