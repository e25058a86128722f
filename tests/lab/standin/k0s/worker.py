"""`k0s worker`, and the worker part of a controller: credentials, profile, containerd, kubelet."""

import base64
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from . import config, containerd, faults, kube, supervisor, sysinfo, tokens, workerconfig
from .common import Failure, log, merged, require_lab_host, stopping, wait_for, write
from .flags import Flags, extra_args
from .layout import Layout
from .release import FAULT, VERSION, since
from .status import StatusSocket

_REQUESTS = "/apis/certificates.k8s.io/v1/certificatesigningrequests"

# What a kubelet needs inside a user namespace, on a disk that it shares. A profile overrides it.
_LAB_KUBELET = {
    "featureGates": {"KubeletInUserNamespace": True},
    "cgroupDriver": "cgroupfs",
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "evictionHard": dict.fromkeys(
        ("memory.available", "nodefs.available", "nodefs.inodesFree", "imagefs.available"), "0%"
    ),
    "imageGCHighThresholdPercent": 100,
    "localStorageCapacityIsolation": False,
    "makeIPTablesUtilChains": False,
    "resolvConf": "",
}


def run(flags: Flags) -> None:
    require_lab_host()
    supervisor.stop_on_signals()
    layout = Layout(flags)
    log(f"Starting k0s worker {VERSION}")
    sysinfo.preflight(flags, controller=False, worker=True)
    faults.at_start(layout)
    layout.run.mkdir(parents=True, exist_ok=True)

    with ExitStack() as stack:
        if since("1.36"):
            stack.enter_context(config.published(layout, None))
        ensure_credentials(layout, flags, lambda: _join_token(layout, flags))
        profile = load_profile(layout, flags, layout.kubelet_conf)
        status = stack.enter_context(StatusSocket(layout, flags, None))
        supervisor.kill_leftovers(layout)
        start(stack, layout, flags, layout.kubelet_conf, profile)
        faults.before_status()
        status.serve()
        stack.callback(status.close)
        faults.after_start(has_kubelet=True)
        stopping.wait()
        log("Shutting down k0s worker")


def node_name(flags: Flags) -> str:
    return (extra_args(flags["kubelet-extra-args"]).get("hostname-override") or socket.gethostname()).lower()


def _join_token(layout: Layout, flags: Flags) -> str:
    bootstrap = layout.data / "kubelet-bootstrap.conf"
    if bootstrap.exists():
        return bootstrap.read_text()
    if not tokens.offered(flags):
        raise Failure("neither regular nor bootstrap kubeconfig files exist and no join token given")
    return tokens.read(flags, "worker")


def _kubeconfig(layout: Layout, api: kube.Client) -> str:
    pem = str(layout.kubelet_root / "pki/kubelet-client-current.pem")
    credentials = {"client-certificate": pem, "client-key": pem}
    return kube.kubeconfig(api.server, api.ca, "default-auth", credentials, "default-cluster")


def direct_kubeconfig(layout: Layout, local_api: kube.Client) -> Path:
    """From 1.34, a controller's kubelet talks to its own API server."""
    path = layout.run / "kubelet-direct.conf"
    write(path, _kubeconfig(layout, local_api), 0o600)
    return path


def ensure_credentials(layout: Layout, flags: Flags, bootstrap: Callable[[], str]) -> None:
    """TLS bootstrap. Once kubelet.conf exists it never runs again, even if the certificate has expired."""
    if layout.kubelet_conf.exists():
        return
    # Imported here, as a restarting worker has no other use for this slow import.
    from . import pki

    api = kube.from_kubeconfig(bootstrap())
    key, request = pki.node_request(node_name(flags))
    body = {
        "metadata": {"generateName": "node-csr-"},
        "spec": {
            "request": kube.b64(request),
            "signerName": "kubernetes.io/kube-apiserver-client-kubelet",
            "usages": ["digital signature", "client auth"],
        },
    }
    what = "failed to bootstrap the kubelet's client configuration"
    name = wait_for(what, lambda: api.call("POST", _REQUESTS, body), interval=0.2)["metadata"]["name"]
    signed = wait_for(what, lambda: api.call("GET", f"{_REQUESTS}/{name}")["status"].get("certificate"))

    pem = layout.kubelet_root / f"pki/kubelet-client-{time.strftime('%Y-%m-%d-%H-%M-%S')}.pem"
    write(pem, base64.b64decode(signed) + key, 0o600)
    current = pem.with_name("kubelet-client-current.pem")
    current.unlink(missing_ok=True)
    current.symlink_to(pem)
    write(layout.kubelet_conf, _kubeconfig(layout, api), 0o600)
    (layout.data / "kubelet-bootstrap.conf").unlink(missing_ok=True)


def load_profile(layout: Layout, flags: Flags, kubeconfig: Path) -> dict:
    return workerconfig.load(kube.from_kubeconfig(kubeconfig), layout, flags["profile"])


def start(stack: ExitStack, layout: Layout, flags: Flags, kubeconfig: Path, profile: dict) -> None:
    endpoint = flags["cri-socket"].removeprefix("remote:")
    if not endpoint:
        containerd.start(stack, layout, profile)
        endpoint = f"unix://{layout.containerd_socket}"
    if FAULT == "no-kubelet":
        return

    ca = layout.run / "kubelet/ca.crt" if since("1.33") else layout.pki / "ca.crt"
    write(ca, kube.from_kubeconfig(kubeconfig).ca)
    local = {
        "containerRuntimeEndpoint": endpoint,
        "authentication": {"x509": {"clientCAFile": str(ca)}},
    }
    settings = layout.run / "kubelet/config.yaml"
    values = merged(_LAB_KUBELET | local, profile.get("kubeletConfiguration", {}))
    # Without QoS cgroups, a 1.29 kubelet refuses even ["none"].
    if values["enforceNodeAllocatable"] == ["none"]:
        values["enforceNodeAllocatable"] = []
    write(settings, config.dump(values))
    options = {
        "config": settings,
        "kubeconfig": kubeconfig,
        "root-dir": layout.kubelet_root,
        "cert-dir": layout.kubelet_root / "pki",
        "node-labels": ",".join(flags["labels"]),
        "register-with-taints": ",".join(flags["taints"]),
        "cloud-provider": "external" if flags["enable-cloud-provider"] else "",
    }
    options = {name: value for name, value in options.items() if value}
    options |= extra_args(flags["kubelet-extra-args"]) | {"hostname-override": node_name(flags)}
    stack.enter_context(supervisor.Child(layout, "kubelet", supervisor.command("kubelet", options)))
