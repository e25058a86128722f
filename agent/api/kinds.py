"""The API path of each kind of object, and how its JSON is decoded."""

import re
import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Generic, TypeVar, cast
from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from agent.api import core
from agent.api.core import Container, Pod, PodSpec, PodStatus
from agent.api.host import Host, HostSpec, HostStatus
from agent.api.meta import API_VERSION, Object

T = TypeVar("T")
T_co = TypeVar("T_co", bound=Object, covariant=True)
H = TypeVar("H", bound=Hashable)

# Anything nested this deeply is cut off. Validation's limit is far lower, so an object that was cut is never
# acted on.
CUT_AT = 100
# The closing quote of a string is optional. If it were required, each escaped quote inside an unterminated
# string would start a new search.
_TOKEN = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)
# How many values `_slim_pod` remembers for sharing. A few are enough, since the API lists the pods of one owner
# together.
_REMEMBERED = 256
_NO_ANNOTATIONS: dict[str, str] = {}


@dataclass(frozen=True)
class Kind(Generic[T_co]):
    api_version: str
    name: str
    plural: str
    type: type[T_co]
    # Called when an object fails to decode. It returns the usable part, or None if the error must stand.
    salvage: Callable[[bytes | msgspec.Raw], T_co | None] | None = None
    # Returns a copy of the object that takes less memory.
    slim: Callable[[Any], T_co] | None = None
    # Returns the object together with facts that only its raw JSON shows, such as unknown fields.
    enrich: Callable[[Any, bytes | msgspec.Raw], T_co] | None = None
    # Whether the schema lets a user nest values to any depth.
    free_form: bool = False

    def decode(self, body: bytes | msgspec.Raw) -> T_co:
        """Decode one object of this kind. If it does not fit its type, return the part that `salvage` can save."""
        body = _shallow(bytes(body)) if self.free_form else body
        try:
            found = msgspec.json.decode(body, type=self.type)
            found = self.enrich(found, body) if self.enrich else found
            return self.slim(found) if self.slim else found
        except msgspec.ValidationError:
            if self.salvage and (salvaged := self.salvage(body)):
                return salvaged
            raise

    def path(self, namespace: str = "", name: str = "") -> str:
        parts = ["/api" if self.api_version == "v1" else "/apis", self.api_version]
        parts += ["namespaces", quote(namespace, safe="")] if namespace else []
        parts += [self.plural, quote(name, safe=":")] if name else [self.plural]
        return "/".join(parts)


def decode_any_depth(body: bytes, type: type[T]) -> T:
    """Decode a list or a watch event, cutting off the deepest values if an object in it is nested too deeply.

    The API server accepts JSON that is too deep for Python, and one such object must not hide the others.
    """
    try:
        return msgspec.json.decode(body, type=type)
    except RecursionError:
        return msgspec.json.decode(_shallow(body), type=type)


def _shallow(body: bytes) -> bytes:
    """Return the JSON with an empty list in place of each value that is nested too deeply."""
    kept, depth, kept_from = bytearray(), 0, 0
    for token in _TOKEN.finditer(body):
        if token[0] in (b"[", b"{"):
            if (depth := depth + 1) == CUT_AT:
                kept += body[kept_from : token.start()] + b"[]"
        elif token[0] in (b"]", b"}"):
            kept_from, depth = token.end() if depth == CUT_AT else kept_from, depth - 1
    return bytes(kept + body[kept_from:])


class _HostWithoutStatus(Object):
    spec: HostSpec = HostSpec()


def _salvage_worker(body: bytes | msgspec.Raw) -> Host | None:
    """Return a worker's Host with a placeholder for its undecodable status, or None for a controller's Host.

    The API server accepts some values that Python does not, and one worker's status must not make the whole
    list of Hosts unreadable.
    """
    host = msgspec.json.decode(body, type=_HostWithoutStatus)
    message = "Its status cannot be read. If a newer k0s-agent wrote it, upgrade the controllers' agents."
    return None if host.spec.controller else Host(host.metadata, host.spec, HostStatus(message=message))


def _slim_pod(pod: Pod) -> Pod:
    """Shrink a pod, because the coordinator holds every pod of the cluster.

    Pods share the values that they have in common, and drop the fields that the agent never reads.
    """
    metadata, spec, status = pod.metadata, pod.spec, pod.status
    metadata = replace(
        metadata,
        namespace=sys.intern(metadata.namespace),
        labels=_labels(tuple(metadata.labels.items())),
        annotations=_NO_ANNOTATIONS,
        owner_references=_shared(metadata.owner_references),
    )
    # A drain cares only about emptyDir volumes and claims.
    volumes = tuple(v for v in spec.volumes if v.empty_dir or v.ephemeral or v.persistent_volume_claim)
    # A pod with a Node needs only its Ready condition, and a pod without one needs only the scheduler's message.
    kept = "Ready" if spec.node_name else "PodScheduled"
    readiness = tuple(
        replace(each, last_transition_time=None) for each in status.conditions if each.type == kept
    )
    selector, affinity = _labels(tuple(spec.node_selector.items())), _shared(spec.affinity)
    # Of the containers, only the mounts that may hold data are read.
    containers = _shared((Container(mounts),)) if (mounts := spec.disk_mounts) else ()
    node, restart_policy = sys.intern(spec.node_name), sys.intern(spec.restart_policy)
    spec = PodSpec(
        node, _shared(spec.tolerations), _shared(volumes), selector, affinity, restart_policy, containers
    )
    if pod.spec.holds_devices:
        spec = replace(spec, resource_claims=(core.Present(),))
    status = PodStatus(status.phase, status.reason, readiness, (), () if pod.ready else status.containers)
    return Pod(metadata, spec, _shared(status), pod.life)


@lru_cache(_REMEMBERED)
def _first_seen(value: Hashable) -> Hashable:
    """Return the cached object that equals `value`, so that equal values share their memory."""
    return value


def _shared(value: H) -> H:
    """Return an equal value that another pod already holds, if there is one, to save memory."""
    return cast(H, _first_seen(value))


@lru_cache(_REMEMBERED)
def _labels(pairs: tuple[tuple[str, str], ...]) -> dict[str, str]:
    """Return the labels as a dict that pods with the same labels share, to save memory."""
    return {sys.intern(key): value for key, value in pairs}


_RBAC = "rbac.authorization.k8s.io/v1"

HOST = Kind(API_VERSION, "Host", "hosts", Host, _salvage_worker)
NODE = Kind("v1", "Node", "nodes", core.Node)
POD = Kind("v1", "Pod", "pods", core.Pod, slim=_slim_pod)
VOLUME_CLAIM = Kind("v1", "PersistentVolumeClaim", "persistentvolumeclaims", core.VolumeClaim)
VOLUME = Kind("v1", "PersistentVolume", "persistentvolumes", core.PersistentVolume)
ATTACHMENT = Kind("storage.k8s.io/v1", "VolumeAttachment", "volumeattachments", core.VolumeAttachment)
CONFIG_MAP = Kind("v1", "ConfigMap", "configmaps", core.ConfigMap)
SECRET = Kind("v1", "Secret", "secrets", core.Secret)
EVENT = Kind("v1", "Event", "events", Object)
NAMESPACE_KIND = Kind("v1", "Namespace", "namespaces", Object)
LEASE = Kind("coordination.k8s.io/v1", "Lease", "leases", core.Lease)
REPLICA_SET = Kind("apps/v1", "ReplicaSet", "replicasets", core.PodOwner)
STATEFUL_SET = Kind("apps/v1", "StatefulSet", "statefulsets", core.PodOwner)
DAEMON_SET = Kind("apps/v1", "DaemonSet", "daemonsets", core.PodOwner)
STACK_DAEMON_SET = Kind("apps/v1", "DaemonSet", "daemonsets", core.StackWorkload)
STACK_DEPLOYMENT = Kind("apps/v1", "Deployment", "deployments", core.StackWorkload)
BUDGET = Kind("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets", core.DisruptionBudget)
ROLE = Kind(_RBAC, "Role", "roles", core.RbacRole)
ROLE_BINDING = Kind(_RBAC, "RoleBinding", "rolebindings", Object)
CRD = Kind("apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions", Object)
CLUSTER_CONFIG = Kind("k0s.k0sproject.io/v1beta1", "ClusterConfig", "clusterconfigs", core.Untyped)
CHART = Kind("helm.k0sproject.io/v1beta1", "Chart", "charts", core.Untyped)
AUTOPILOT_PLAN = Kind("autopilot.k0sproject.io/v1beta2", "Plan", "plans", core.Untyped)
UPDATE_CONFIG = Kind("autopilot.k0sproject.io/v1beta2", "UpdateConfig", "updateconfigs", Object)
RANCHER_PLAN = Kind("upgrade.cattle.io/v1", "Plan", "plans", core.Untyped)
HISTORY = Kind("v1", "ConfigMap", "configmaps", core.HistoryMap)
DECISIONS = Kind("v1", "ConfigMap", "configmaps", core.DecisionsMap)
# An Upgrade that is decoded as plain JSON, with its managedFields.
MANAGED_UPGRADE = Kind(API_VERSION, "Upgrade", "upgrades", core.Untyped, free_form=True)
