"""The requests and answers of Cluster API's runtime hooks, as they are on the wire."""

from typing import Literal

import msgspec

from agent.api.meta import Data, Json
from agent.clusterapi.objects import Config, Machine, Owner

API_VERSION = "hooks.runtime.cluster.x-k8s.io/v1alpha1"
HANDLERS = {
    "CanUpdateMachine": "can-update-machine",
    "CanUpdateMachineSet": "can-update-machine-set",
    "UpdateMachine": "update-machine",
}
# The most that Cluster API allows.
TIMEOUT = 30
RETRY_AFTER = 5
_LONGEST_MESSAGE = 2000


class MachineObjects(Data):
    machine: Machine
    bootstrap_config: Config | None = None


class ConfigTemplateSpec(Data):
    template: Config = Config()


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
    return {"status": status, "message": message[:_LONGEST_MESSAGE], **fields}


def progress(message: str, done: bool = False) -> Json:
    """Trouble is answered this way too: the text of a Failure never reaches the Machine."""
    return answer("Success", message, retryAfterSeconds=0 if done else RETRY_AFTER)


def version_patch(version: str, *path: str) -> Json:
    """Claims the `version` under that path. The bytes become base64 on the wire."""
    patch: Json = {"version": version or None}
    for key in reversed(path):
        patch = {key: patch}
    return {"patchType": "JSONMergePatch", "patch": msgspec.json.encode(patch)}


def discovery() -> Json:
    handlers = [
        {
            "name": name,
            "requestHook": {"apiVersion": API_VERSION, "hook": hook},
            "timeoutSeconds": TIMEOUT,
            # Under Ignore, Cluster API would take a call that failed for an update that is done.
            "failurePolicy": "Fail",
        }
        for hook, name in HANDLERS.items()
    ]
    return answer("Success", handlers=handlers)
