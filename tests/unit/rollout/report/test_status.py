"""Conditions, deadlines, drift and warnings."""

from datetime import timedelta

import pytest

from agent.api import kinds
from agent.api.upgradekinds import UPGRADE
from tests.sim.cluster import NEW, NEWER, OLD, SimCluster


def condition(cluster, name):
    return next(each for each in cluster.status.conditions if each.type == name)


def events(cluster):
    return [each.note.reason for each in cluster.landed if each.note and each.kind is UPGRADE]


@pytest.mark.parametrize(
    ("spec", "blocked", "phase", "holding"),
    [
        ({}, False, "Complete", {"Complete", "Ready"}),
        ({}, True, "Preparing", {"Reconciling"}),
        ({"probation": "90s"}, False, "Rolling", {"Reconciling"}),
        ({"paused": True}, False, "Paused", set()),
        ({"version": "v1.30.0+k0s.0"}, False, "Halted", {"Failed", "Stalled"}),
        ({"healthTimeout": "soon"}, False, "Halted", {"Failed", "Stalled"}),
    ],
)
def test_the_conditions_of_each_phase(spec, blocked, phase, holding):
    cluster = SimCluster("s1")
    cluster["s1"].blocked = blocked
    cluster.apply(**{"version": NEW} | spec).settle()

    assert (cluster.status.phase, cluster.holding) == (phase, holding)
    assert {each.observed_generation for each in cluster.status.conditions} == {1}


def test_complete_is_never_shown_for_a_generation_that_it_does_not_hold_for():
    cluster = SimCluster("s1").apply(version=NEW).settle().apply(version=NEWER)
    cluster.until(lambda: cluster.status.observed_generation == 2)

    assert cluster.holding == {"Reconciling"}


def test_a_wait_stalls_at_its_deadline_and_clears_by_itself():
    cluster = SimCluster()
    began, cluster["w1"].blocked = cluster.api.now, True
    cluster.apply(version=NEW, prepareTimeout="2m").settle().wait(119)
    (wait,) = cluster.status.waits
    assert (wait.since, wait.deadline) == (began, began + timedelta(minutes=2))
    assert cluster.holding == {"Reconciling"}

    stalled = condition(cluster.wait(1), "Stalled")
    assert (cluster.status.phase, cluster.holding) == ("Preparing", {"Stalled"})
    assert (stalled.reason, stalled.message) == ("CheckFailed", "w1: disk: it is full. Free some space.")

    cluster["w1"].blocked = False
    assert cluster.settle().holding == {"Complete", "Ready"}
    assert events(cluster) == ["Preparing", "Stalled", "Rolling", "Complete"]
    assert condition(cluster, "Failed").last_transition_time == began


def test_a_wait_costs_no_writes_while_it_lasts():
    cluster = SimCluster()
    cluster["w1"].blocked = True
    cluster.apply(version=NEW).settle().tick(300)

    assert cluster.decide() == []


def test_the_end_of_a_probation_is_not_a_stall():
    cluster = SimCluster("s1").apply(version=NEW, probation="90s").settle()
    cluster.tick(92)
    cluster.coordinate()

    assert (cluster.waits, cluster.holding) == ([("Probation", "s1")], {"Reconciling"})


def test_many_waits_are_cut_short_and_counted():
    cluster = SimCluster("c1")
    for number in range(25):
        cluster.join(f"w{number:02}").agent_runs = False
    cluster.apply(version=NEW).settle().wait(600)

    assert len(cluster.status.waits) == 20
    assert cluster.status.message == "w00: no agent has reported (and 24 more waits)"


def test_a_refused_write_is_a_wait():
    cluster = SimCluster(c1=NEW)
    cluster.api.refuses["Node w1"] = 403
    cluster.apply(version=NEW).settle()
    assert cluster.status.message == "the API server refuses to write Node w1: refused with 403"

    cluster.api.refuses.clear()
    assert cluster.settle().status.phase == "Complete"


def test_versions_are_those_seen_running():
    cluster = SimCluster().apply(version=NEW)
    cluster.until(lambda: not cluster.host("w1").status.version).coordinate()

    assert (cluster.status.version, cluster.status.versions) == ("", {NEW: 1, OLD: 1})
    assert (cluster.status.progress, cluster.status.behind) == ("1/3", ("w1", "w2"))


@pytest.mark.parametrize(("version", "agent", "drift"), [(OLD, True, 1), (NEW, False, 1), (NEW, True, 0)])
def test_a_host_that_joins_later_shows_as_drift_and_is_left_alone(version, agent, drift):
    cluster = SimCluster("c1", NEW).apply(version=NEW).settle()
    cluster.join("w1", version).agent_runs = agent
    cluster.settle()

    assert (cluster.status.phase, cluster.status.drift, cluster.restarts) == ("Complete", ("w1",) * drift, [])
    assert ("Drifted" in cluster.holding) == drift
    assert cluster.status.message.count("drift on w1") == drift


def test_a_host_that_someone_took_back_shows_as_drift_and_a_retry_mends_it():
    cluster = SimCluster().apply(version=NEW).settle()
    cluster["w1"].files = (OLD, None)
    cluster["w1"].stop_k0s()
    cluster["w1"].start_k0s()
    assert (cluster.settle().status.drift, cluster.status.version) == (("w1",), "")

    cluster.request(retry=True).settle()
    assert (cluster.status.drift, cluster.status.version) == ((), NEW)


@pytest.mark.parametrize(("names", "warned"), [("c1", True), ("c1 c2", True), ("c1 c2 c3", False)])
def test_a_small_control_plane_is_warned_that_it_loses_its_api(names, warned):
    cluster = SimCluster(names).apply(version=NEW, paused=True).settle()

    assert any("the Kubernetes API is down" in each for each in cluster.status.warnings) == warned


def test_a_node_that_cluster_api_owns_is_named():
    cluster = SimCluster(c1=NEW)
    cluster.api.put(kinds.NODE, "w2", {"metadata": {"annotations": {"cluster.x-k8s.io/machine": "m"}}})

    (warning,) = cluster.apply(version=NEW).settle().status.warnings
    assert warning.startswith("Cluster API owns w2.")


def test_a_rollback_that_worked_is_no_drift_and_no_warning():
    cluster = SimCluster()
    cluster["w1"].bad[NEW] = "crashes"
    cluster.apply(version=NEW).wait(60)

    cluster.request(rollback="*").wait(60)

    notes = [write.note for write in cluster.landed if write.note and write.subresource == "status"]
    assert (cluster.status.run.reason, cluster.status.drift) == ("RolledBack", ())
    assert [each.reason for each in notes if each.warning] == ["Halted"] and notes[-1].reason == "RolledBack"


def test_a_runs_warnings_end_a_day_after_the_run():
    cluster = SimCluster().apply(version=NEW)
    cluster.until(lambda: cluster.status.run).leave("w2")
    assert cluster.settle().status.phase == "Complete"

    assert cluster.wait(23 * 3600).status.warnings
    assert cluster.wait(3600).status.warnings == ()
