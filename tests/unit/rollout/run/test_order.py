"""Who goes when, and how many at once."""

import pytest

from agent.rollout.executor.rollout import ZONE_LABEL
from tests.sim.cluster import NEW, SimCluster

FIVE = "c1 w1 w2 w3 w4 w5"


def holders(cluster):
    return [slot.host for slot in cluster.slots]


@pytest.mark.parametrize(("leader", "order"), [("c1", "b3 c2 c1 w1"), ("b3", "c1 c2 b3 w1")])
def test_controllers_go_first_one_at_a_time_with_the_etcd_leader_last(leader, order):
    cluster = SimCluster("c1 c2 b3 w1")
    cluster.etcd_leader = leader
    cluster.apply(version=NEW, workers={"maxUnavailable": 3}).settle()

    assert (cluster.restarts, cluster.promises.most_down) == (order.split(), 1)


def test_workers_go_zone_by_zone():
    cluster = SimCluster("c1 w1 w2 w3 w4", c1=NEW)
    for name, zone in {"w1": "b", "w2": "a", "w3": "b", "w4": "a"}.items():
        cluster.label(name, {ZONE_LABEL: zone})

    assert cluster.apply(version=NEW).settle().restarts == ["w2", "w4", "w1", "w3"]


def test_the_canary_goes_alone_and_serves_the_longer_probation():
    cluster = SimCluster("c1 w1 w2 w3")
    cluster.apply(version=NEW, probation="90s", workers={"maxUnavailable": 3, "probation": "10s"})

    seen = [
        [(slot.host, slot.probation) for slot in cluster.wait(seconds).slots]
        for seconds in (0, 90, 89, 1, 10)
    ]

    assert seen == [[("c1", 90)], [("w1", 90)], [("w1", 90)], [("w2", 10), ("w3", 10)], []]


def test_a_worker_that_needed_no_restart_is_no_canary():
    cluster = SimCluster("c1 w1 w2 w3", c1=NEW, w1=NEW)
    cluster.apply(version=NEW, probation="90s", workers={"maxUnavailable": 3}).settle()

    assert holders(cluster) == ["w2"]


@pytest.mark.parametrize(("budget", "most"), [(1, 1), (3, 3), (9, 4), ("10%", 1), ("59%", 2), ("100%", 4)])
def test_the_budget_is_filled_and_a_percentage_rounds_down(budget, most):
    cluster = SimCluster(FIVE, c1=NEW)
    cluster.apply(version=NEW, workers={"maxUnavailable": budget, "probation": "10s"}).settle().wait(10)

    assert len(cluster.slots) == most


def test_a_slot_is_refilled_without_waiting_for_a_slow_neighbour():
    cluster = SimCluster(FIVE, c1=NEW)
    cluster["w2"].bad[NEW] = "ails"
    cluster.apply(version=NEW, workers={"maxUnavailable": 2}).settle()

    assert (cluster.status.behind, holders(cluster)) == (("w2",), ["w2"])


def test_a_worker_that_is_down_uses_the_budget_even_if_it_is_not_selected():
    cluster = SimCluster(c1=NEW)
    cluster["w2"].power_off()
    cluster.apply(version=NEW, hosts={"names": ["w1"]}).settle()

    assert (cluster.waits, cluster.slots) == ([("Budget", "")], ())
    assert "w2 is down (its Node is not Ready)" in cluster.status.message


@pytest.mark.parametrize(
    "remedy",
    [
        lambda cluster: cluster["w2"].power_on(),
        lambda cluster: cluster.request(skip=("w2",)),
        lambda cluster: cluster.apply(workers={"maxUnavailable": 2}),
        lambda cluster: cluster.leave("w2"),
    ],
    ids=["mend", "skip", "raise", "delete"],
)
def test_each_remedy_for_a_used_up_budget_works(remedy):
    cluster = SimCluster(c1=NEW)
    cluster["w2"].power_off()
    remedy(cluster.apply(version=NEW, hosts={"names": ["w1"]}).settle())

    assert (cluster.settle().status.phase, cluster.restarts) == ("Complete", ["w1"])


def test_a_worker_that_is_down_narrows_the_pace():
    cluster = SimCluster(FIVE, c1=NEW)
    cluster["w5"].power_off()
    cluster.apply(version=NEW, hosts={"names": ["w1", "w2", "w3", "w4"]}, workers={"maxUnavailable": 3})

    assert (cluster.settle().status.phase, cluster.promises.most_down) == ("Complete", 2)


def test_a_deferred_check_gates_that_host_and_not_the_run():
    cluster = SimCluster()
    cluster["w1"].defers = True
    cluster.apply(version=NEW).settle()
    assert (cluster.restarts, cluster.waits) == (["c1", "w2"], [("CheckDeferred", "w1")])

    cluster["w1"].defers = False
    assert cluster.settle().status.phase == "Complete"
