"""`k0s controller`. Parts start in k0s's order, and the exit stack stops them in reverse."""

import hashlib
import os
import socket
from contextlib import ExitStack

from . import (
    config,
    controlplane,
    etcd,
    faults,
    joinapi,
    kube,
    leases,
    pki,
    supervisor,
    sysinfo,
    tokens,
    worker,
)
from .cluster import Cluster
from .common import Failure, log, require_lab_host, stopping, wait_for
from .flags import Flags
from .layout import Layout
from .release import FIXED, MINOR, VERSION, since
from .status import StatusSocket


def run(flags: Flags) -> None:
    require_lab_host()
    supervisor.stop_on_signals()
    # Read now: after an upgrade has replaced the file, the link names a deleted one.
    executable = os.readlink("/proc/self/exe")
    layout = Layout(flags)
    workloads = flags["enable-worker"] or flags["single"]
    log(f"Starting k0s controller {VERSION}")
    sysinfo.preflight(flags, controller=True, worker=workloads)
    startup = config.load(layout.config, flags["single"])
    spec = startup["spec"]
    if spec["storage"].get("etcd", {}).get("externalCluster"):
        raise Failure("the stand-in k0s does not support an external etcd")
    faults.at_start(layout)
    for folder in (layout.run, layout.pki, layout.manifests):
        folder.mkdir(parents=True, exist_ok=True)

    with ExitStack() as stack:
        stack.enter_context(config.published(layout, startup))
        supervisor.kill_leftovers(layout)
        status = stack.enter_context(StatusSocket(layout, flags, startup))
        api = _start_api(stack, layout, flags, spec)
        if etcd.joinable(spec) and not flags["single"] and "control-api" not in flags["disable-components"]:
            argv = [executable, "api", f"--data-dir={layout.data}"]
            stack.enter_context(supervisor.Child(layout, "k0s-control-api", argv))
        leader, writer = _start_leases(stack, api, layout, flags, spec)
        status.serve()
        stack.callback(status.close)

        cluster = Cluster(api, layout, flags, startup, leader, writer)
        cluster.start()
        _start_elected(stack, api, layout, flags, cluster.spec)
        if workloads:
            _start_worker(stack, api, layout, flags, spec)
        faults.after_start(has_kubelet=workloads)
        stopping.wait()
        log("Shutting down k0s controller")


def _start_api(stack: ExitStack, layout: Layout, flags: Flags, spec: dict) -> kube.Client:
    initial_cluster = []
    if tokens.offered(flags) and not etcd.has_data(layout):
        initial_cluster = joinapi.join(layout, spec, tokens.read(flags, "controller"))
    pki.issue_etcd(layout, spec, etcd.peer_address(spec))
    stack.enter_context(etcd.child(layout, spec, initial_cluster))
    pki.issue_cluster(layout, spec)
    store = etcd.client(layout)
    wait_for("etcd is not ready", lambda: etcd.healthy(store))

    faults.after_api_start(stack.enter_context(controlplane.api_server(layout, spec)))
    api = kube.from_kubeconfig(layout.admin_conf)
    wait_for("kube-apiserver is not ready", lambda: api.raw("GET", "/readyz", timeout=3), interval=0.1)
    log("The API server is ready")
    return api


def _machine_id() -> str:
    """Opaque, like the Lease holder of releases before 1.30, and the same at every start."""
    return hashlib.sha256(socket.gethostname().encode()).hexdigest()


def _start_leases(stack: ExitStack, api: kube.Client, layout: Layout, flags: Flags, spec: dict):
    """Returns the general leadership, and the one that writes the worker ConfigMaps."""
    if flags["single"] or not etcd.joinable(spec):
        return leases.Alone(), leases.Alone()
    holder = layout.invocation if since("1.30") else _machine_id()

    def lease(name: str) -> leases.Lease:
        return stack.enter_context(leases.Lease(api, name, holder))

    lease(f"k0s-ctrl-{worker.node_name(flags) if since('1.33') else socket.gethostname().lower()}")
    leader = lease("k0s-endpoint-reconciler")
    return leader, lease(f"k0s-worker-config-{MINOR}") if FIXED else leader


def _start_elected(stack: ExitStack, api: kube.Client, layout: Layout, flags: Flags, spec: dict) -> None:
    def hand_over(name: str) -> None:
        leases.release(api, "kube-system", name, lambda holder: holder.startswith(f"{socket.gethostname()}_"))

    for name, child in (
        ("kube-scheduler", controlplane.scheduler(layout, spec)),
        ("kube-controller-manager", controlplane.controller_manager(layout, spec, flags)),
    ):
        if name not in flags["disable-components"]:
            # Whenever this host's copy is known to be gone, no other need wait for its Lease to expire.
            hand_over(name)
            stack.callback(hand_over, name)
            stack.enter_context(child)


def _start_worker(stack: ExitStack, api: kube.Client, layout: Layout, flags: Flags, spec: dict) -> None:
    flags.given["labels"] = [*flags["labels"], "node.k0sproject.io/role=control-plane"]
    if not (flags["single"] or flags["no-taints"]):
        role = "control-plane" if since("1.33") else "master"
        flags.given["taints"] = [*flags["taints"], f"node-role.kubernetes.io/{role}=:NoSchedule"]
    try:
        # Older releases send a controller's kubelet to the cluster's address, as they do any worker.
        server = api.server if since("1.33") else ""
        worker.ensure_credentials(layout, flags, lambda: tokens.create(api, spec, "worker", 300, server))
        kubeconfig = layout.kubelet_conf
        if since("1.34"):
            kubeconfig = worker.direct_kubeconfig(layout, api)
        worker.start(stack, layout, flags, kubeconfig, worker.load_profile(layout, flags, kubeconfig))
    except (Failure, OSError) as error:
        if since("1.34"):
            raise
        log(f"Failed to start controller worker: {error}", "error")
