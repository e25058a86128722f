"""What users of a default cluster rely on: Services by name, `kubectl logs` and `kubectl top`."""

from datetime import UTC, datetime

from tests.e2e import services, workloads
from tests.e2e.kit import by_name, eventually, get


def logs_work(lab, controller):
    """Whether this controller's API server reaches every kubelet, which it does through konnectivity."""
    asked = ("logs", "--kubeconfig", lab.kubeconfig(controller), "--request-timeout=20s")
    answer = lab.kubectl(*asked, "-l", f"app={services.NAME}", check=False).stdout
    return (
        {*answer.split()} == {pod["metadata"]["name"] for pod in workloads.pods(lab, services.NAME)} != set()
    )


def top_works(lab, since):
    """Whether `kubectl top` shows every Node, from readings that were taken after `since`."""
    rows = lab.kubectl("top", "nodes", "--no-headers").stdout.splitlines()
    shown = {row.split()[0] for row in rows if "<unknown>" not in row}
    readings = by_name(lab, "nodes.metrics.k8s.io")
    fresh = {name for name, each in readings.items() if datetime.fromisoformat(each["timestamp"]) > since}
    return shown == fresh == {*by_name(lab, "nodes")}


def assert_works(lab, timeout=240):
    began = datetime.now(UTC)
    services.assert_reached(lab, timeout)
    for host in lab.controllers:
        eventually(lambda host=host: logs_work(lab, host), f"kubectl logs through {host}", timeout)
    eventually(lambda: top_works(lab, began), "kubectl top", timeout)


def assert_images(lab, version):
    """With no wait: a run that has ended has seen every system pod get this release's images."""
    wanted = lab.images(version)
    running = {
        container["image"]
        for pod in get(lab, "pods", "-nkube-system")["items"]
        if "deletionTimestamp" not in pod["metadata"] and not _is_static(pod)
        for container in (*pod["spec"]["containers"], *pod["spec"].get("initContainers", ()))
    }
    assert running == {name for component, name in wanted.items() if component != "pause"}


def _is_static(pod):
    return "kubernetes.io/config.mirror" in pod["metadata"].get("annotations", {})
