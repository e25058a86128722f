"""Pods leave before a restart, and are back before the next."""

from datetime import timedelta

import pytest

from agent.api import kinds
from tests.sim.cluster import NEW, SimCluster
from tests.sim.pods import NAMESPACE, pod


@pytest.fixture
def cluster():
    return SimCluster(c1=NEW)


def evicted(cluster):
    return [write.name for write in cluster.landed if write.verb == "evict"]


def put_pod(cluster, owner_kind, node="w1", **state):
    kind = kinds.DAEMON_SET if owner_kind == "DaemonSet" else kinds.STATEFUL_SET
    cluster.api.put(kind, "owner", {}, NAMESPACE)
    owner = owner_kind and (owner_kind, cluster.api.get(kind, "owner", NAMESPACE))
    cluster.api.put(kinds.POD, "p", pod(node, "p", owner, **state), NAMESPACE)


def put_budget(cluster, name, allowed):
    budget = {"spec": {"selector": {"matchLabels": {"app": "p"}}}, "status": {"disruptionsAllowed": allowed}}
    cluster.api.put(kinds.BUDGET, name, budget, NAMESPACE)


def test_a_node_is_empty_when_its_k0s_stops(cluster):
    cluster.apps.deploy("web", ["w1", "w1", "w2"], min_available=2)
    cluster.apply(version=NEW).until(lambda: cluster["w1"].switching)

    assert [each.spec.node_name for each in cluster.apps.pods("web")] == ["w2"] * 3
    assert cluster.settle().status.phase == "Complete"


@pytest.mark.parametrize(
    ("owner", "state", "drain", "leaves"),
    [
        ("ReplicaSet", {}, {}, True),
        ("ReplicaSet", {"ready": False}, {}, True),
        ("ReplicaSet", {"phase": "Succeeded"}, {}, False),
        ("ReplicaSet", {}, {"enabled": False}, False),
        ("Job", {}, {}, False),
        ("Job", {}, {"force": True}, True),
        ("DaemonSet", {}, {"force": True}, False),
        ("Node", {}, {"force": True}, False),
        (None, {}, {}, False),
        (None, {}, {"force": True}, True),
    ],
)
def test_which_pods_leave(cluster, owner, state, drain, leaves):
    put_pod(cluster, owner, **state)
    cluster.apply(version=NEW, drain=drain).settle()

    assert (cluster.status.phase, evicted(cluster)) == ("Complete", ["p"] * leaves)


@pytest.mark.parametrize("asked", [False, True])
def test_the_only_node_is_drained_only_if_asked(asked):
    cluster = SimCluster("s1")
    put_pod(cluster, "ReplicaSet", "s1")
    cluster.apply(version=NEW, drain={"onlyNode": asked}).settle()

    assert (cluster.status.phase, evicted(cluster)) == ("Complete", ["p"] * asked)


def test_a_blocked_drain_names_the_budget_then_halts_with_k0s_untouched(cluster):
    cluster.apps.deploy("db", ["w1"], min_available=1)
    cluster.apply(version=NEW, drain={"timeout": "5m"}).settle().wait(299)
    assert cluster.status.message == "w1: waiting for shop/db-0 (held by disruption budget db) to leave"

    cluster.wait(1)
    assert (cluster.status.phase, cluster.restarts, cluster.at_rest) == ("Halted", [], True)
    assert cluster.status.message.startswith("w1 was not drained in 5m: shop/db-0 (held by")


def test_two_budgets_on_one_pod_are_both_named(cluster):
    put_pod(cluster, "ReplicaSet")
    put_budget(cluster, "a", 1)
    put_budget(cluster, "b", 1)
    cluster.apply(version=NEW).settle()

    assert "held by disruption budget a and b" in cluster.status.message


def test_a_pod_that_was_broken_already_holds_nothing_up(cluster):
    put_pod(cluster, "ReplicaSet", ready=False)
    put_budget(cluster, "a", 0)

    assert cluster.apply(version=NEW).settle().status.phase == "Complete"


@pytest.mark.parametrize(("overdue", "waits"), [(0, [("Draining", "w1")]), (3600, [])])
def test_a_terminating_pod_is_waited_for_unless_it_was_stuck_before(cluster, overdue, waits):
    put_pod(cluster, "ReplicaSet")
    gone_by = cluster.api.now - timedelta(seconds=overdue)
    cluster.api.put(kinds.POD, "p", {"metadata": {"deletionTimestamp": gone_by}}, NAMESPACE)
    cluster.apply(version=NEW).settle()

    assert (cluster.waits, evicted(cluster)) == (waits, [])


def test_a_pod_that_comes_back_in_spite_of_the_cordon_is_not_evicted_for_ever(cluster):
    cluster.apps.deploy("operator", ["w1"], pinned="w1")
    cluster.apply(version=NEW).until(lambda: evicted(cluster)).wait(1)

    assert (cluster.status.phase, evicted(cluster)) == ("Complete", ["operator-0"])


def test_a_late_eviction_spares_the_next_pod_of_the_same_name(cluster):
    put_pod(cluster, "StatefulSet")
    cluster.apply(version=NEW).until(lambda: cluster.node("w1").spec.unschedulable)
    (late,) = (write for write in cluster.decide() if write.verb == "evict")
    cluster.api.remove(kinds.POD, "p", NAMESPACE)
    put_pod(cluster, "StatefulSet", "w2")

    assert cluster.send(late) == 409


def test_evictions_come_last_so_that_they_starve_no_other_write(cluster):
    cluster.apps.deploy("db", ["w1"], min_available=1)
    cluster.apply(version=NEW).until(lambda: cluster.node("w1").spec.unschedulable)

    assert [write.kind.name for write in cluster.decide()] == ["Upgrade", "Pod"]


@pytest.mark.parametrize(
    "remedy",
    [
        lambda cluster, app: setattr(app, "starts", True),
        lambda cluster, app: cluster.api.put(kinds.REPLICA_SET, "web", {"spec": {"replicas": 1}}, NAMESPACE),
        lambda cluster, app: cluster.release("w1"),
    ],
    ids=["ready", "scaled-down", "released"],
)
def test_the_slot_is_held_uncordoned_until_the_workloads_are_back(cluster, remedy):
    app = cluster.apps.deploy("web", ["w1", "w2"], starts=False)
    cluster.apply(version=NEW).settle()
    assert cluster.status.message == "w1: waiting for ReplicaSet shop/web (1 of 2 Ready)"
    assert (cluster.restarts, cluster.node("w1").spec.unschedulable) == (["w1"], False)

    remedy(cluster, app)
    assert cluster.settle().restarts == ["w1", "w2"]


def test_a_daemon_set_s_pod_must_be_ready_again_on_that_node(cluster):
    put_pod(cluster, "DaemonSet")
    cluster.apply(version=NEW).until(lambda: cluster["w1"].switching)
    put_pod(cluster, "DaemonSet", ready=False)
    assert cluster.settle().status.message == "w1: waiting for DaemonSet shop/owner (0 of 1 Ready)"
    assert "Stalled" in cluster.wait(300).holding

    put_pod(cluster, "DaemonSet")
    assert cluster.settle().status.phase == "Complete"
