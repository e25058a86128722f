"""What the extension reads and writes in the management cluster."""

from collections.abc import Iterable, Iterator

from agent.api.errors import AgentError
from agent.api.meta import MANAGER, Json
from agent.clusterapi import objects
from agent.clusterapi.objects import MACHINE, SKIP_REMEDIATION, UPDATING_LABEL, Group, Machine, Owner, Texts
from agent.clusterapi.settings import CONFIG_MAP_NAME, HOME, Settings, read_settings
from agent.clusterapi.versions import k0s_version
from agent.k0s.version import Version
from agent.kube.client import ApiError, Client, ignoring

_OWNERS = {kind.name: kind for kind in (objects.DEPLOYMENT, objects.CONTROL_PLANE)}


class Management:
    def __init__(self, client: Client) -> None:
        self._client = client

    def machine(self, namespace: str, name: str) -> Machine | None:
        return self._client.get(MACHINE, name, namespace)

    def machines(self, namespace: str, cluster: str) -> tuple[Machine, ...]:
        found = self._client.list(MACHINE, namespace, f"{objects.CLUSTER_LABEL}={cluster}")
        return tuple(each for each in found if each.spec.cluster_name == cluster)

    def needing_rounds(self) -> Iterator[Machine]:
        """Yield the Machines that may need work although Cluster API calls no hook for them."""
        yield from self._client.list(MACHINE, labels=UPDATING_LABEL)
        pure = f"{objects.CONTROL_PLANE_LABEL},{objects.WORKER_ENABLED_LABEL}!=true"
        yield from (each for each in self._client.list(MACHINE, labels=pure) if each.nodeless and each.asked)

    def cluster(self, namespace: str, name: str) -> Owner:
        return self._client.get(objects.CLUSTER, name, namespace) or Owner()

    def owners(self, namespace: str, machines: Iterable[Machine]) -> dict[Group, Owner]:
        groups = {each.group for each in machines if each.asked and each.group.kind in _OWNERS}
        found = {group: self._client.get(_OWNERS[group.kind], group.name, namespace) for group in groups}
        return {group: owner for group, owner in found.items() if owner}

    def version(self, machine: Machine) -> Version:
        reference, config = machine.spec.bootstrap.config_ref, None
        if "k0s" not in machine.spec.version and reference.kind == objects.WORKER_CONFIG.name:
            config = self._client.get(objects.WORKER_CONFIG, reference.name, machine.metadata.namespace)
        if version := k0s_version(machine.spec.version, config.spec.version if config else ""):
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

    def set_exempt(self, machine: Machine, exempt: bool) -> None:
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
                self._swap(machine, change, {})

    def set_version(self, machine: Machine, version: str) -> None:
        self._swap(machine, {}, {"spec": {"version": version}})

    def set_progress(self, machine: Machine, message: str) -> None:
        if machine.metadata.annotations.get(objects.PROGRESS_ANNOTATION) != message:
            self._patch(machine, {"metadata": {"annotations": {objects.PROGRESS_ANNOTATION: message}}})

    def end_update(self, machine: Machine) -> None:
        """Mark the update as finished.

        Cluster API then clears the pending hook, and its annotations on the Machine's other objects.
        """
        self._swap(
            machine, {"annotations": {objects.IN_PROGRESS: None, objects.PROGRESS_ANNOTATION: None}}, {}
        )

    def _swap(self, machine: Machine, metadata: Json, rest: Json) -> None:
        """Patch the Machine only if it is unchanged since it was read.

        After a conflict, the next pass decides again.
        """
        with ignoring(409):
            version = {"resourceVersion": machine.metadata.resource_version}
            self._patch(machine, {"metadata": {**metadata, **version}, **rest})

    def _patch(self, machine: Machine, body: Json) -> None:
        with ignoring(404):
            self._client.patch(MACHINE, machine.name, body, machine.metadata.namespace)
