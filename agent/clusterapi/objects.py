"""The objects of Cluster API and k0smotron, cut down to the fields that the extension reads."""

from typing import NamedTuple

from agent.api.core import NodeAddress
from agent.api.kinds import Kind
from agent.api.meta import GROUP, Data, Object

CLUSTER_LABEL = "cluster.x-k8s.io/cluster-name"
CONTROL_PLANE_LABEL = "cluster.x-k8s.io/control-plane"
DEPLOYMENT_LABEL = "cluster.x-k8s.io/deployment-name"
WORKER_ENABLED_LABEL = "k0smotron.io/control-plane-worker-enabled"
IN_PROGRESS = "in-place-updates.internal.cluster.x-k8s.io/update-in-progress"
PENDING_HOOKS = "runtime.cluster.x-k8s.io/pending-hooks"
PAUSED = "cluster.x-k8s.io/paused"
CONTROLLER_CONFIG = "K0sControllerConfig"
SKIP_REMEDIATION = "cluster.x-k8s.io/skip-remediation"

# The extension puts this label on each Machine whose host may be restarted, so that it can find them again.
UPDATING_LABEL = f"{GROUP}/updating"
# On a Machine that has no Node, this annotation holds the message that the UpdateMachine hook would have
# returned.
PROGRESS_ANNOTATION = f"{GROUP}/progress"


class Group(NamedTuple):
    """The object that sets the version of several Machines at once: a control plane or a MachineDeployment."""

    kind: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind}/{self.name}"


class Reference(Data):
    api_group: str = ""
    kind: str = ""
    name: str = ""


class Bootstrap(Data):
    config_ref: Reference = Reference()


class MachineSpec(Data, rename={"cluster_name": "clusterName", "provider_id": "providerID"}):
    cluster_name: str = ""
    version: str = ""
    provider_id: str = ""
    bootstrap: Bootstrap = Bootstrap()


class MachineStatus(Data):
    node_ref: Reference = Reference()
    addresses: tuple[NodeAddress, ...] = ()


class Machine(Object):
    spec: MachineSpec = MachineSpec()
    status: MachineStatus = MachineStatus()

    @property
    def controls(self) -> bool:
        return CONTROL_PLANE_LABEL in self.metadata.labels

    @property
    def owner(self) -> Group:
        owners = (Group(each.kind, each.name) for each in self.metadata.owner_references if each.controller)
        return next(owners, Group("Machine", self.name))

    @property
    def group(self) -> Group:
        if deployment := self.metadata.labels.get(DEPLOYMENT_LABEL):
            return Group(DEPLOYMENT.name, deployment)
        if self.controls and self.owner.kind == "Machine":
            return Group("Cluster", self.spec.cluster_name)
        return self.owner

    @property
    def asked(self) -> bool:
        """Whether Cluster API is waiting for this Machine to be updated in place.

        Cluster API writes the pending hook last, after the new version.
        """
        notes = self.metadata.annotations
        pending = "UpdateMachine" in notes.get(PENDING_HOOKS, "").split(",")
        return pending and IN_PROGRESS in notes and not self.metadata.deletion_timestamp

    @property
    def nodeless(self) -> bool:
        """Whether this is a controller that runs no kubelet.

        Cluster API never calls the hook for a Machine with no Node.
        """
        worker = self.metadata.labels.get(WORKER_ENABLED_LABEL) == "true"
        of_k0s = self.spec.bootstrap.config_ref.kind == CONTROLLER_CONFIG
        return self.controls and of_k0s and not worker and not self.status.node_ref.name


class MachineTemplate(Data):
    spec: MachineSpec = MachineSpec()


class OwnerSpec(Data):
    version: str = ""
    template: MachineTemplate = MachineTemplate()
    paused: bool = False


class Owner(Object):
    """A Cluster, a K0sControlPlane, a MachineDeployment or a MachineSet."""

    spec: OwnerSpec = OwnerSpec()

    @property
    def version(self) -> str:
        return self.spec.version or self.spec.template.spec.version

    @property
    def paused(self) -> bool:
        return self.spec.paused or PAUSED in self.metadata.annotations


class Provisioner(Data):
    platform: str = ""


class ConfigSpec(Data):
    version: str = ""
    provisioner: Provisioner = Provisioner()


class Config(Object):
    """A K0sWorkerConfig or a K0sControllerConfig."""

    spec: ConfigSpec = ConfigSpec()


class Texts(Object):
    """A ConfigMap, or a Secret."""

    data: dict[str, str] = {}


_CORE = "cluster.x-k8s.io/v1beta2"

CLUSTER = Kind(_CORE, "Cluster", "clusters", Owner)
MACHINE = Kind(_CORE, "Machine", "machines", Machine)
DEPLOYMENT = Kind(_CORE, "MachineDeployment", "machinedeployments", Owner)
CONTROL_PLANE = Kind(f"controlplane.{_CORE}", "K0sControlPlane", "k0scontrolplanes", Owner)
WORKER_CONFIG = Kind(f"bootstrap.{_CORE}", "K0sWorkerConfig", "k0sworkerconfigs", Config)
SECRET = Kind("v1", "Secret", "secrets", Texts)
SETTINGS = Kind("v1", "ConfigMap", "configmaps", Texts)
