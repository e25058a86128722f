"""spec.converge and workers.maxAbsent."""

from tests.sim.cluster import NEW, OLD, SimCluster


def cut(cluster, *names):
    cluster.heartbeats = True
    for name in names:
        cluster[name].power_off()
    return cluster.settle()


def test_a_host_that_joins_gets_a_run_of_its_own_inside_the_window():
    cluster = SimCluster().apply(version=NEW, converge=True).settle()
    cluster.apply(windows=[{"start": "01:00", "end": "03:00"}]).join("w3", OLD)
    assert cluster.settle().waits == [("Window", "")]

    cluster.wait(3600)

    assert (cluster.status.run.hosts, cluster["w3"].version) == (("w3",), NEW)
    assert cluster.restarts == ["c1", "w1", "w2", "w3"]
    assert (cluster.status.versions, cluster.status.drift) == ({NEW: 4}, ())
    assert "Ready" in cluster.holding


def test_ready_still_speaks_for_the_hosts_that_such_a_run_left_alone():
    cluster = SimCluster().apply(version=NEW, converge=True).settle()
    cluster.join("w3", OLD)
    cluster.settle()["w1"].stop_k0s()

    assert "Ready" not in cluster.settle().holding


def test_without_converge_it_stays_drift():
    cluster = SimCluster().apply(version=NEW).settle()
    cluster.join("w3", OLD)

    assert (cluster.wait(60).status.drift, cluster["w3"].version) == (("w3",), OLD)


def test_it_undoes_no_skip_no_rollback_and_no_other_upgrade():
    cluster = SimCluster("c1 w1 w2 w3").apply(version=NEW, converge=True, paused=True).settle()
    cluster.request(skip=("w3",)).apply(paused=False).wait(60)
    cluster.apply("back", version=OLD, hosts={"names": ["w2"]}).wait(60).wait(60)
    assert [cluster[name].version for name in ("w1", "w2", "w3")] == [NEW, OLD, OLD]

    cluster.request(rollback="w1").wait(60).wait(60)
    assert cluster["w1"].version == OLD


def test_a_dead_worker_is_passed_and_named_and_converges_when_it_returns():
    cluster = cut(SimCluster("c1 w1 w2 w3"), "w2")
    cluster.apply(version=NEW, converge=True, workers={"maxAbsent": 1, "maxUnavailable": 2}).settle()
    assert cluster.status.message == f"{NEW} runs on 3 hosts; absent: w2"
    assert (cluster.status.absent, cluster.status.progress, cluster.promises.most_down) == (("w2",), "3/4", 1)

    cluster["w2"].power_on()
    cluster.wait(60)

    assert (cluster["w2"].version, cluster.status.absent, cluster.status.run.hosts) == (NEW, (), ("w2",))


def test_one_that_returns_with_no_converge_ends_ready():
    cluster = (
        cut(SimCluster(), "w2").apply(version=NEW, workers={"maxAbsent": 1, "maxUnavailable": 2}).settle()
    )
    assert "Ready" in cluster.holding

    cluster["w2"].power_on()

    assert "Ready" not in cluster.settle().holding and f"w2 runs {OLD}" in cluster.status.message


def test_an_absent_worker_counts_against_the_budget_and_the_wait_says_so():
    cluster = cut(SimCluster(), "w2").apply(version=NEW, workers={"maxAbsent": 1}).settle()

    assert (cluster.restarts, cluster.waits) == (["c1"], [("Budget", "")])
    assert "w2 is down" in cluster.status.message and "Absent workers count" in cluster.status.message


def test_too_many_dead_workers_hold_the_run():
    cluster = cut(SimCluster("c1 w1 w2 w3"), "w1", "w2")
    cluster.apply(version=NEW, workers={"maxAbsent": 1, "maxUnavailable": 3}).settle()

    assert cluster.restarts == []
    assert "2 workers are down (w1, w2), and workers.maxAbsent is 1" in cluster.status.message


def test_a_worker_that_dies_after_its_turn_is_not_passed():
    cluster = SimCluster("c1 w1 w2 w3").apply(version=NEW, workers={"maxAbsent": 1, "maxUnavailable": 2})
    cluster.until(lambda: cluster["w1"].version == NEW and not cluster.slots)

    cut(cluster, "w1").wait(60)

    assert (cluster.status.phase, cluster.status.absent) == ("Rolling", ())
