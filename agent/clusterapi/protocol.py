"""The wire format of the requests and responses of Cluster API's runtime hooks."""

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
# The longest hook timeout that Cluster API allows, in seconds.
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
    handlers = [
        {
            "name": name,
            "requestHook": {"apiVersion": API_VERSION, "hook": hook},
            "timeoutSeconds": TIMEOUT,
            # With Ignore, Cluster API would treat a failed call as a finished update.
            "failurePolicy": "Fail",
        }
        for hook, name in HANDLERS.items()
    ]
    return answer("Success", handlers=handlers)
