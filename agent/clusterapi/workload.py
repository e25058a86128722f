"""Reads and writes a workload cluster, using the kubeconfig that Cluster API keeps for it."""

import base64
import binascii
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agent.api.errors import AgentError, BadInput
from agent.api.kinds import HOST, NODE, UPGRADE
from agent.api.meta import MANAGER, NAMESPACE, Json, merge_patch, to_json
from agent.api.upgrade import Upgrade, UpgradeSpec
from agent.clusterapi.objects import Group, Texts
from agent.clusterapi.view import UPGRADE_NAME
from agent.kube.client import ApiError, Client
from agent.kube.kubeconfig import parse_kubeconfig
from agent.rollout.cluster.selection import GROUP_ANNOTATION
from agent.rollout.cluster.snapshot import Member
from agent.runtime.documents import load_documents

_MANAGER = f"{MANAGER}-cluster-api"
# These kubeconfig keys name a program or a local file, and are refused. Otherwise whoever can write the
# Secret could make the extension run a program, or send the extension's own token to another server.
_LOCAL = {"exec", "tokenFile", "client-certificate", "client-key", "certificate-authority"}


class NoAgent(AgentError):
    """The workload cluster answers but lacks the agent's CRDs, so no agent has run there."""


def connect(secret: Texts) -> Client:
    source = f"the Secret {secret.key}"
    try:
        text = base64.b64decode(secret.data["value"]).decode()
    except (KeyError, binascii.Error, UnicodeError):
        raise BadInput(f"{source} has no kubeconfig under the key `value`") from None
    if local := sorted(_LOCAL.intersection(_keys(load_documents(text, source)))):
        raise BadInput(
            f"{source} uses {local[0]}", "It may name no file and no program: embed the credentials."
        )
    return Client(parse_kubeconfig(text, source, Path("/")), manager=_MANAGER)


def _keys(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (key for key, item in value.items() if item)
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _keys(item)


def read(client: Client) -> tuple[dict[str, Member], Upgrade | None]:
    try:
        # Read the Upgrade first, so that no Host is older than the Upgrade's phase.
        upgrade = client.get(UPGRADE, UPGRADE_NAME)
        hosts = client.list(HOST, NAMESPACE)
        nodes = {node.name: node for node in client.list(NODE)}
    except AgentError as error:
        status = error.status if isinstance(error, ApiError) else 503
        if status == 404:
            raise NoAgent(
                "no k0s-agent runs in the workload cluster",
                "Install it on every host, and for a hosted control plane the coordinator too.",
            ) from error
        if status < 500:
            raise AgentError(
                f"the workload cluster refuses Cluster API's kubeconfig: {error.cause}"
            ) from error
        raise AgentError(
            f"the workload cluster is out of reach: {error.cause}",
            "That is expected while the controller at that address restarts. A run under way goes on.",
        ) from error
    return {host.name: Member(host, nodes.get(host.name)) for host in hosts}, upgrade


def write(client: Client, present: Upgrade | None, spec: UpgradeSpec, group: Group) -> None:
    """Create the Upgrade, or patch it with a compare-and-swap.

    If two groups ask at once, only one of them gets it.
    """
    change = merge_patch(to_json(present.spec if present else UpgradeSpec()), to_json(spec))
    metadata: Json = {"name": UPGRADE_NAME, "annotations": {GROUP_ANNOTATION: str(group)}}
    if present:
        method, path = "PATCH", UPGRADE.path(name=UPGRADE_NAME)
        metadata["resourceVersion"] = present.metadata.resource_version
    else:
        method, path = "POST", UPGRADE.path()
    body = {"apiVersion": UPGRADE.api_version, "kind": UPGRADE.name, "metadata": metadata, "spec": change}
    try:
        # Validate strictly, because an older CRD would drop `restartOnly`, and then every host would restart.
        client.request(method, path, body, {"fieldManager": _MANAGER, "fieldValidation": "Strict"})
    except ApiError as error:
        if "unknown field" not in error.cause:
            raise
        raise AgentError(
            f"the workload cluster's agent is older than the extension: {error.cause}",
            "Upgrade k0s-agent on its controllers.",
        ) from error
