"""A controller of a default cluster loses its tunnels, and another is removed. On real k0s, and in this order."""

import json
from datetime import UTC, datetime

import pytest

from tests.e2e import default_cluster, kit, services

# Tunnels that exist stay, so the controller loses them only when its k0s restarts.
NO_NEW_TUNNELS = ("INPUT", "-p", "tcp", "--syn", "--dport", "8132", "-j", "REJECT")


@pytest.fixture(scope="module")
def lab(start_module_lab, real_releases, needs_bundles):
    needs_bundles(real_releases[1])
    lab = start_module_lab(
        default_pods=True, version=real_releases[1], controllers=2, workers=1, balancer="haproxy"
    )
    services.start(lab)
    for host in lab.controllers:
        kit.eventually(
            lambda host=host: default_cluster.logs_work(lab, host), f"kubectl logs through {host}", 240
        )
    yield lab
    lab.down()


def restart_of_c1(**more):
    after = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
    return {"restart": {"after": after}, "hosts": {"names": ["c1"]}, "probation": "10s", **more}


def test_a_controller_that_comes_back_with_no_tunnel_fails_its_turn(lab):
    lab.on("c1", "iptables", "-I", *NO_NEW_TUNNELS)
    try:
        kit.start(lab, restart_of_c1(healthTimeout="3m"))
        kit.until_host(lab, "c1", "RollingBack", timeout=480)
    finally:
        lab.on("c1", "iptables", "-D", *NO_NEW_TUNNELS)

    assert "has no tunnel to any Node" in kit.until_phase(lab, "Halted", timeout=480)["message"]
    kit.eventually(lambda: default_cluster.logs_work(lab, "c1"), "kubectl logs through c1")


def test_a_controller_that_was_removed_by_k0ss_procedure_holds_no_later_run(lab):
    peers = json.loads(lab.on("c1", "k0s", "etcd", "member-list").stdout)["members"]
    lab.on("c1", "k0s", "etcd", "leave", "--peer-address", peers["c2"].split("/")[2].rpartition(":")[0])
    lab.on("c2", "k0s", "stop", timeout=180)
    lab.on("c2", "k0s", "reset", timeout=180)
    before = kit.running(lab, "c1")

    assert kit.run(lab, restart_of_c1(healthTimeout="8m"), name="again")["phase"] == "Complete"

    assert kit.running(lab, "c1") != before
    assert {*kit.hosts(lab)} == {"c1", "w1"}
