"""A changed worker profile is in effect when its run is Complete. c1 runs a kubelet, and w2 has another profile."""

import json

import pytest
from ruamel.yaml import YAML

from tests.e2e import kit
from tests.e2e.witness import Witness


@pytest.fixture(scope="module", params=["static", "dynamic"])
def lab(request, start_module_lab):
    dynamic = request.param == "dynamic"
    lab = start_module_lab(workers=2, enable_worker=True, dynamic_config=dynamic, openrc=["w1"])
    (usual,) = source(lab)
    kit.run(lab, profile(usual["values"], "other"))
    lab.on("w2", "sed", "-i", "/^ExecStart=/s/$/ --profile=other/", "/etc/systemd/system/k0sworker.service")
    lab.on("w2", "systemctl", "daemon-reload")
    kit.eventually(lambda: "worker-config-other" in lab.kubectl("get", "cm", "-A").stdout, "its ConfigMap")
    kit.service(lab, "w2", "restart")
    kit.eventually(lambda: kit.host_status(lab, "w2")["upkeep"]["profile"] == "other", "w2 to use it")
    kit.eventually(lambda: lab.on("w2", "agentctl", "status") and kit.running(lab, "w2"), "w2 to be healthy")
    yield lab
    lab.down()


def profile(values, name="default"):
    return {"config": {"spec": {"workerProfiles": [{"name": name, "values": values}]}}, **kit.QUICK}


def source(lab):
    """The profiles as k0s is given them."""
    if lab.layout.dynamic_config:
        return kit.get(lab, "clusterconfig", "-n", "kube-system", "k0s")["spec"]["workerProfiles"]
    return YAML(typ="safe").load(lab.on("c1", "cat", "/etc/k0s/k0s.yaml").stdout)["spec"]["workerProfiles"]


def most_pods(lab):
    return {name: int(node["status"]["capacity"]["pods"]) for name, node in kit.by_name(lab, "nodes").items()}


def test_exactly_the_kubelets_that_use_it_restart_and_their_nodes_report_it(lab):
    spec, other = profile({"maxPods": 200}), kit.running(lab, "w2")
    forecast = lab.agentctl(
        "apply", "-f", "-", "--dry-run", "-o", "json", input=json.dumps(kit.manifest(spec))
    )
    assert sorted(json.loads(forecast.stdout)["order"]) == ["c1", "w1"]

    kit.run(lab, spec)

    kit.eventually(lambda: most_pods(lab) == {"c1": 200, "w1": 200, "w2": 110}, "the Nodes", 15)
    assert kit.running(lab, "w2") == other
    with Witness(lab) as witness:
        lab.agentctl("retry", timeout=300)
    witness.assert_nothing_was_taken_out()


def test_a_profile_that_breaks_the_canary_is_taken_back(lab):
    before = source(lab)
    broken = profile({"maxPods": 50, "imageGCHighThresholdPercent": 200}, "other") | {"healthTimeout": "40s"}

    ended = kit.run(lab, broken, expect=1)

    assert ended["phase"] == "Halted" and "w2 rolled back" in ended["message"]
    assert "The worker profile other has its old values again" in ended["message"]
    assert (source(lab), most_pods(lab)["w2"]) == (before, 110)
    assert kit.host_status(lab, "w2")["healthy"]
    kit.assert_at_rest(lab)
    kit.service(lab, "w2", "restart")
    kit.eventually(lambda: lab.on("w2", "agentctl", "status"), "w2 to start with what the cluster serves")


def runtime_config(lab, host):
    """k0s has written the pause image into one of these files, depending on its version."""
    return lab.on(host, "cat", "/etc/k0s/containerd.toml", "/run/k0s/containerd-cri.toml", check=False).stdout


def test_a_pause_image_reaches_every_profile_and_one_that_cannot_be_pulled_is_taken_back(lab):
    def pin(version):
        pause = {"image": "registry.example/pause", "version": version}
        return {"config": {"spec": {"images": {"pause": pause}}}, **kit.QUICK}

    def hosts_with(version):
        return [
            host for host in lab.hosts if f"registry.example/pause:{version}" in runtime_config(lab, host)
        ]

    lab.add_image("registry.example/pause:1", "pause")
    kit.run(lab, pin("1"))
    assert hosts_with("1") == ["c1", "w1", "w2"]

    ended = kit.run(lab, pin("2") | {"healthTimeout": "60s"}, expect=1)

    assert "without the pause image" in ended["message"] and "old values again" in ended["message"]
    assert hosts_with("1") == ["c1", "w1", "w2"]
