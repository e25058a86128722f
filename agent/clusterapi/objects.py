"""Cluster API's objects and hook messages, and k0smotron's objects, cut down to the fields that the extension reads."""

from typing import Literal, NamedTuple

import msgspec

from agent.api.core import NodeAddress
from agent.api.kinds import Kind
from agent.api.meta import GROUP, Data, Json, Object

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

_CORE = "cluster.x-k8s.io/v1beta2"
HOOKS_API_VERSION = "hooks.runtime.cluster.x-k8s.io/v1alpha1"
HANDLERS = {
    "CanUpdateMachine": "can-update-machine",
    "CanUpdateMachineSet": "can-update-machine-set",
    "UpdateMachine": "update-machine",
}
# The longest hook timeout that Cluster API allows, in seconds.
TIMEOUT = 30
RETRY_AFTER = 5
_LONGEST_MESSAGE = 2000


class MachineGroup(NamedTuple):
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


class ClusterApiMachine(Object):
    spec: MachineSpec = MachineSpec()
    status: MachineStatus = MachineStatus()

    @property
    def controls(self) -> bool:
        """Whether the Machine belongs to the control plane."""
        return CONTROL_PLANE_LABEL in self.metadata.labels

    @property
    def owner(self) -> MachineGroup:
        """The object that controls the Machine, such as a MachineSet, or the Machine itself if there is none."""
        owners = (
            MachineGroup(each.kind, each.name) for each in self.metadata.owner_references if each.controller
        )
        return next(owners, MachineGroup("Machine", self.name))

    @property
    def group(self) -> MachineGroup:
        """The object whose Machines are updated together with this one: its MachineDeployment or control plane.

        Control plane Machines that have no owner are grouped under their Cluster.
        """
        if deployment := self.metadata.labels.get(DEPLOYMENT_LABEL):
            return MachineGroup(DEPLOYMENT.name, deployment)
        if self.controls and self.owner.kind == "Machine":
            return MachineGroup("Cluster", self.spec.cluster_name)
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


class BootstrapConfig(Object):
    """A K0sWorkerConfig or a K0sControllerConfig."""

    spec: ConfigSpec = ConfigSpec()


class Texts(Object):
    """A ConfigMap, or a Secret."""

    data: dict[str, str] = {}


CLUSTER = Kind(_CORE, "Cluster", "clusters", Owner)
MACHINE = Kind(_CORE, "Machine", "machines", ClusterApiMachine)
DEPLOYMENT = Kind(_CORE, "MachineDeployment", "machinedeployments", Owner)
CONTROL_PLANE = Kind(f"controlplane.{_CORE}", "K0sControlPlane", "k0scontrolplanes", Owner)
WORKER_CONFIG = Kind(f"bootstrap.{_CORE}", "K0sWorkerConfig", "k0sworkerconfigs", BootstrapConfig)
SECRET = Kind("v1", "Secret", "secrets", Texts)
SETTINGS = Kind("v1", "ConfigMap", "configmaps", Texts)


class MachineObjects(Data):
    machine: ClusterApiMachine
    bootstrap_config: BootstrapConfig | None = None


class ConfigTemplateSpec(Data):
    template: BootstrapConfig = BootstrapConfig()


class ConfigTemplate(Data):
    spec: ConfigTemplateSpec = ConfigTemplateSpec()


class MachineSetObjects(Data):
    machine_set: Owner
    bootstrap_config_template: ConfigTemplate | None = None


class CanUpdateMachine(Data):
    current: MachineObjects
    desired: MachineObjects


class CanUpdateMachineSet(Data):
    current: MachineSetObjects
    desired: MachineSetObjects


class UpdateMachine(Data):
    desired: MachineObjects


def answer(status: Literal["Success", "Failure"], message: str = "", **fields: object) -> Json:
    """Build the body of a response to one of Cluster API's hooks."""
    return {"status": status, "message": message[:_LONGEST_MESSAGE], **fields}


def progress(message: str, done: bool = False) -> Json:
    """Build an UpdateMachine response.

    Problems are reported this way too, since the message of a Failure never reaches the Machine.
    """
    return answer("Success", message, retryAfterSeconds=0 if done else RETRY_AFTER)


def version_patch(version: str, *path: str) -> Json:
    """Build the patch that tells Cluster API that the `version` under `path` can change in place.

    The patch is bytes, which become base64 on the wire.
    """
    patch: Json = {"version": version or None}
    for key in reversed(path):
        patch = {key: patch}
    return {"patchType": "JSONMergePatch", "patch": msgspec.json.encode(patch)}


def discovery() -> Json:
    """Build the Discovery response, which tells Cluster API the hooks that this extension serves."""
    handlers = [
        {
            "name": name,
            "requestHook": {"apiVersion": HOOKS_API_VERSION, "hook": hook},
            "timeoutSeconds": TIMEOUT,
            # With Ignore, Cluster API would treat a failed call as a finished update.
            "failurePolicy": "Fail",
        }
        for hook, name in HANDLERS.items()
    ]
    return answer("Success", handlers=handlers)
