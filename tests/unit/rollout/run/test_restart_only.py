"""`spec.restartOnly`: one run, whose hosts are let go a few at a time."""

from agent.api.upgrade import UpgradeSpec
from agent.rollout.intent.goal import inputs_hash
from tests.sim.cluster import NEW, OLD, SimCluster


def test_hosts_restart_in_the_order_in_which_they_are_named_all_in_one_run():
    cluster = SimCluster("c1 w1 w2 w3", c1=NEW).apply(version=NEW, restartOnly=[]).settle()
    assert (cluster.status.phase, cluster.restarts) == ("Paused", [])
    assert {cluster.host(name).status.phase for name in ("w1", "w2", "w3")} == {"Prepared"}

    cluster.apply(restartOnly=["W3"]).settle()
    assert (cluster.status.phase, cluster.restarts) == ("Paused", ["w3"])
    assert cluster.status.message == "spec.restartOnly leaves out w1, w2"
    assert not cluster.slots

    cluster.apply(restartOnly=["w2"]).settle().apply(restartOnly=None).settle()
    assert (cluster.status.phase, cluster.status.run.id) == ("Complete", 1)
    assert cluster.restarts == ["w3", "w2", "w1"]
    assert cluster.at_rest


def test_a_host_that_is_left_out_must_still_be_ready_before_the_first_restart():
    cluster = SimCluster("c1 w1 w2", c1=NEW)
    cluster["w2"].stop_k0s()

    cluster.apply(version=NEW, restartOnly=["w1"]).settle()

    assert (cluster.status.phase, cluster.restarts) == ("Preparing", [])
    assert [host for _, host in cluster.waits] == ["w2"]


def test_a_worker_does_not_overtake_a_controller_that_is_left_out():
    cluster = SimCluster("c1 w1").apply(version=NEW, restartOnly=["w1"]).settle()

    assert (cluster.status.message, cluster.restarts) == ("spec.restartOnly leaves out c1", [])


def test_a_turn_that_has_not_begun_is_withdrawn_with_its_name():
    cluster = SimCluster("c1 w1", c1=NEW).apply(version=NEW, restartOnly=["w1"])
    cluster.until(lambda: cluster.slots)

    cluster.apply(restartOnly=[]).settle()

    assert (cluster.status.phase, cluster.restarts, cluster.slots) == ("Paused", [], ())
    assert not cluster.node("w1").spec.unschedulable


def test_a_rollback_ignores_it():
    cluster = SimCluster("c1 w1", c1=NEW).apply(version=NEW).settle().apply(restartOnly=[])

    cluster.request(rollback="w1").settle()

    assert cluster.host("w1").status.version == OLD


def test_it_is_no_input_of_a_run():
    assert inputs_hash(UpgradeSpec(NEW, restart_only=("w1",))) == inputs_hash(UpgradeSpec(NEW))
