"""The API path and the decoder for each kind of object."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from urllib.parse import quote

import msgspec

from agent.api import core, nesting
from agent.api.freeze import Freeze
from agent.api.host import Host, HostSpec, HostStatus
from agent.api.meta import API_VERSION, Object
from agent.api.slim import slim_pod
from agent.api.unknown import mark_unknown_fields
from agent.api.upgrade import Upgrade

T_co = TypeVar("T_co", bound=Object, covariant=True)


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
    # Returns the object, marked with facts that only its raw JSON shows, such as unknown fields.
    mark: Callable[[Any, bytes | msgspec.Raw], T_co] | None = None
    # Whether the schema lets a user nest values to any depth.
    free_form: bool = False

    def decode(self, body: bytes | msgspec.Raw) -> T_co:
        body = nesting.shallow(bytes(body)) if self.free_form else body
        try:
            found = msgspec.json.decode(body, type=self.type)
            found = self.mark(found, body) if self.mark else found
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


_RBAC = "rbac.authorization.k8s.io/v1"

UPGRADE = Kind(API_VERSION, "Upgrade", "upgrades", Upgrade, mark=mark_unknown_fields, free_form=True)
FREEZE = Kind(API_VERSION, "Freeze", "freezes", Freeze)
HOST = Kind(API_VERSION, "Host", "hosts", Host, _salvage_worker)
NODE = Kind("v1", "Node", "nodes", core.Node)
POD = Kind("v1", "Pod", "pods", core.Pod, slim=slim_pod)
VOLUME_CLAIM = Kind("v1", "PersistentVolumeClaim", "persistentvolumeclaims", core.VolumeClaim)
VOLUME = Kind("v1", "PersistentVolume", "persistentvolumes", core.PersistentVolume)
ATTACHMENT = Kind("storage.k8s.io/v1", "VolumeAttachment", "volumeattachments", core.VolumeAttachment)
CONFIG_MAP = Kind("v1", "ConfigMap", "configmaps", core.ConfigMap)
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
