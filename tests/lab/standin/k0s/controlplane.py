"""The command lines of the API server, the scheduler and the controller manager."""

from . import config, etcd
from .flags import Flags, extra_args
from .layout import Layout
from .release import MINOR
from .supervisor import Child, command


def _child(layout: Layout, name: str, options: dict, settings: dict) -> Child:
    argv = command(name, options | settings.get("extraArgs", {}), settings.get("rawArgs", ()))
    return Child(layout, name, argv)


def api_server(layout: Layout, spec: dict) -> Child:
    pki, api = layout.pki, spec["api"]
    options = {
        "advertise-address": api["address"],
        "secure-port": api["port"],
        "allow-privileged": "true",
        "anonymous-auth": "false",
        "authorization-mode": "Node,RBAC",
        "enable-admission-plugins": "NodeRestriction",
        "enable-bootstrap-token-auth": "true",
        "profiling": "false",
        "client-ca-file": pki / "ca.crt",
        "tls-cert-file": pki / "server.crt",
        "tls-private-key-file": pki / "server.key",
        "kubelet-client-certificate": pki / "apiserver-kubelet-client.crt",
        "kubelet-client-key": pki / "apiserver-kubelet-client.key",
        "kubelet-preferred-address-types": "InternalIP,ExternalIP,Hostname",
        "service-account-issuer": "https://kubernetes.default.svc",
        "service-account-key-file": pki / "sa.pub",
        "service-account-signing-key-file": pki / "sa.key",
        "service-cluster-ip-range": spec["network"]["serviceCIDR"],
        "etcd-servers": etcd.URL,
        "etcd-cafile": pki / "etcd/ca.crt",
        "etcd-certfile": pki / "apiserver-etcd-client.crt",
        "etcd-keyfile": pki / "apiserver-etcd-client.key",
    }
    # k0s has this from 1.36. Up to 1.34 an open watch holds every stop until the second SIGTERM, 5 s later.
    if MINOR != "1.35":
        options["shutdown-watch-termination-grace-period"] = "1s"
    if api.get("onlyBindToAddress"):
        options["bind-address"] = api["address"]
    if gates := config.feature_gates(spec, "kube-apiserver"):
        options["feature-gates"] = ",".join(f"{name}={str(on).lower()}" for name, on in gates.items())
    return _child(layout, "kube-apiserver", options, api)


def _elected(layout: Layout, kubeconfig: str) -> dict:
    return {
        "kubeconfig": layout.pki / kubeconfig,
        "bind-address": "127.0.0.1",
        # Not in k0s, where each makes up a key at every start.
        "tls-cert-file": layout.pki / "server.crt",
        "tls-private-key-file": layout.pki / "server.key",
        "leader-elect": str(not layout.single).lower(),
        # The Lease keeps its 15 s, or a busy lab would lose it. A clean stop releases it instead.
        "leader-elect-retry-period": "1s",
    }


def scheduler(layout: Layout, spec: dict) -> Child:
    return _child(layout, "kube-scheduler", _elected(layout, "scheduler.conf"), spec["scheduler"])


def controller_manager(layout: Layout, spec: dict, flags: Flags) -> Child:
    pki = layout.pki
    options = {
        **_elected(layout, "ccm.conf"),
        # The lab routes pods itself, and in 1.29 the allocator can hold every controller up for 10 s.
        "allocate-node-cidrs": "false",
        "service-cluster-ip-range": spec["network"]["serviceCIDR"],
        "cluster-signing-cert-file": pki / "ca.crt",
        "cluster-signing-key-file": pki / "ca.key",
        "controllers": "*,tokencleaner",
        "root-ca-file": pki / "ca.crt",
        "service-account-private-key-file": pki / "sa.key",
        **extra_args(flags["kube-controller-manager-extra-args"]),
    }
    return _child(layout, "kube-controller-manager", options, spec["controllerManager"])
