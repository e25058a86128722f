"""The life of the cluster that k0s installs by default, on real k0s. The tests share a cluster, and go in order."""

import pytest

from tests.e2e import default_cluster, kit, services, workloads

CLUSTERS = {
    "pure-controllers": {"controllers": 3, "workers": 2, "openrc": ["w2"], "balancer": "haproxy"},
    "controller-workers": {"controllers": 3, "workers": 1, "enable_worker": True, "balancer": "k0s"},
}
# k0s takes about a minute to replace each pod of konnectivity.
PATIENT = {"healthTimeout": "8m", "probation": "10s"}
LONGEST = 3600
PKI = "/var/lib/k0s/pki"


@pytest.fixture(scope="module", params=CLUSTERS)
def lab(request, start_module_lab, real_releases, needs_bundles):
    needs_bundles(*real_releases)
    lab = start_module_lab(default_pods=True, version=real_releases[0], **CLUSTERS[request.param])
    services.start(lab)
    workloads.start_web(lab, 2)
    default_cluster.assert_works(lab)
    yield lab
    lab.down()


def assert_all_on(lab, version):
    assert set(kit.versions(lab).values()) == {version}
    default_cluster.assert_images(lab, version)
    kubelets = {node["status"]["nodeInfo"]["kubeletVersion"] for node in kit.by_name(lab, "nodes").values()}
    assert kubelets == {version.rpartition(".")[0]}
    assert_in_order(lab)


def assert_in_order(lab):
    kit.assert_at_rest(lab)
    workloads.until_ready(lab, "web", 2)
    default_cluster.assert_works(lab)


def on_each(lab, *command):
    return {host: lab.on(host, *command).stdout for host in lab.hosts}


def changed(before, after):
    return {host for host in before if before[host] != after[host]}


def test_a_release_that_does_not_start_is_rolled_back(lab, real_releases):
    old, new = real_releases

    ended = kit.run(lab, kit.release_spec(lab, new, "exit", **PATIENT), expect=1)

    assert "rolled back" in ended["message"]
    assert_all_on(lab, old)


def test_a_release_whose_cni_crashes_is_taken_back_before_any_worker_restarts(lab, real_releases):
    old, new = real_releases
    before = kit.processes(lab)
    spec = kit.release_spec(lab, new, "bad-kube-router", **PATIENT | {"healthTimeout": "4m"})

    ended = kit.run(lab, spec, expect=1)

    assert "DaemonSet kube-router" in ended["message"] and f"went back to {old}" in ended["message"]
    assert changed(before, kit.processes(lab)) <= {*lab.controllers}
    assert_all_on(lab, old)


def test_the_cluster_goes_up_a_minor(lab, real_releases):
    assert kit.run(lab, kit.release_spec(lab, real_releases[1], **PATIENT))["phase"] == "Complete"

    assert_all_on(lab, real_releases[1])


def test_a_restart_takes_every_host(lab):
    before = kit.processes(lab)

    lab.agentctl("restart", "--probation", PATIENT["probation"], timeout=LONGEST)

    assert changed(before, kit.processes(lab)) == {*lab.hosts}
    assert_in_order(lab)


def test_a_certificate_that_expires_soon_is_renewed_by_its_controller_alone(lab):
    """The API server and konnectivity's server share this certificate."""
    lasts_a_month = ("openssl", "x509", "-in", f"{PKI}/server.crt", "-checkend", 30 * 86400)
    issuer = ("-CA", f"{PKI}/ca.crt", "-CAkey", f"{PKI}/ca.key")
    lab.on("c2", "openssl", "x509", "-in", f"{PKI}/server.crt", "-days", 2, *issuer, "-out", "/run/aged.crt")
    lab.on("c2", "cp", "/run/aged.crt", f"{PKI}/server.crt")
    assert lab.on("c2", *lasts_a_month, check=False).returncode == 1
    # An agent reads the certificates as it starts, and then each hour.
    kit.service(lab, "c2", "restart", "k0s-agent")
    before = kit.processes(lab)

    kit.start(lab, {"restart": {"certificatesExpireWithin": "720h"}, **PATIENT})
    kit.eventually(lambda: kit.running(lab, "c2") != before["c2"], "c2 to restart", 600)
    kit.until_phase(lab, "Complete", timeout=LONGEST)

    assert lab.on("c2", *lasts_a_month, check=False).returncode == 0
    assert changed(before, kit.processes(lab)) == {"c2"}
    assert_in_order(lab)


def test_a_changed_worker_profile_reaches_every_kubelet(lab):
    profiles = [{"name": "default", "values": {"maxPods": 200}}]

    kit.run(lab, {"config": {"spec": {"workerProfiles": profiles}}, **PATIENT})

    def most_pods():
        return {node["status"]["capacity"]["pods"] for node in kit.by_name(lab, "nodes").values()}

    kit.eventually(lambda: most_pods() == {"200"}, "the Nodes to report the new limit", 30)
    assert_in_order(lab)


def test_a_reboot_takes_every_host(lab):
    boot_id = ("cat", "/proc/sys/kernel/random/boot_id")
    before = on_each(lab, *boot_id)

    lab.agentctl("reboot", "--probation", PATIENT["probation"], timeout=LONGEST)

    assert changed(before, on_each(lab, *boot_id)) == {*lab.hosts}
    assert_in_order(lab)


def test_rollback_all_still_finds_the_old_minor(lab, real_releases):
    old, new = real_releases
    kit.run(lab, kit.release_spec(lab, new, **PATIENT))

    lab.agentctl("rollback", "--all", timeout=LONGEST)

    assert_all_on(lab, old)
