"""Requests for the hooks. The two JSON files were recorded from Cluster API v1.14.0 with k0smotron v2.1.0."""

import base64
import json
from pathlib import Path

from agent.clusterapi.objects import HANDLERS, HOOKS_API_VERSION


def _recorded(name):
    return json.loads(Path(__file__).with_name(f"{name}.json").read_text())


def path(hook):
    return f"/{HOOKS_API_VERSION}/{hook.lower()}/{HANDLERS[hook]}?timeout=30s"


def update_machine(machine=None):
    """For that stored Machine, of which Cluster API sends neither the status nor the owner."""
    request = _recorded("update-machine")
    if machine:
        kept = ("name", "namespace", "labels", "annotations")
        metadata = {key: value for key, value in machine["metadata"].items() if key in kept}
        request["desired"]["machine"] |= {"metadata": metadata, "spec": machine["spec"]}
    return request


def can_update_machine(old, new):
    """k0smotron never calls this hook, so it has UpdateMachine's objects on both sides."""
    current, desired = update_machine()["desired"], update_machine()["desired"]
    current["machine"]["spec"]["version"], desired["machine"]["spec"]["version"] = old, new
    kind = {"apiVersion": HOOKS_API_VERSION, "kind": "CanUpdateMachineRequest"}
    return {**kind, "current": current, "desired": desired}


def can_update_machine_set(old, new):
    request = _recorded("can-update-machine-set")
    for side, version in (("current", old), ("desired", new)):
        request[side]["machineSet"]["spec"]["template"]["spec"]["version"] = version
    return request


def patches(answer):
    """By the field that holds each, decoded."""
    found = {name: patch for name, patch in answer.items() if name.endswith("Patch")}
    assert all(each["patchType"] == "JSONMergePatch" for each in found.values())
    return {name: json.loads(base64.b64decode(each["patch"])) for name, each in found.items()}
