"""Dynamic configuration: the ClusterConfig object, and the Events that report on it."""

import socket

from . import config, images
from .common import Failure, merged, timestamp
from .kube import Client

PATH = f"/apis/{config.API_VERSION}/namespaces/kube-system/clusterconfigs"


def initialise(api: Client, startup: dict) -> bool:
    """The file gives the object its first content only."""
    if not api.find(f"{PATH}/k0s"):
        metadata = {"name": "k0s", "namespace": "kube-system"}
        body = {"apiVersion": config.API_VERSION, "kind": "ClusterConfig", "metadata": metadata}
        spec = config.cluster_wide(startup)
        # A stored default would pin the first release's image for good.
        spec["images"] = images.without_defaults(spec["images"])
        api.call("POST", PATH, body | {"spec": spec})
    return True


def effective(startup: dict, stored: dict) -> dict:
    """The stored cluster-wide settings, with this controller's local ones."""
    local = startup["spec"]
    spec = merged(
        config.cluster_wide(config.with_defaults({"spec": stored.get("spec")})),
        {
            "api": local["api"],
            "storage": local["storage"],
            "network": {field: local["network"][field] for field in ("serviceCIDR", "clusterDomain")},
        },
    )
    config.check(spec)
    return spec


def report(api: Client, stored: dict, error: Failure | None) -> None:
    subject = {field: stored["metadata"][field] for field in ("name", "namespace", "uid", "resourceVersion")}
    event = {
        "metadata": {"generateName": "k0s."},
        "involvedObject": subject | {"apiVersion": config.API_VERSION, "kind": "ClusterConfig"},
        "firstTimestamp": timestamp(),
        "lastTimestamp": timestamp(),
        "action": "ConfigReconciling",
        "reportingComponent": "k0s-controller",
        "reportingInstance": socket.gethostname(),
        "type": "Warning" if error else "Normal",
        "reason": "FailedReconciling" if error else "SuccessfulReconcile",
        "message": str(error or "Successfully reconciled cluster config"),
    }
    api.call("POST", "/api/v1/namespaces/kube-system/events", event)
