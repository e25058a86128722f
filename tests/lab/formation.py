"""From nothing to a ready cluster, with the commands that an operator would use."""

import functools
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import admin, agent_build, balancers, images, kubernetes, network, releases, system_images
from .base import LabError, on_host, say, together, wait_for
from .host import Host
from .layout import DEFAULT_VERSION, Layout
from .provision import TOKEN_FILE, ignore_pre_flight_checks, install_arguments, provision
from .rootfs import rootfs
from .vm.machine import VirtualMachine

_TIMEOUT = 180
# How many times as long a lab with a virtual machine may take.
_EMULATED = 5
# The same for a default cluster. Its pods start one after another, and k0s replaces some as controllers join.
_WITH_DEFAULT_PODS = 4
_HOSTS = "/apis/k0s-agent.dev/v1alpha1/namespaces/k0s-agent/hosts"


def kubectl(layout: Layout) -> Path:
    # An official release brings its own Kubernetes, of a minor that the lab need not know.
    version = kubernetes.nearest(layout.version) or kubernetes.nearest(DEFAULT_VERSION)
    assert version
    return kubernetes.programs(version) / "kubectl"


def gather(layout: Layout) -> None:
    """Fill the caches. On a new machine the downloads overlap."""
    if layout.real:
        releases.executable(layout.version, None, layout.real)
    together([rootfs, lambda: kubectl(layout)])
    if layout.vm:
        VirtualMachine.gather()
    images.bundle()
    system_images.publish(layout, layout.version, None)


def form(layout: Layout) -> None:
    k0s = releases.executable(layout.version, None, layout.real)
    first, *others = layout.hosts
    failed = threading.Event()
    timeout = _TIMEOUT * (_EMULATED if layout.vm else _WITH_DEFAULT_PODS if layout.default_pods else 1)
    if layout.default_pods and not network.account_memory():
        say("the hosts' cgroups count no memory here: an unchanged metrics-server will never be Ready")
    balancers.start(layout)

    def wait(what: str, probe: Callable[[], object]) -> None:
        wait_for(what, lambda: failed.is_set() or probe(), timeout)
        if failed.is_set():
            raise _Abandoned

    started = {host.name: threading.Event() for host in layout.hosts}

    def bring_up(host: Host, after: Host | None) -> None:
        provision(layout, host, k0s, kubectl(layout))
        host.boot()
        balancers.equip(layout, host)
        if after:
            wait(f"k0s on {after.name}", started[after.name].is_set)
            role = "controller" if host.is_controller else "worker"
            token = first.run("k0s", "token", "create", f"--role={role}").stdout
            host.run("sh", "-c", f"umask 077; mkdir -p /etc/k0s; cat >{TOKEN_FILE}", input=token)
        host.run("k0s", "install", *install_arguments(layout, host))
        ignore_pre_flight_checks(host)
        if host.init == "openrc" and not host.is_controller:
            # `k0s start` asks about k0scontroller first, and takes OpenRC's "no such service" for an error.
            host.run("rc-service", host.service, "start")
        else:
            host.run("k0s", "start")
        if host.is_controller:
            wait(f"the admin kubeconfig on {host.name}", lambda: admin.save_credentials(host))
            wait(f"the API server on {host.name}", lambda: admin.is_ready(host))
        started[host.name].set()
        wait(f"the status socket on {host.name}", host.k0s_status)
        if host in layout.agents:
            install_agent(host, agent_build.venv())

    def guarded(job: Callable[[], object]) -> None:
        try:
            job()
        except _Abandoned:
            pass
        except BaseException:
            failed.set()
            raise

    # etcd admits one new member at a time, so controllers join in a chain. Workers need only the first.
    jobs = [functools.partial(bring_up, first, None)]
    for previous, host in zip(layout.hosts, others, strict=False):
        jobs.append(functools.partial(bring_up, host, previous if host.is_controller else first))
    if layout.agents:
        jobs.append(agent_build.venv)
    together((functools.partial(guarded, job) for job in jobs), interrupted=failed.set)

    nodes = [layout.node_name(host) for host in layout.hosts if layout.has_kubelet(host)]
    _wait_for_all(first, "/api/v1/nodes", nodes, _takes_pods, "a Ready Node", timeout / 2)
    accounts = "/api/v1/namespaces/default/serviceaccounts"
    _wait_for_all(first, accounts, ["default"], bool, "the service account")
    if layout.system_pods and nodes:
        _wait_for_system_pods(layout, len(nodes), timeout)
    reporters = [layout.node_name(host) for host in layout.agents]
    _wait_for_all(first, _HOSTS, reporters, _has_reported, "a report from the agent", timeout / 2)
    for host in layout.hosts:
        host.sync()


def install_agent(host: Host, venv: Path) -> None:
    """Install the agent, or replace it. It is running when this returns."""
    scripts = [on_host(venv) / "bin" / name for name in ("k0s-agent", "agentctl")]
    host.run("ln", "-sf", *scripts, "/usr/local/bin")
    host.run("k0s-agent", "install")
    host.sync()


class _Abandoned(Exception):
    """Another host failed, and its error is the one to show."""


def _wait_for_all(
    controller: Host,
    path: str,
    names: list[str],
    good: Callable[[dict[str, Any]], bool],
    what: str,
    timeout: float = _TIMEOUT / 2,
) -> None:
    missing = set(names)

    def all_there() -> bool:
        missing.difference_update(o["metadata"]["name"] for o in admin.items(controller, path) if good(o))
        return not missing

    try:
        wait_for(what, lambda: not missing or all_there(), timeout, every=0.25)
    except LabError as error:
        raise LabError(f"{error}: {', '.join(sorted(missing))}") from None


def _wait_for_system_pods(layout: Layout, nodes: int, timeout: float) -> None:
    def rolled_out(owner: dict[str, Any], least: int, *counts: str) -> bool:
        status = owner.get("status", {})
        first, *others = (status.get(count, 0) for count in counts)
        current = status.get("observedGeneration") == owner["metadata"]["generation"]
        return current and first >= owner["spec"].get("replicas", least) >= least and {*others} == {first}

    def on_every_node(owner: dict[str, Any]) -> bool:
        return rolled_out(owner, nodes, "desiredNumberScheduled", "updatedNumberScheduled", "numberReady")

    def name_servers(owner: dict[str, Any]) -> bool:
        # k0s asks for a second replica, and replaces the first, some time after a second Node has joined.
        return rolled_out(owner, min(nodes, 2), "replicas", "updatedReplicas", "readyReplicas")

    def one_replica(owner: dict[str, Any]) -> bool:
        return rolled_out(owner, 1, "replicas", "updatedReplicas", "readyReplicas")

    def wait(kind: str, name: str, good: Callable[[dict[str, Any]], bool]) -> None:
        path = f"/apis/apps/v1/namespaces/kube-system/{kind}"
        _wait_for_all(layout.hosts[0], path, [name], good, "the system pods", 2 * timeout)

    wait("daemonsets", "kube-proxy", on_every_node)
    if layout.dns:
        wait("deployments", "coredns", name_servers)
    if layout.default_pods:
        wait("daemonsets", "kube-router", on_every_node)
        wait("deployments", "metrics-server", one_replica)
    if layout.default_pods and not layout.single:
        wait("daemonsets", "konnectivity-agent", on_every_node)


def _takes_pods(node: dict[str, Any]) -> bool:
    conditions = {c["type"]: c["status"] for c in node.get("status", {}).get("conditions", [])}
    taints = {taint["key"] for taint in node["spec"].get("taints", [])}
    return conditions.get("Ready") == "True" and "node.kubernetes.io/not-ready" not in taints


def _has_reported(host: dict[str, Any]) -> bool:
    return bool(((host.get("status") or {}).get("agent") or {}).get("version"))
