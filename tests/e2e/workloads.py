"""Pods for the lab tests and the demo to move about."""

from tests.e2e.kit import by_name, create, eventually
from tests.lab.images import BUSYBOX

_ON_CONTROLLERS_TOO = [
    {"key": f"node-role.kubernetes.io/{role}"} | {"operator": "Exists"}
    for role in ("control-plane", "master")
]
SERVE = "httpd -f -p 8080 -h /www"


def pod(name, script=SERVE, host_path=None, host_path_type="Directory", **spec):
    """A template whose pod is Ready while `script` serves. `host_path` is mounted at /host."""
    container = {
        "name": "main",
        "image": BUSYBOX,
        "imagePullPolicy": "Never",
        "command": ["sh", "-c", script],
        "readinessProbe": {"tcpSocket": {"port": 8080}, "periodSeconds": 1, "failureThreshold": 10},
    }
    if host_path:
        container["volumeMounts"] = [{"name": "host", "mountPath": "/host"}]
        spec["volumes"] = [{"name": "host", "hostPath": {"path": host_path, "type": host_path_type}}]
    spec = {
        "containers": [container],
        "terminationGracePeriodSeconds": 1,
        "tolerations": _ON_CONTROLLERS_TOO,
        **spec,
    }
    return {"metadata": {"labels": {"app": name}}, "spec": spec}


def preferring(node):
    """The affinity of a pod that starts on that Node, and goes elsewhere when it must."""
    term = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}]}
    liking = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": term}]}
    return {"nodeAffinity": liking}


def _owner(kind, template, **spec):
    labels = template["metadata"]["labels"]
    spec = {"selector": {"matchLabels": labels}, "template": template, **spec}
    return {
        "apiVersion": "apps/v1",
        "kind": kind,
        "metadata": {"name": labels["app"], "labels": labels},
        "spec": spec,
    }


def deployment(template, replicas):
    return _owner("Deployment", template, replicas=replicas)


def daemon_set(template):
    return _owner("DaemonSet", template)


def budget(name, min_available):
    return {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {"name": f"{name}-budget", "labels": {"app": name}},
        "spec": {"minAvailable": min_available, "selector": {"matchLabels": {"app": name}}},
    }


def is_ready(found):
    ready = any(
        (each["type"], each["status"]) == ("Ready", "True") for each in found["status"].get("conditions", ())
    )
    return ready and "deletionTimestamp" not in found["metadata"]


def pods(lab, name):
    return list(by_name(lab, "pods", "-l", f"app={name}").values())


def until_ready(lab, name, count):
    eventually(lambda: sum(map(is_ready, pods(lab, name))) == count, f"{count} Ready pods of {name}", 180)


def start_web(lab, replicas):
    """A Deployment named `web`, spread over the Nodes, of which one pod at a time may be away."""
    spread = {
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": {"app": "web"}},
    }
    create(
        lab, deployment(pod("web", topologySpreadConstraints=[spread]), replicas), budget("web", replicas - 1)
    )
    until_ready(lab, "web", replicas)


def remove(lab, name):
    lab.kubectl("delete", "deployments,daemonsets,poddisruptionbudgets", "-l", f"app={name}")
    lab.kubectl("delete", "pods", "-l", f"app={name}", "--wait=false")
