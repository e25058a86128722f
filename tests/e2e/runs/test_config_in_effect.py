"""Fields that workers and API servers read at start, on real k0s with its default pods. The tests go in order."""

import json

import pytest

from tests.contract.observe import pids, read
from tests.e2e import default_cluster, kit, services

GATE = "ContextualLogging"
PATIENT = {"healthTimeout": "8m", "probation": "0s"}


@pytest.fixture(scope="module")
def lab(start_module_lab, real_releases, needs_bundles):
    needs_bundles(real_releases[1])
    lab = start_module_lab(workers=2, default_pods=True, dynamic_config=True, version=real_releases[1])
    services.start(lab)
    # k0s does not allow node-local load balancing beside an external address.
    lab.on("c1", "sed", "-i", "-E", r"s/externalAddress: (.*)/sans: [\1]/", "/etc/k0s/k0s.yaml")
    yield lab
    lab.down()


def change(lab, expect=0, **config):
    patience = {"healthTimeout": "2m"} if expect else {}
    return kit.run(lab, {"config": config, **PATIENT, **patience}, expect=expect)


def balanced(lab):
    """The workers on which the node-local load balancer leads to an API server."""
    ask = ("curl", "-ksm5", "https://localhost:7443/version")
    return [host for host in ("w1", "w2") if lab.on(host, *ask, check=False).returncode == 0]


def gates_of_kubelet(lab, host):
    found = lab.kubectl("get", "--raw", f"/api/v1/nodes/{lab.node_name(host)}/proxy/configz").stdout
    return json.loads(found)["kubeletconfig"].get("featureGates", {})


def api_server_arguments(lab):
    (pid,) = pids(lab, "c1", "kube-apiserver")
    return read(lab, "c1", f"/proc/{pid}/cmdline")


def test_node_local_load_balancing_is_turned_on_and_off(lab):
    controller = kit.running(lab, "c1")

    change(lab, spec={"network": {"nodeLocalLoadBalancing": {"enabled": True}}})
    assert balanced(lab) == ["w1", "w2"]
    default_cluster.assert_works(lab)

    change(lab, spec={"network": {"nodeLocalLoadBalancing": {"enabled": False}}})
    kit.eventually(lambda: not balanced(lab), "the load balancers to stop")
    default_cluster.assert_works(lab)
    assert kit.running(lab, "c1") == controller


def test_a_pause_image_that_cannot_be_pulled_is_taken_back_after_the_canary(lab):
    image, other = lab.images(lab.layout.version)["pause"].partition(":")[0], kit.running(lab, "w2")

    ended = change(lab, expect=1, spec={"images": {"pause": {"image": image, "version": "absent"}}})

    assert "without the pause image" in ended["message"] and "old values again" in ended["message"]
    assert (
        "absent"
        not in lab.kubectl("get", "-nkube-system", "clusterconfig", "k0s", "-ojsonpath={.spec}").stdout
    )
    assert "absent" not in read(lab, "w1", "/etc/k0s/containerd.toml")
    assert kit.running(lab, "w2") == other


def test_a_feature_gate_reaches_the_api_server_and_the_kubelets_and_a_rollback_removes_it(lab):
    change(lab, spec={"featureGates": [{"name": GATE, "enabled": False}]})
    assert f"{GATE}=false" in api_server_arguments(lab)
    for host in ("w1", "w2"):
        kit.eventually(lambda host=host: gates_of_kubelet(lab, host)[GATE] is False, f"the gate on {host}")

    lab.agentctl("rollback", "--all", "--yes", timeout=1800)
    assert GATE not in api_server_arguments(lab)
    for host in ("w1", "w2"):
        kit.eventually(lambda host=host: GATE not in gates_of_kubelet(lab, host), f"no gate on {host}")
