"""What k0s does when it is stopped, replaced and started.

The tests share one cluster and run in order. Each leaves it healthy; the later ones on the new release.
"""

import json
import time
from collections.abc import Callable

import pytest

from tests.contract.observe import (
    K0S,
    RUN,
    as_kubelet,
    await_object,
    await_status,
    exists,
    get,
    main_pid,
    minor,
    pids,
    service,
    status,
    switch,
)
from tests.lab.base import wait_for
from tests.lab.cluster import Lab, LabError


@pytest.fixture(scope="module")
def lab(start_module_lab: Callable[..., Lab], old: str) -> Lab:
    """A pure controller, and a worker under each init system."""
    return start_module_lab(workers=2, openrc=("w2",), version=old, dynamic_config=True, no_agent="all")


def await_kubelet(lab: Lab, host: str) -> None:
    """Until its Node reports the Kubernetes that the installed k0s names."""
    version = f"v{json.loads(lab.on(host, K0S, 'version', '--json').stdout)['kubernetes']}+k0s"

    def reported() -> bool:
        return await_object(lab, "node", host)["status"]["nodeInfo"]["kubeletVersion"] == version

    wait_for(f"kubelet {version} on {host}", reported, every=0.3)


def test_pure_controller_has_no_node_and_never_reports_a_connection(lab: Lab):
    controller = await_status(lab, "c1")

    assert (controller["Role"], controller["Workloads"]) == ("controller", False)
    assert controller["WorkerToAPIConnectionStatus"]["Success"] is False
    assert get(lab, "node", "c1") is None
    assert await_object(lab, "-nkube-node-lease", "lease", "k0s-ctrl-c1")["spec"]["holderIdentity"]


def test_dynamic_config_is_an_object_whose_changes_reach_the_worker_config(lab: Lab, old: str):
    await_object(lab, "-nkube-system", "clusterconfig", "k0s")
    profile = {"name": "big", "values": {"maxPods": 200}}
    patch = json.dumps([{"op": "add", "path": "/spec/workerProfiles/-", "value": profile}])

    lab.kubectl("-nkube-system", "patch", "clusterconfig", "k0s", "--type=json", "-p", patch)

    config = await_object(lab, "-nkube-system", "configmap", f"worker-config-big-{minor(old)}")
    assert json.loads(config["data"]["kubeletConfiguration"])["maxPods"] == 200
    events = await_object(lab, "-nkube-system", "events", "--field-selector=involvedObject.name=k0s")
    assert "SuccessfulReconcile" in [event["reason"] for event in events["items"]]


@pytest.mark.parametrize("host", ["w1", "w2"])
def test_stop_ends_k0s_and_its_children_but_not_the_containers(lab: Lab, host: str):
    placed = json.dumps({"spec": {"nodeName": host}})
    lab.kubectl("run", host, "--image=lab/busybox:1", f"--overrides={placed}", "--", "httpd", "-fh", "/www")
    container = wait_for("the container", lambda: pids(lab, host, "httpd"))
    before = await_status(lab, host)

    service(lab, host, "stop")

    assert not exists(lab, host, f"/proc/{before['Pid']}/exe")
    assert pids(lab, host, "kubelet") | pids(lab, host, "containerd") == set()
    assert not exists(lab, host, f"{RUN}/status.sock")
    assert pids(lab, host, "httpd") == container
    conditions = await_object(lab, "node", host)["status"]["conditions"]
    assert {c["type"]: c["status"] for c in conditions}["Ready"] == "True"

    service(lab, host, "start")

    assert await_status(lab, host)["K0sVars"]["InvocationID"] != before["K0sVars"]["InvocationID"]
    assert pids(lab, host, "httpd") == container


def test_killed_k0s_leaves_its_children_and_the_next_start_replaces_them(lab: Lab):
    orphan = wait_for("a kubelet", lambda: pids(lab, "w1", "kubelet"))

    lab.on("w1", "kill", "-KILL", main_pid(lab, "w1"))

    wait_for("systemd to notice", lambda: main_pid(lab, "w1") == 0)
    assert lab.on("w1", "systemctl", "is-active", "k0sworker", check=False).stdout == "activating\n"
    assert pids(lab, "w1", "kubelet") == orphan
    assert exists(lab, "w1", f"{RUN}/status.sock")

    service(lab, "w1", "restart")

    assert main_pid(lab, "w1") != 0, "an explicit restart does not wait for RestartSec"
    await_status(lab, "w1")
    assert not wait_for("a kubelet", lambda: pids(lab, "w1", "kubelet")) & orphan


def test_worker_needs_no_valid_token_once_it_has_joined(lab: Lab):
    lab.on("w2", "tee", "/etc/k0s/join-token", input="# overwritten after the join\n")

    service(lab, "w2", "restart")

    assert await_status(lab, "w2")["WorkerToAPIConnectionStatus"]["Success"]


def test_worker_of_a_new_minor_waits_until_a_controller_has_written_its_config(lab: Lab, old: str, new: str):
    config = "/api/v1/namespaces/kube-system/configmaps/worker-config-default"

    switch(lab, "w1", new)

    assert as_kubelet(lab, "w1", f"{config}-{minor(new)}") == 403
    with pytest.raises(LabError, match="gave up"):
        wait_for("a sign of life", lambda: status(lab, "w1") or pids(lab, "w1", "kubelet"), timeout=3)
    assert lab.on("w1", "systemctl", "is-active", "k0sworker").stdout == "active\n"

    switch(lab, "c1", new)

    assert await_status(lab, "c1")["Version"] == new
    wait_for("the new worker config", lambda: as_kubelet(lab, "w1", f"{config}-{minor(new)}") == 200)
    service(lab, "w1", "restart")
    await_kubelet(lab, "w1")

    # The old minor's config stays, which is what lets a worker roll back.
    assert as_kubelet(lab, "w1", f"{config}-{minor(old)}") == 200
    switch(lab, "w1", old)
    await_kubelet(lab, "w1")


def test_faulty_releases_pass_inspection_and_then_fail_as_named(lab: Lab, new: str):
    switch(lab, "w2", new, "late-crash")
    doomed = await_status(lab, "w2")["Pid"]
    healthy = time.monotonic()

    switch(lab, "w1", new, "exit")
    assert json.loads(lab.on("w1", K0S, "version", "--json").stdout)["k0s"] == new
    exit_status = ("systemctl", "show", "--value", "-pExecMainStatus", "k0sworker")
    wait_for("k0s to exit 1", lambda: lab.on("w1", *exit_status).stdout == "1\n")

    switch(lab, "w1", new, "no-kubelet")
    assert await_status(lab, "w1")["WorkerToAPIConnectionStatus"]["Success"], "the status hides the fault"
    renewed = await_object(lab, "-nkube-node-lease", "lease", "w1")["spec"]["renewTime"]

    wait_for("the late crash", lambda: not exists(lab, "w2", f"/proc/{doomed}/exe"), every=0.3)
    assert 17 < time.monotonic() - healthy < 30
    assert await_object(lab, "-nkube-node-lease", "lease", "w1")["spec"]["renewTime"] == renewed
    for host in lab.workers:
        switch(lab, host, new)
        await_status(lab, host)


def test_clean_stop_of_a_controller_removes_its_runtime_config_and_ends_its_children(lab: Lab):
    assert exists(lab, "c1", f"{RUN}/k0s.yaml")

    service(lab, "c1", "stop")

    assert pids(lab, "c1", "etcd") | pids(lab, "c1", "kube-apiserver") | pids(lab, "c1", "k0s") == set()
    assert not exists(lab, "c1", f"{RUN}/k0s.yaml")
    assert await_status(lab, "w2")["WorkerToAPIConnectionStatus"]["Success"] is False

    service(lab, "c1", "start")

    await_status(lab, "c1")
    assert lab.kubectl("get", "--raw=/readyz").stdout == "ok", (
        "the status answers only after the API is ready"
    )
