"""The writes that a decision asks for. Each is a create, or a compare-and-swap on the version that was seen."""

from dataclasses import dataclass
from typing import Literal

from agent.api.core import Pod
from agent.api.kinds import POD, Kind
from agent.api.meta import MANAGED_BY, MANAGER, Json, Object, merge_patch, to_json

OURS = {MANAGED_BY: MANAGER}


@dataclass(frozen=True)
class Note:
    """An Event to record on an Upgrade if the write that carries it succeeds."""

    upgrade: str
    reason: str
    message: str
    warning: bool = False


@dataclass(frozen=True)
class Write:
    verb: Literal["create", "patch", "delete", "evict"]
    kind: Kind[Object]
    namespace: str
    name: str
    body: Json
    subresource: str = ""
    note: Note | None = None

    @property
    def key(self) -> str:
        return write_key(self.kind, self.namespace, self.name)


def write_key(kind: Kind[Object], namespace: str, name: str) -> str:
    return f"{kind.name} {namespace}/{name}" if namespace else f"{kind.name} {name}"


def create(kind: Kind[Object], namespace: str, name: str, body: Json, labels: dict[str, str] = OURS) -> Write:
    return Write("create", kind, namespace, name, {"metadata": {"name": name, "labels": labels}, **body})


def patch(
    kind: Kind[Object], seen: Object, body: Json, note: Note | None = None, subresource: str = ""
) -> Write:
    """Return a merge patch that the API server refuses if the object has changed since it was `seen`."""
    metadata = {**body.get("metadata", {}), "resourceVersion": seen.metadata.resource_version}
    return Write(
        "patch", kind, seen.metadata.namespace, seen.name, {**body, "metadata": metadata}, subresource, note
    )


def difference(old: object, new: object) -> Json:
    return merge_patch(to_json(old), to_json(new))


def delete(kind: Kind[Object], seen: Object) -> Write:
    body = {"preconditions": {"resourceVersion": seen.metadata.resource_version}}
    return Write("delete", kind, seen.metadata.namespace, seen.name, body)


def delete_pod(pod: Pod, grace: int | None = None) -> Write:
    """Return a write that deletes the pod by uid, since a StatefulSet's next pod has the same name on another
    Node.
    """
    options: Json = {"preconditions": {"uid": pod.metadata.uid}}
    if grace is not None:
        options["gracePeriodSeconds"] = grace
    return Write("delete", POD, pod.metadata.namespace, pod.name, options)


def evict(pod: Pod, grace: int | None = None) -> Write:
    body = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": pod.name, "namespace": pod.metadata.namespace},
        "deleteOptions": delete_pod(pod, grace).body,
    }
    return Write("evict", POD, pod.metadata.namespace, pod.name, body, "eviction")
