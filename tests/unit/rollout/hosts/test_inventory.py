"""One Host for every machine, and each worker's rights to its own."""

import dataclasses

import pytest
from msgspec.structs import replace

from agent.api import kinds
from agent.api.host import EtcdStatus
from agent.api.meta import NAMESPACE
from agent.rollout.cluster.inventory import stale_hosts
from tests.sim.cluster import NEW, OLD, SimCluster


def names(cluster, kind):
    return sorted(cluster.api.list(kind))


def test_every_machine_has_a_host_with_its_role_and_every_api_server():
    cluster = SimCluster("c1 b2 w1", c1=NEW)

    hosts = cluster.api.list(kinds.HOST).values()
    roles = {host.name: host.metadata.labels["k0s-agent.dev/role"] for host in hosts}
    assert roles == {"c1": "controller", "b2": "controller", "w1": "worker"}
    assert {host.spec.endpoints for host in hosts} == {("https://b2", "https://c1")}
    assert {host.spec.control_plane for host in hosts} == {"1.33"}


def test_the_oldest_controller_s_minor_stands_while_it_is_down():
    cluster = SimCluster("c1 c2 w1", c1=NEW)
    cluster["c2"].stop_k0s()

    assert cluster.settle().host("w1").spec.control_plane == "1.33"


def test_a_worker_may_read_its_own_host_and_write_its_status_and_no_more():
    cluster = SimCluster("c1 b2 w1")

    assert names(cluster, kinds.ROLE) == names(cluster, kinds.ROLE_BINDING) == ["host:w1"]
    rules = cluster.api.get(kinds.ROLE, "host:w1", NAMESPACE).rules
    assert [(rule["resources"], rule["resourceNames"], rule["verbs"]) for rule in rules] == [
        (["hosts"], ["w1"], ["get", "list", "watch"]),
        (["hosts/status"], ["w1"], ["patch"]),
    ]
    (made,) = (each for each in cluster.landed if (each.kind, each.name) == (kinds.ROLE_BINDING, "host:w1"))
    assert [(each["kind"], each["name"]) for each in made.body["subjects"]] == [("User", "system:node:w1")]


def test_a_controller_whose_agent_comes_late_loses_its_kubelet_s_rights():
    cluster = SimCluster("c1")
    cluster.join("b2").agent_runs = False
    assert names(cluster.settle(), kinds.ROLE) == ["host:b2"]

    cluster["b2"].agent_runs = True
    assert names(cluster.settle(), kinds.ROLE) == []


def test_a_worker_cannot_pass_for_a_controller_through_its_status():
    cluster = SimCluster()
    cluster["w1"].facts = replace(cluster["w1"].facts, role="controller", endpoint="https://elsewhere")
    cluster.settle()

    assert (cluster.host("w1").spec.controller, cluster.host("w2").spec.endpoints) == (False, ("https://c1",))


def test_a_deleted_node_takes_its_host_and_rights_along_but_a_controller_stays():
    cluster = SimCluster("c1 b2 w1 w2")
    cluster.leave("w1")
    cluster.leave("b2")
    cluster.settle()

    assert names(cluster, kinds.HOST) == ["b2", "c1", "w2"]
    assert names(cluster, kinds.ROLE) == names(cluster, kinds.ROLE_BINDING) == ["host:w2"]


def stop_k0s(cluster, name):
    """k0s is stopped and reset, and the agent has reported that before it lost its credentials."""
    cluster.machines.pop(name)
    cluster.promises.excused.add(name)
    down = {"version": None, "healthy": None, "problem": "k0s is not running"}
    cluster.api.put(kinds.HOST, name, {"status": down}, NAMESPACE)


def test_a_controller_that_was_stopped_and_has_left_etcd_holds_no_run():
    cluster = SimCluster("c1 c2 c3 w1")
    stop_k0s(cluster, "c3")
    cluster.apply(version=NEW).settle()
    assert (cluster.restarts, names(cluster, kinds.HOST)) == ([], ["c1", "c2", "c3", "w1"])

    cluster.etcd_members = ("c1", "c2")
    cluster.settle()

    assert names(cluster, kinds.HOST) == ["c1", "c2", "w1"]
    assert (cluster.status.phase, cluster.restarts) == ("Complete", ["c1", "c2", "w1"])
    assert len(cluster.host("w1").spec.endpoints) == 2


@pytest.mark.parametrize(
    "doubt",
    [
        None,
        "runs k0s",
        "renews its Lease",
        "is listed by one peer",
        "has another name",
        "has no healthy peer",
    ],
)
def test_a_controller_keeps_its_host_while_anything_says_that_it_may_be_a_member(doubt):
    snapshot = SimCluster("c1 c2 c3").snapshot()

    def with_status(name, member, members, **fields):
        host = snapshot.hosts[name]
        return replace(host, status=replace(host.status, etcd=EtcdStatus(member, False, members), **fields))

    listed = ("c1", "c2", "Old-Name")
    healthy = doubt != "has no healthy peer"
    hosts = {
        "c1": with_status("c1", "c1", listed, healthy=healthy),
        "c2": with_status(
            "c2", "c2", (*listed, "c3") if doubt == "is listed by one peer" else listed, healthy=healthy
        ),
        "c3": with_status(
            "c3",
            "Old-Name" if doubt == "has another name" else "c3",
            ("c1", "c2", "c3"),
            healthy=False,
            version=OLD if doubt == "runs k0s" else "",
        ),
    }
    live = ("c3",) if doubt == "renews its Lease" else ()

    deleted = stale_hosts(dataclasses.replace(snapshot, hosts=hosts, live_controllers=live))

    assert [write.name for write in deleted] == ([] if doubt else ["c3"])


def test_cloned_hosts_are_two_hosts():
    cluster = SimCluster("c1")
    for name in ("w1", "w2"):
        clone = cluster.join(name)
        clone.facts = replace(clone.facts, hostname="template")
        cluster.api.put(kinds.NODE, name, {"status": {"nodeInfo": {"machineID": "the same"}}})
    cluster.apply(version=NEW).settle()

    assert names(cluster, kinds.HOST) == cluster.restarts == ["c1", "w1", "w2"]
    assert cluster.promises.most_down == 1


def test_a_run_does_not_start_before_a_new_node_has_its_host():
    cluster = SimCluster("c1")
    cluster.join("w1")

    assert cluster.apply(version=NEW).settle().status.run.hosts == ("c1", "w1")


def test_a_host_that_cannot_be_made_is_named_in_the_upgrade_that_waits_for_it():
    cluster = SimCluster("c1")
    cluster.api.refuses["Host k0s-agent/w1"] = 403
    cluster.join("w1")
    cluster.apply(version=NEW).settle()

    assert cluster.status.phase == "Pending"
    assert "w1" in cluster.status.message
    assert "refused with 403" in str(cluster.status.waits)


def test_a_host_that_a_finalizer_keeps_is_named_and_deleted_only_once():
    cluster = SimCluster()
    cluster.api.put(kinds.HOST, "w2", {"metadata": {"finalizers": ["example.org/keep"]}}, NAMESPACE)
    cluster.leave("w2")
    cluster.settle().apply(version=NEW).settle()

    assert (cluster.status.phase, cluster.waits) == ("Preparing", [("AgentSilent", "w2")])
    assert cluster.decide() == []


@pytest.mark.parametrize("remedy", ["install", "skip"])
def test_a_node_with_no_agent_shows_as_such_and_keeps_the_run_preparing(remedy):
    cluster = SimCluster("c1")
    cluster.join("w1").agent_runs = False
    cluster.apply(version=NEW).settle()
    assert cluster.host("w1").status.phase == "NoAgent"
    assert "Install and start k0s-agent" in cluster.host("w1").status.message
    assert (cluster.status.phase, cluster.waits) == ("Preparing", [("NoAgent", "w1")])

    cluster["w1"].agent_runs = remedy == "install"
    cluster.request(skip=("w1",) * (remedy == "skip")).settle()
    assert (cluster.status.phase, cluster["w1"].version) == ("Complete", NEW if remedy == "install" else OLD)
