"""What a controller keeps in the cluster. One loop does it all, woken by watches and Leases."""

import threading

import yaml

from . import charts, dynamic, schema, stacks, systempods, workerconfig
from .common import Failure, background, fingerprint, log, stopping, wait_for
from .flags import Flags
from .kube import Client
from .layout import Layout
from .release import since

_ENDPOINTS = "/api/v1/namespaces/default/endpoints"
_CONTROLLER_NODES = "labelSelector=node.k0sproject.io/role%3Dcontrol-plane"
_ROLE_LABEL = "node-role.kubernetes.io/control-plane"


def _system_rbac(disabled: list[str]) -> list[dict]:
    requests = "system:certificates.k8s.io:certificatesigningrequests"
    bindings = [
        ("kubelet-bootstrap", "system:node-bootstrapper", "system:bootstrappers"),
        ("node-autoapprove-bootstrap", f"{requests}:nodeclient", "system:bootstrappers"),
        ("node-autoapprove-certificate-rotation", f"{requests}:selfnodeclient", "system:nodes"),
    ]
    items = [stacks.binding("ClusterRole", *binding) for binding in bindings]
    if "autopilot" in disabled and since("1.33.7", "1.34.3"):
        return items
    name = "system:nodes:autopilot"
    grants = {
        "autopilot.k0sproject.io": ["*"],
        "": ["nodes", "pods", "pods/eviction", "namespaces"],
        "apps": ["*"],
    }
    rules = [{"apiGroups": [group], "resources": names, "verbs": ["*"]} for group, names in grants.items()]
    role = {"apiVersion": stacks.RBAC, "kind": "ClusterRole", "metadata": {"name": name}, "rules": rules}
    return [*items, role, stacks.binding("ClusterRole", name, name, "system:nodes")]


class Cluster:
    def __init__(self, api: Client, layout: Layout, flags: Flags, startup: dict, leader, writer) -> None:
        """`writer` is the Lease for worker ConfigMaps: in unfixed releases, the general `leader`."""
        self._api, self._layout, self._startup = api, layout, startup
        self._leader, self._writer = leader, writer
        self._disabled, self._dynamic = flags["disable-components"], flags["enable-dynamic-config"]
        self.spec = startup["spec"]
        self._seen_config: str | None = None
        self._written_worker_config: list[dict] = []
        self._applied_manifests: dict[str, list] = {}
        self._manifest_kinds: dict[str, set] = {}
        self._wake = threading.Event()
        self._due: set[str] = set()
        steps = {
            "worker-config": self._write_worker_config,
            "kube-proxy": lambda: systempods.write_kube_proxy(layout, self.spec),
            "coredns": lambda: systempods.write_coredns(api, layout, self.spec),
            "applier-manager": self._apply_manifests,
            "helm": lambda: self._leader.held and charts.reconcile(api),
            "node-role": self._label_controllers,
        }
        self._steps = {"config": self._read_config} if self._dynamic else {}
        self._steps |= {name: step for name, step in steps.items() if name not in self._disabled}

    def start(self) -> None:
        api = self._api
        # Controllers that start together race to create these, and the loser tries again.
        wait_for("failed to apply k0s's own objects", self._install)
        if self._dynamic:
            wait_for("failed to create ClusterConfig", lambda: dynamic.initialise(api, self._startup))
            wait_for("failed to read ClusterConfig", lambda: self._read_config() or True)
            api.on_change(dynamic.PATH, "", lambda: self._request("config"))
        elif "helm" in self._steps:
            charts.write_manifests(self._layout, self.spec)
        if "helm" in self._steps:
            api.on_change(charts.PATH, "", lambda: self._request("helm"))
        if "coredns" in self._steps:
            api.on_change("/api/v1/nodes", systempods.LINUX_NODES, lambda: self._request("coredns"))
        api.on_change(_ENDPOINTS, "fieldSelector=metadata.name%3Dkubernetes", self._endpoints_changed)
        api.on_change("/api/v1/nodes", _CONTROLLER_NODES, lambda: self._request("node-role"))
        self._leader.on_acquired.append(self._became_leader)
        self._writer.on_acquired.append(self._became_writer)
        self._request(*self._steps)
        background(self._loop)

    def _install(self) -> bool:
        if "system-rbac" not in self._disabled:
            former = [(stacks.RBAC, "ClusterRole")]
            stacks.apply(self._api, "bootstraprbac", _system_rbac(self._disabled), former)
        if "helm" in self._steps:
            crd = schema.crd("helm.k0sproject.io", "Chart", schema.CHART_SPEC, schema.CHART_STATUS)
            stacks.apply(self._api, "helm-crds", [crd])
        if self._dynamic:
            crd = schema.crd("k0s.k0sproject.io", "ClusterConfig", schema.CLUSTER_SPEC, {})
            stacks.apply(self._api, "api-config", [crd])
        return True

    def _request(self, *steps: str) -> None:
        self._due.update(steps)
        self._wake.set()

    def _endpoints_changed(self) -> None:
        self._request("worker-config")

    def _became_leader(self) -> None:
        self._applied_manifests = {}
        self._request("applier-manager", "helm", "node-role")

    def _became_writer(self) -> None:
        self._written_worker_config = []
        self._request("worker-config")

    def _loop(self) -> None:
        while not stopping.is_set():
            self._wake.clear()
            # Nothing watches the manifests folder, so every turn looks at it.
            self._due.add("applier-manager")
            failed = False
            for name, step in self._steps.items():
                if name in self._due:
                    self._due.discard(name)
                    try:
                        step()
                    except Exception as error:
                        log(f"Failed to reconcile {name}: {error}", "warning")
                        self._due.add(name)
                        failed = True
            self._wake.wait(0.5 if failed else 2)

    def _read_config(self) -> None:
        stored = self._api.call("GET", f"{dynamic.PATH}/k0s")
        if stored["metadata"]["resourceVersion"] == self._seen_config:
            return
        problem = None
        try:
            self.spec = dynamic.effective(self._startup, stored)
        except Failure as error:
            problem = error
        if not problem and "helm" in self._steps:
            charts.write_manifests(self._layout, self.spec)
        self._request("worker-config", "kube-proxy", "coredns", "applier-manager")
        dynamic.report(self._api, stored, problem)
        self._seen_config = stored["metadata"]["resourceVersion"]

    def _write_worker_config(self) -> None:
        if not self._writer.held:
            return
        addresses = [
            f"{address['ip']}:{subset['ports'][0]['port']}"
            for subset in self._api.call("GET", f"{_ENDPOINTS}/kubernetes").get("subsets", [])
            for address in subset.get("addresses", [])
        ]
        if not addresses:
            raise Failure("no API server addresses yet")
        items = workerconfig.objects(self.spec, sorted(addresses))
        # Like k0s, this writes on a change or a new leadership only: a deleted ConfigMap stays deleted.
        if items != self._written_worker_config:
            stacks.apply(self._api, workerconfig.STACK, items)
            self._written_worker_config = items

    def _apply_manifests(self) -> None:
        if not self._leader.held:
            return
        folders = {path.name for path in self._layout.manifests.iterdir() if path.is_dir()}
        errors = []
        for stack in sorted(folders | set(self._manifest_kinds)):
            try:
                self._apply_folder(stack)
            except (Failure, OSError, LookupError, TypeError, yaml.YAMLError) as error:
                errors.append(f"{stack}: {error}")
        if errors:
            raise Failure("; ".join(errors))

    def _apply_folder(self, stack: str) -> None:
        files = sorted((self._layout.manifests / stack).glob("*.yaml"))
        state = fingerprint(files)
        if state == self._applied_manifests.get(stack):
            return
        items = [item for file in files for item in yaml.load_all(file.read_text(), yaml.CSafeLoader) if item]
        kinds = self._manifest_kinds.setdefault(stack, {charts.KIND} if stack == "helm" else set())
        stacks.apply(self._api, stack, items, kinds)
        kinds.update((item["apiVersion"], item["kind"]) for item in items)
        self._applied_manifests[stack] = state

    def _label_controllers(self) -> None:
        """A kubelet may not give its own Node a role label."""
        if not self._leader.held:
            return
        for node in self._api.call("GET", f"/api/v1/nodes?{_CONTROLLER_NODES},!{_ROLE_LABEL}")["items"]:
            patch = {"metadata": {"labels": {_ROLE_LABEL: "true"}}}
            self._api.call("PATCH", f"/api/v1/nodes/{node['metadata']['name']}", patch)
