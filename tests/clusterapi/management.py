"""Cluster API's objects in a lab's API server, written as its controllers write them."""

import json

from agent.clusterapi import objects
from tests.clusterapi import requests
from tests.e2e import kit

NAMESPACE = CLUSTER = "prod"
_KINDS = [
    *(
        (each.api_version, each.name, each.plural)
        for each in (objects.CLUSTER, objects.MACHINE, objects.DEPLOYMENT, objects.CONTROL_PLANE)
    ),
    ("runtime.cluster.x-k8s.io/v1beta2", "ExtensionConfig", "extensionconfigs"),
    ("cert-manager.io/v1", "Issuer", "issuers"),
    ("cert-manager.io/v1", "Certificate", "certificates"),
]


def _crd(api_version, kind, plural):
    group, version = api_version.split("/")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Cluster" if kind == "ExtensionConfig" else "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


def _object(kind, name, **rest):
    metadata = {"name": name, "namespace": NAMESPACE, **rest.pop("metadata", {})}
    return {"apiVersion": kind.api_version, "kind": kind.name, "metadata": metadata, **rest}


class Management:
    """The lab's cluster manages itself. The Machine of host `w1` is `prod-w1`, and methods take the host."""

    def __init__(self, lab):
        self._lab = lab
        kit.create(lab, *(_crd(*each) for each in _KINDS))
        lab.kubectl("create", "namespace", NAMESPACE)
        lab.kubectl("wait", "--for=condition=Established", "crds", "--all")
        kit.create(
            lab,
            _object(objects.CLUSTER, CLUSTER),
            _object(objects.CONTROL_PLANE, "prod-cp", spec={"version": kit.OLD}),
            _object(objects.DEPLOYMENT, "prod-md", spec={"template": {"spec": {"version": kit.OLD}}}),
            _object(objects.SECRET, "prod-kubeconfig", stringData={"value": lab.kubeconfig().read_text()}),
        )
        kit.create(lab, *map(self._new_machine, lab.hosts))

    def _new_machine(self, host):
        recorded = requests.update_machine()["desired"]["machine"]
        spec = recorded["spec"] | {"version": kit.OLD, "providerID": f"remote-machine://{host}:22"}
        if host in self._lab.workers:
            metadata = {"labels": recorded["metadata"]["labels"]}
            status = {"nodeRef": {"name": self._lab.node_name(host)}}
        else:
            plane = kit.get(self._lab, "-n", NAMESPACE, "k0scontrolplanes", "prod-cp")
            owner = {key: (plane | plane["metadata"])[key] for key in ("apiVersion", "kind", "name", "uid")}
            metadata = {
                "labels": {objects.CLUSTER_LABEL: CLUSTER, objects.CONTROL_PLANE_LABEL: "true"},
                "ownerReferences": [owner | {"controller": True}],
            }
            spec["bootstrap"] = {"configRef": {"kind": objects.CONTROLLER_CONFIG, "name": f"prod-{host}"}}
            status = {"addresses": [{"type": "ExternalIP", "address": self._lab.address(host)}]}
        return _object(objects.MACHINE, f"prod-{host}", metadata=metadata, spec=spec, status=status)

    def patch(self, kind, name, change):
        self._lab.kubectl(
            "-n", NAMESPACE, "patch", kind.plural, name, "--type=merge", "-p", json.dumps(change)
        )

    def machine(self, host):
        return kit.get(self._lab, "-n", NAMESPACE, "machines", f"prod-{host}")

    def annotations(self, host):
        return self.machine(host)["metadata"].get("annotations", {})

    def is_exempt(self, host):
        return objects.SKIP_REMEDIATION in self.annotations(host)

    def want(self, host, version):
        """Sets the version of the host's group."""
        if host in self._lab.workers:
            self.patch(objects.DEPLOYMENT, "prod-md", {"spec": {"template": {"spec": {"version": version}}}})
        else:
            self.patch(objects.CONTROL_PLANE, "prod-cp", {"spec": {"version": version}})

    def ask(self, host, version):
        self.want(host, version)
        marks = requests.update_machine()["desired"]["machine"]["metadata"]["annotations"]
        change = {"metadata": {"annotations": marks}, "spec": {"version": version}}
        self.patch(objects.MACHINE, f"prod-{host}", change)

    def end(self, host):
        marks = dict.fromkeys([objects.IN_PROGRESS, objects.PENDING_HOOKS])
        self.patch(objects.MACHINE, f"prod-{host}", {"metadata": {"annotations": marks}})
