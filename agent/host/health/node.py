"""This host's Node: its name, and the DaemonSet pods and static pods that stay on it through a drain."""

import re
import socket
import ssl
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from pathlib import Path

from msgspec.structs import replace

from agent.api import core
from agent.api.errors import AgentError
from agent.api.kinds import Kind
from agent.api.meta import Data
from agent.k0s import system
from agent.k0s.install import Install, Process
from agent.kube.client import Client
from agent.kube.kubeconfig import load_kubeconfig

_REVISION = "controller-revision-hash"
# In DER, the byte before the common name is its length. A regex is used because a certificate parser is too
# large to load into the daemon.
_NODE_SUBJECT = re.compile(rb"(.)(system:node:.*)", re.DOTALL)


class HostPath(Data, frozen=True):
    path: str
    type: str = ""


class Volume(core.PodVolume, frozen=True):
    host_path: HostPath | None = None


class _Spec(core.PodSpec, frozen=True):
    volumes: tuple[Volume, ...] = ()
    host_network: bool = False


class _Started(Data, frozen=True):
    started_at: datetime | None = None


class _ContainerState(core._ContainerState, frozen=True):
    running: _Started = _Started()


class _ContainerStatus(core.ContainerStatus, frozen=True):
    state: _ContainerState = _ContainerState()


class _Status(core.PodStatus, frozen=True):
    container_statuses: tuple[_ContainerStatus, ...] = ()


class NodePod(core.Pod, frozen=True):
    spec: _Spec = _Spec()
    status: _Status = _Status()

    @property
    def is_running(self) -> bool:
        """Whether one of the pod's containers runs, and the pod is not terminating."""
        started = any(each.state.running.started_at for each in self.status.container_statuses)
        return started and self.metadata.deletion_timestamp is None

    @property
    def daemon_set(self) -> str | None:
        """The `namespace/name` of the DaemonSet that owns this pod. None if none does."""
        owner = self.owner
        return f"{self.metadata.namespace}/{owner.name}" if owner and owner.kind == "DaemonSet" else None

    @property
    def lineage(self) -> str | None:
        """A name that this pod shares with its replacement. None for a pod that may move to another Node."""
        if self.daemon_set:
            return f"DaemonSet {self.daemon_set}"
        return (
            f"static pod {self.key}" if "kubernetes.io/config.mirror" in self.metadata.annotations else None
        )


NODE_POD = Kind("v1", "Pod", "pods", NodePod)


def resident_pods(client: Client, node: str) -> list[NodePod]:
    """The pods that stay on the Node through a drain: DaemonSet pods and static pods."""
    return [pod for pod in client.list(NODE_POD, fields=f"spec.nodeName={node}") if pod.lineage]


def as_seen_since(boot: float, pod: NodePod) -> NodePod:
    """The pod, without its conditions unless all its containers have started since `boot`.

    A Ready condition from before the boot stays in the API until the new kubelet replaces it.
    """
    starts = [each.state.running.started_at for each in pod.status.container_statuses]
    # The API stores times in whole seconds.
    if starts and all(start and start.timestamp() >= int(boot) for start in starts):
        return pod
    return replace(pod, status=replace(pod.status, conditions=()))


def ready_lineages(pods: Iterable[NodePod]) -> tuple[str, ...]:
    """The names of the DaemonSets and static pods that have a Ready pod among `pods`."""
    return tuple(sorted({pod.lineage for pod in pods if pod.ready and pod.lineage}))


def not_back(pods: Collection[NodePod], were_ready: Collection[str]) -> list[NodePod]:
    """The pods of each DaemonSet or static pod in `were_ready` that has pods on this Node, but none that is Ready."""
    missing = set(were_ready).difference(ready_lineages(pods))
    return [pod for pod in pods if pod.lineage in missing]


def is_being_replaced(pod: NodePod, seen_ready: Collection[str]) -> bool:
    """Whether the pod is terminating, or is new (its UID was never seen Ready) and has not failed."""
    if pod.metadata.deletion_timestamp:
        return True
    return pod.metadata.uid not in seen_ready and not (pod.has_crashed or pod.failure)


def system_revisions(pods: Iterable[NodePod]) -> dict[str, str]:
    """The revision of each Ready pod of k0s's own DaemonSets, by DaemonSet, to recognise a later rollout of it."""
    own = (pod for pod in pods if pod.ready and pod.daemon_set in system.DAEMON_SETS)
    return {pod.lineage: pod.metadata.labels.get(_REVISION, "") for pod in own if pod.lineage}


def is_revised(pod: NodePod, revisions: Mapping[str, str]) -> bool:
    """Whether the pod belongs to one of k0s's own DaemonSets, and is terminating or has a new revision."""
    if pod.lineage is None or pod.lineage not in revisions:
        return False
    leaving = pod.metadata.deletion_timestamp is not None
    return leaving or pod.metadata.labels.get(_REVISION, "") != revisions[pod.lineage]


def renamed(install: Install, known_as: str | None) -> AgentError | None:
    """The problem and its remedy, if k0s would now start under another name than `known_as`."""
    override = install.kubelet_args.get("--hostname-override") if install.role.runs_kubelet else None
    name = (override or socket.gethostname()).lower()
    if known_as in (None, name):
        return None
    setting = "the kubelet's --hostname-override" if override else "the host's name, also in /etc/hostname,"
    return AgentError(
        f"this host is now named {name}, but the cluster knows it as {known_as}",
        f"Set {setting} back to {known_as}, and restart {install.service}.",
    )


def joined_as(install: Install, k0s: Process) -> str | None:
    """The Node that the kubelet's certificate is for. None if there is no certificate to read."""
    with suppress(AgentError, ValueError):
        return _certified_node(install.kubelet_kubeconfig, k0s) if install.role.runs_kubelet else None
    return None


@lru_cache(maxsize=1)
def _certified_node(kubeconfig: Path, _k0s: Process) -> str | None:
    """The Node name in the kubelet's certificate.

    It is cached for each k0s process, since joining under another name takes a restart.
    """
    text = load_kubeconfig(kubeconfig).client_certificate.decode()
    pem = text[text.index(ssl.PEM_HEADER) : text.index(ssl.PEM_FOOTER)] + ssl.PEM_FOOTER
    found = _NODE_SUBJECT.search(ssl.PEM_cert_to_DER_cert(pem))
    return found[2][: ord(found[1])].decode().removeprefix("system:node:") if found else None
