"""What the extension reads and writes in the management cluster, and in a workload cluster."""

import base64
import binascii
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from agent.api.errors import AgentError, BadInput
from agent.api.kinds import HOST, NODE
from agent.api.meta import MANAGER, NAMESPACE, Json, merge_patch, to_json
from agent.api.upgrade import Upgrade, UpgradeSpec
from agent.api.upgradekinds import UPGRADE
from agent.clusterapi import objects
from agent.clusterapi.objects import (
    MACHINE,
    SKIP_REMEDIATION,
    UPDATING_LABEL,
    ClusterApiMachine,
    MachineGroup,
    Owner,
    Texts,
)
from agent.clusterapi.settings import CONFIG_MAP_NAME, HOME, Settings, read_settings
from agent.clusterapi.view import UPGRADE_NAME, k0s_version
from agent.k0s.version import Version
from agent.kube.client import ApiError, Client, ignoring
from agent.kube.kubeconfig import parse_kubeconfig
from agent.rollout.cluster.selection import GROUP_ANNOTATION
from agent.rollout.cluster.snapshot import Member
from agent.runtime.documents import load_documents

_OWNERS = {kind.name: kind for kind in (objects.DEPLOYMENT, objects.CONTROL_PLANE)}

_MANAGER = f"{MANAGER}-cluster-api"
# These kubeconfig keys name a program or a local file, and are refused. Otherwise whoever can write the
# Secret could make the extension run a program, or send the extension's own token to another server.
_LOCAL = {"exec", "tokenFile", "client-certificate", "client-key", "certificate-authority", "proxy-url"}


class Management:
    """The extension's reads and writes in the management cluster."""

    def __init__(self, client: Client) -> None:
        self._client = client

    def machine(self, namespace: str, name: str) -> ClusterApiMachine | None:
        return self._client.get(MACHINE, name, namespace)

    def machines(self, namespace: str, cluster: str) -> tuple[ClusterApiMachine, ...]:
        found = self._client.list(MACHINE, namespace, f"{objects.CLUSTER_LABEL}={cluster}")
        return tuple(each for each in found if each.spec.cluster_name == cluster)

    def needing_rounds(self) -> Iterator[ClusterApiMachine]:
        """Yield the Machines that may need work although Cluster API calls no hook for them.

        These are the Machines that the extension has exempted from remediation, and controllers without a Node
        whose update is pending.
        """
        yield from self._client.list(MACHINE, labels=UPDATING_LABEL)
        pure = f"{objects.CONTROL_PLANE_LABEL},{objects.WORKER_ENABLED_LABEL}!=true"
        yield from (each for each in self._client.list(MACHINE, labels=pure) if each.nodeless and each.asked)

    def cluster(self, namespace: str, name: str) -> Owner:
        return self._client.get(objects.CLUSTER, name, namespace) or Owner()

    def owners(self, namespace: str, machines: Iterable[ClusterApiMachine]) -> dict[MachineGroup, Owner]:
        """Read the MachineDeployment or K0sControlPlane of each of these Machines whose in-place update is pending."""
        groups = {each.group for each in machines if each.asked and each.group.kind in _OWNERS}
        found = {group: self._client.get(_OWNERS[group.kind], group.name, namespace) for group in groups}
        return {group: owner for group, owner in found.items() if owner}

    def version(self, machine: ClusterApiMachine) -> Version:
        """Return the k0s version that the Machine asks for. Its K0sWorkerConfig may supply the k0s build number."""
        reference, config = machine.spec.bootstrap.config_ref, None
        if "k0s" not in machine.spec.version and reference.kind == objects.WORKER_CONFIG.name:
            config = self._client.get(objects.WORKER_CONFIG, reference.name, machine.metadata.namespace)
        if version := k0s_version(machine.spec.version, config.spec.version if config else None):
            return version
        raise AgentError(f"{machine.spec.version!r} is not a k0s version", "Write one such as v1.34.3+k0s.0.")

    def kubeconfig(self, namespace: str, cluster: str) -> Texts:
        name = f"{cluster}-kubeconfig"
        try:
            secret = self._client.get(objects.SECRET, name, namespace)
        except ApiError as error:
            if error.status != 403:
                raise
            raise AgentError(
                f"the extension may not read the Secret {namespace}/{name}",
                f"Run `kubectl -n {namespace} create rolebinding k0s-agent --clusterrole=k0s-agent:clusters "
                f"--serviceaccount={HOME}:extension`.",
            ) from error
        if secret is None:
            raise AgentError(f"the workload cluster is out of reach: there is no Secret {namespace}/{name}")
        return secret

    def settings(self, namespace: str, cluster: str) -> Settings:
        """Merge the settings for all clusters, for the namespace and for this cluster.

        The most specific one wins.
        """
        layers = []
        for place in dict.fromkeys([HOME, namespace]):
            found = self._client.get(objects.SETTINGS, CONFIG_MAP_NAME, place)
            data, source = found.data if found else {}, f"the ConfigMap {place}/{CONFIG_MAP_NAME}"
            # A misspelt key would otherwise let hosts restart without the site's gates.
            if strays := [key for key in data if not (key.startswith("settings.") and key.endswith(".yaml"))]:
                raise AgentError(
                    f"{source} has the key {strays[0]}",
                    "Its keys are settings.yaml and settings.CLUSTER.yaml.",
                )
            keys = ["settings.yaml", *([f"settings.{cluster}.yaml"] if place == namespace else [])]
            layers += [(f"{key} in {source}", data[key]) for key in keys if key in data]
        return read_settings(layers)

    def set_exempt(self, machine: ClusterApiMachine, exempt: bool) -> None:
        """Add or remove the Machine's exemption from remediation.

        An exemption that someone else set is left alone.
        """
        present = machine.metadata.annotations.get(SKIP_REMEDIATION)
        wanted = (MANAGER if exempt else None) if present in (None, MANAGER) else present
        if (wanted, exempt) != (present, UPDATING_LABEL in machine.metadata.labels):
            labels = {UPDATING_LABEL: "true" if exempt else None}
            change = {"labels": labels, "annotations": {SKIP_REMEDIATION: wanted}}
            if exempt:
                self._patch(machine, {"metadata": change})
            else:
                # Use a compare-and-swap, since Cluster API may have asked for another update since the
                # Machine was read.
                self._patch_if_unchanged(machine, change, {})

    def set_version(self, machine: ClusterApiMachine, version: str) -> None:
        self._patch_if_unchanged(machine, {}, {"spec": {"version": version}})

    def set_progress(self, machine: ClusterApiMachine, message: str) -> None:
        """Show the progress of an update in an annotation, for a Machine for which Cluster API calls no hook."""
        if machine.metadata.annotations.get(objects.PROGRESS_ANNOTATION) != message:
            self._patch(machine, {"metadata": {"annotations": {objects.PROGRESS_ANNOTATION: message}}})

    def end_update(self, machine: ClusterApiMachine) -> None:
        """Mark the update as finished.

        Cluster API then clears the pending hook, and its annotations on the Machine's other objects.
        """
        self._patch_if_unchanged(
            machine, {"annotations": {objects.IN_PROGRESS: None, objects.PROGRESS_ANNOTATION: None}}, {}
        )

    def _patch_if_unchanged(self, machine: ClusterApiMachine, metadata: Json, rest: Json) -> None:
        """Patch the Machine only if it is unchanged since it was read.

        After a conflict, the next pass decides again.
        """
        with ignoring(409):
            version = {"resourceVersion": machine.metadata.resource_version}
            self._patch(machine, {"metadata": {**metadata, **version}, **rest})

    def _patch(self, machine: ClusterApiMachine, body: Json) -> None:
        with ignoring(404):
            self._client.patch(MACHINE, machine.name, body, machine.metadata.namespace)


class NoAgent(AgentError):
    """The workload cluster answers but lacks the agent's CRDs, so no agent has run there."""


def connect_to_workload(secret: Texts) -> Client:
    """Return a client for the workload cluster, from the kubeconfig Secret that Cluster API keeps for it."""
    source = f"the Secret {secret.key}"
    try:
        text = base64.b64decode(secret.data["value"]).decode()
    except (KeyError, binascii.Error, UnicodeError):
        raise BadInput(f"{source} has no kubeconfig under the key `value`") from None
    if local := sorted(_LOCAL.intersection(_keys(load_documents(text, source)))):
        raise BadInput(
            f"{source} uses {local[0]}",
            "The kubeconfig must not name a file, a program or a proxy. Embed the credentials in it.",
        )
    return Client(parse_kubeconfig(text, source, Path("/")), manager=_MANAGER)


def _keys(value: Any) -> Iterator[str]:
    """Yield every key that has a non-empty value, at any depth of the data."""
    if isinstance(value, dict):
        yield from (key for key, item in value.items() if item)
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _keys(item)


def read_workload(client: Client) -> tuple[dict[str, Member], Upgrade | None]:
    """Read the workload cluster's Hosts with their Nodes, by name, and the Upgrade that the extension writes."""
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


def write_upgrade(client: Client, present: Upgrade | None, spec: UpgradeSpec, group: MachineGroup) -> None:
    """Create the Upgrade, or patch it with a compare-and-swap.

    An annotation records the `group`, the control plane or MachineDeployment for which it is written. If two groups
    ask at once, only one of them gets the Upgrade.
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
