"""Who applies kube-proxy and CoreDNS, and what they look like.

The tests share one cluster and run in order. Its controllers end on the new release.
"""

import time
from collections.abc import Callable

import pytest

from tests.contract.observe import DATA, await_object, await_status, switch
from tests.e2e import services
from tests.lab.base import wait_for
from tests.lab.cluster import Lab

STACK = "k0s.k0sproject.io/stack"


@pytest.fixture(scope="module")
def lab(start_module_lab: Callable[..., Lab], old: str) -> Lab:
    """Three controllers, so that the API stays while one restarts."""
    return start_module_lab(
        controllers=3, workers=2, openrc=("w2",), version=old, system_pods=True, no_agent="all"
    )


def leader(lab: Lab) -> str:
    def holder() -> str | None:
        lease = await_object(lab, "-nkube-node-lease", "lease", "k0s-endpoint-reconciler")
        starts = {await_status(lab, host)["K0sVars"]["InvocationID"]: host for host in lab.controllers}
        return starts.get(lease["spec"].get("holderIdentity"))

    return wait_for("a leader", holder, timeout=90, every=0.5)


def applied_image(lab: Lab) -> str:
    template = await_object(lab, "-nkube-system", "daemonset", "kube-proxy")["spec"]["template"]
    return template["spec"]["containers"][0]["image"]


def test_a_pod_on_every_node_reaches_a_service_by_name(lab: Lab, old: str):
    services.start(lab)

    services.assert_reached(lab)
    assert not services.reaches(lab, "w1", "no-such-service")
    assert services.running_images(lab) == {
        each: {lab.images(old)[each]} for each in ("kube-proxy", "coredns")
    }


def test_kube_proxy_is_an_unprobed_daemon_set_that_rolls_one_node_at_a_time(lab: Lab):
    found = await_object(lab, "-nkube-system", "daemonset", "kube-proxy")
    template = found["spec"]["template"]
    (container,) = template["spec"]["containers"]

    assert found["metadata"]["labels"] == {"k8s-app": "kube-proxy", STACK: "kubeproxy"}
    assert found["spec"]["updateStrategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}
    assert (template["spec"]["hostNetwork"], template["spec"]["priorityClassName"]) == (
        True,
        "system-node-critical",
    )
    assert not {"readinessProbe", "livenessProbe"} & set(container)
    assert STACK not in template["metadata"]["labels"]


def test_coredns_is_a_probed_deployment_with_a_budget_and_its_replicas_apart(lab: Lab):
    found = await_object(lab, "-nkube-system", "deployment", "coredns")
    pod = found["spec"]["template"]["spec"]
    probes = [pod["containers"][0][kind]["httpGet"] for kind in ("livenessProbe", "readinessProbe")]

    assert found["metadata"]["labels"][STACK] == "coredns"
    assert (found["spec"]["replicas"], found["spec"]["strategy"]["rollingUpdate"]["maxUnavailable"]) == (2, 1)
    assert [(probe["path"], probe["port"]) for probe in probes] == [("/health", 8080), ("/ready", 8181)]
    assert pod["affinity"]["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    assert await_object(lab, "-nkube-system", "pdb", "coredns")["spec"]["minAvailable"] == "50%"
    assert await_object(lab, "-nkube-system", "service", "kube-dns")["spec"]["clusterIP"] == "10.96.0.10"


def test_kube_proxy_is_sent_to_the_api_server_of_the_leader(lab: Lab):
    """So with no external address, every change of leader rolls it."""
    kubeconfig = await_object(lab, "-nkube-system", "configmap", "kube-proxy")["data"]["kubeconfig.conf"]
    template = await_object(lab, "-nkube-system", "daemonset", "kube-proxy")["spec"]["template"]

    assert f"server: https://{lab.address(leader(lab))}:6443" in kubeconfig
    assert template["metadata"]["annotations"]["k0sproject.io/config-hash"]


def test_a_new_release_rolls_them_on_all_nodes_only_once_it_leads(lab: Lab, old: str, new: str):
    first = leader(lab)
    for host in sorted({*lab.controllers} - {first}):
        switch(lab, host, new)
        await_status(lab, host)
        manifest = (
            "grep",
            "-qF",
            lab.images(new)["kube-proxy"],
            f"{DATA}/manifests/kubeproxy/kube-proxy.yaml",
        )
        wait_for("its manifest", lambda h=host, m=manifest: lab.on(h, *m, check=False).returncode == 0)

    time.sleep(5)
    assert (leader(lab), applied_image(lab)) == (first, lab.images(old)["kube-proxy"])

    switch(lab, first, new)

    services.until_images(lab, new)
    services.assert_reached(lab)
    assert {await_status(lab, host)["Version"] for host in lab.workers} == {old}
