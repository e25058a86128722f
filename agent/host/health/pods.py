"""The pods that belong to this Node and stay through a drain: those of DaemonSets, and static ones."""

from collections.abc import Collection, Iterable

from agent.api import core
from agent.api.kinds import Kind
from agent.api.meta import Data
from agent.kube.client import Client


class HostPath(Data, frozen=True):
    path: str
    type: str = ""


class Volume(core.PodVolume, frozen=True):
    host_path: HostPath | None = None


class _Spec(core.PodSpec, frozen=True):
    volumes: tuple[Volume, ...] = ()


class _Container(Data, frozen=True):
    restart_count: int = 0


class _Status(core.PodStatus, frozen=True):
    init_container_statuses: tuple[_Container, ...] = ()
    container_statuses: tuple[_Container, ...] = ()


class NodePod(core.Pod, frozen=True):
    spec: _Spec = _Spec()
    status: _Status = _Status()

    @property
    def daemon_set(self) -> str:
        """`namespace/name` of the DaemonSet that owns it. Empty if none does."""
        owner = self.owner
        return f"{self.metadata.namespace}/{owner.name}" if owner and owner.kind == "DaemonSet" else ""

    @property
    def lineage(self) -> str:
        """What it shares with the pod that replaces it. Empty for a pod that may move to another Node."""
        if self.daemon_set:
            return f"DaemonSet {self.daemon_set}"
        return f"static pod {self.key}" if "kubernetes.io/config.mirror" in self.metadata.annotations else ""

    @property
    def has_crashed(self) -> bool:
        containers = self.status.init_container_statuses + self.status.container_statuses
        return any(each.restart_count for each in containers)


_NODE_POD = Kind("v1", "Pod", "pods", NodePod)


def resident_pods(client: Client, node: str) -> list[NodePod]:
    return [pod for pod in client.list(_NODE_POD, fields=f"spec.nodeName={node}") if pod.lineage]


def ready_lineages(pods: Iterable[NodePod]) -> tuple[str, ...]:
    return tuple(sorted({pod.lineage for pod in pods if pod.ready}))


def not_back(pods: Collection[NodePod], were_ready: Collection[str]) -> list[NodePod]:
    """The pods of each lineage that was Ready, and now has pods here but no Ready one."""
    missing = set(were_ready).difference(ready_lineages(pods))
    return [pod for pod in pods if pod.lineage in missing]


def is_being_replaced(pod: NodePod, seen_ready: Collection[str]) -> bool:
    """Whether it is on its way out, or is new (its UID was never seen Ready) and has not crashed."""
    if pod.metadata.deletion_timestamp:
        return True
    return pod.metadata.uid not in seen_ready and not pod.has_crashed
