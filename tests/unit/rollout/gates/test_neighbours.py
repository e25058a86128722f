"""The scheduler, kured, cluster-autoscaler and external load balancers."""

import json
from datetime import UTC, datetime

import pytest

from agent.api import kinds
from agent.api.core import Lease, ManagedMetadata, Untyped
from agent.api.upgradekinds import UPGRADE
from agent.cli.cluster.purge import node_cleaning
from agent.rollout.assign import TAINT
from agent.rollout.cluster.neighbours import KURED_LOCK, SCALE_DOWN_DISABLED, busy_upgrader, kured_holders
from agent.rollout.cluster.snapshot import Cluster
from tests.sim.cluster import NEW, SimCluster
from tests.sim.pods import NAMESPACE
from tests.sim.promises import NOT_BALANCED

THEIRS = {"key": "gpu", "value": "a", "effect": "NoExecute", "timeAdded": "2029-01-01T00:00:00Z"}
HOUR = 3600 * 10**9


@pytest.fixture
def cluster():
    return SimCluster(c1=NEW)


def tainted(cluster):
    return [name for name, node in cluster.api.list(kinds.NODE).items() if TAINT in node.spec.taints]


def unbalanced(cluster):
    labels = {name: node.metadata.labels for name, node in cluster.api.list(kinds.NODE).items()}
    return {name: each[NOT_BALANCED] for name, each in labels.items() if NOT_BALANCED in each}


def hold_w2(cluster):
    """With w1 done, and w2 in a drain that cannot end."""
    cluster.apps.deploy("db", ["w2"], min_available=1)
    return cluster.apply(version=NEW).settle()


def test_nodes_are_tainted_before_the_first_cordon_and_until_they_are_done(cluster):
    cluster.api.put(kinds.NODE, "w1", {"spec": {"taints": [THEIRS]}})
    cluster.apply(version=NEW).until(lambda: cluster.node("w1").spec.unschedulable)
    assert tainted(cluster) == ["w1", "w2"]

    cluster.until(lambda: cluster.node("w2").spec.unschedulable)
    assert tainted(cluster) == ["w2"]
    cluster.until(lambda: cluster.status.phase == "Complete")
    assert (cluster.node("w1").spec.taints, cluster.node("w2").spec.taints) == ((THEIRS,), ())


@pytest.mark.parametrize(
    "end",
    [
        lambda cluster: cluster.freeze(),
        lambda cluster: cluster.request(abort=True),
        lambda cluster: cluster.request(skip=("w2",)),
        lambda cluster: cluster.tick(600),
        lambda cluster: cluster.api.remove(UPGRADE, "k0s"),
    ],
    ids=["paused", "aborted", "skipped", "halted", "deleted"],
)
def test_nothing_of_ours_stays_on_a_node_when_the_run_stops(cluster, end):
    assert tainted(hold_w2(cluster)) == list(unbalanced(cluster)) == ["w2"]

    end(cluster)

    assert tainted(cluster.settle()) == []
    assert SCALE_DOWN_DISABLED not in cluster.node("w2").metadata.annotations


def test_no_node_is_tainted_while_hosts_prepare_or_between_windows(cluster):
    cluster["w2"].ill = True
    assert tainted(cluster.apply(version=NEW).settle()) == []

    cluster["w2"].ill = False
    cluster.apply(windows=[{"start": "12:00", "end": "13:00"}]).settle()
    assert (cluster.waits, tainted(cluster)) == ([("Window", "")], [])


def test_a_late_taint_does_not_overwrite_one_that_came_meanwhile(cluster):
    def tainting():
        return [
            write
            for write in cluster.decide()
            if write.name == "w2" and "taints" in write.body.get("spec", {})
        ]

    hold_w2(cluster).request(abort=True).until(tainting)
    (late,) = tainting()
    cluster.api.put(kinds.NODE, "w2", {"spec": {"taints": [TAINT, THEIRS]}})

    assert cluster.send(late) == 409
    assert cluster.settle().node("w2").spec.taints == (THEIRS,)


@pytest.mark.parametrize("before", [None, "true", "false"])
def test_the_autoscaler_is_kept_off_for_the_whole_slot_and_a_value_of_theirs_is_kept(cluster, before):
    cluster.api.put(kinds.NODE, "w1", {"metadata": {"annotations": {SCALE_DOWN_DISABLED: before}}})
    app = cluster.apps.deploy("web", ["w1"], starts=False)
    node = cluster.apply(version=NEW).settle().node("w1")
    assert (cluster.waits, node.metadata.annotations[SCALE_DOWN_DISABLED]) == ([("Workloads", "w1")], "true")

    app.starts = True
    assert cluster.settle().node("w1").metadata.annotations.get(SCALE_DOWN_DISABLED) == before


def test_a_node_is_out_of_load_balancers_exactly_while_it_is_cordoned(cluster):
    cluster.apps.deploy("web", ["w1", "w2"])
    seen = set()
    for _ in cluster.apply(version=NEW).turns():
        assert list(unbalanced(cluster)) == [
            name for name in ("w1", "w2") if cluster.node(name).spec.unschedulable
        ]
        seen.update(unbalanced(cluster))

    assert (seen, cluster.status.phase) == ({"w1", "w2"}, "Complete")


def test_a_person_s_label_stays_and_the_last_node_stays_in_load_balancers(cluster):
    cluster.label("w1", {NOT_BALANCED: ""})
    for _ in cluster.apply(version=NEW).turns():
        assert unbalanced(cluster) == {"w1": ""}

    assert cluster.restarts == ["w1", "w2"]


def test_a_label_that_a_person_takes_over_during_the_turn_stays(cluster):
    hold_w2(cluster).label("w2", {NOT_BALANCED: "true"})

    assert unbalanced(cluster.request(abort=True).settle()) == {"w2": "true"}


def test_turns_that_go_at_once_leave_a_node_in_load_balancers():
    cluster = SimCluster("b1 w1 w2 w3", b1=NEW)
    for name in ("b1", "w1"):
        cluster.label(name, {NOT_BALANCED: ""})
    most_slots = 0
    for _ in cluster.apply(version=NEW, workers={"maxUnavailable": 3}).turns():
        assert len(unbalanced(cluster)) < 4
        most_slots = max(most_slots, len(cluster.slots))

    assert (most_slots, cluster.status.phase) == (2, "Complete")


def test_a_node_that_is_not_drained_stays_in_load_balancers(cluster):
    for _ in cluster.apply(version=NEW, drain={"enabled": False}).turns():
        assert unbalanced(cluster) == {}

    assert cluster.restarts == ["w1", "w2"]


def test_purge_leaves_a_node_as_it_was(cluster):
    cluster.api.put(kinds.NODE, "w2", {"spec": {"taints": [THEIRS]}})
    node = hold_w2(cluster).node("w2")
    change = node_cleaning(node)
    cluster.api.watchers.clear()
    cluster.api.put(kinds.NODE, "w2", change)

    clean = cluster.node("w2")
    assert (clean.spec.taints, clean.spec.unschedulable, clean.metadata.annotations) == ((THEIRS,), False, {})
    assert change["metadata"]["resourceVersion"] == node.metadata.resource_version
    assert (node_cleaning(clean), unbalanced(cluster)) == ({}, {})


def lock(node, ttl=0):
    created = "2029-12-31T23:00:00.000000001Z"
    return {"nodeID": node, "metadata": {"unschedulable": False}, "created": created, "TTL": ttl}


@pytest.mark.parametrize(
    ("annotation", "holders"),
    [
        (lock("w1"), ["w1"]),
        (lock("w1", 2 * HOUR), ["w1"]),
        (lock("w1", HOUR // 2), []),
        ({"nodeID": "manual"}, ["manual"]),
        ({"maxOwners": 3, "locks": [lock("w1", 1), lock("w2"), lock("w3")]}, ["w2", "w3"]),
        ({"maxOwners": 3, "locks": []}, []),
        ({"maxOwners": 3, "locks": None}, []),
        ("w1", ["an unknown holder"]),
    ],
)
def test_who_holds_kured_s_lock(annotation, holders):
    assert kured_holders(json.dumps(annotation), datetime(2030, 1, 1, tzinfo=UTC)) == holders


def test_a_lock_that_kured_takes_during_a_drain_holds_the_order_back(cluster):
    def annotate(value):
        cluster.api.put(
            kinds.DAEMON_SET, "kured", {"metadata": {"annotations": {KURED_LOCK: value}}}, NAMESPACE
        )

    cluster.apps.deploy("web", ["w1"])
    cluster.apply(version=NEW).until(lambda: cluster.slots)
    annotate(json.dumps(lock("w2")))
    assert (cluster.settle().waits, cluster.restarts) == ([("Kured", "")], [])

    annotate(None)
    assert cluster.settle().status.phase == "Complete"


def test_kured_s_lock_holds_the_rollback_of_a_healthy_host_but_not_the_repair_of_a_broken_one():
    cluster = SimCluster("c1 w1 w2", "v1.33.4+k0s.0").apply(version="v1.33.5+k0s.0").settle()
    locked = {"metadata": {"annotations": {KURED_LOCK: json.dumps(lock("w9"))}}}
    cluster.api.put(kinds.DAEMON_SET, "kured", locked, NAMESPACE)
    cluster["w2"].bad = {"v1.33.5+k0s.0": "ails"}

    cluster.wait(60).request(rollback="*").settle().wait(60)

    assert [cluster[name].version for name in ("w1", "w2")] == ["v1.33.5+k0s.0", "v1.33.4+k0s.0"]
    assert cluster.waits == [("Kured", "")]


@pytest.mark.parametrize(
    ("status", "busy"), [({"applying": ["w2"]}, True), ({"applying": []}, False), ({}, False)]
)
def test_system_upgrade_controller_is_busy_while_a_plan_is_being_applied(status, busy):
    plan = Untyped(ManagedMetadata("os", "system-upgrade"), status=status)

    wait = busy_upgrader(Cluster(datetime(2030, 1, 1, tzinfo=UTC), Lease(), rancher_plans=(plan,)))

    assert (wait and wait.reason.endswith("its Plan system-upgrade/os to w2")) is (True if busy else None)
