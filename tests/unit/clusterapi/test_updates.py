"""UpdateMachine, with the coordinator's and the hosts' real decisions behind it."""

import functools

import pytest
from msgspec.structs import replace

from agent.api import kinds
from agent.api.meta import NAMESPACE
from agent.clusterapi.view import UPGRADE_NAME
from tests.sim.cluster import NEW, NEWER, OLD, SimCluster
from tests.sim.system import SystemCluster
from tests.unit.clusterapi.estate import CONTROL_PLANE, POOL, Estate


@pytest.fixture
def estate(monkeypatch):
    return functools.partial(Estate, monkeypatch=monkeypatch)


@pytest.fixture
def pool(estate):
    return estate(SimCluster("c1 w1 w2 w3", c1=NEWER))


def test_only_the_machine_that_is_asked_for_restarts_and_all_are_one_run(pool):
    for count, name in enumerate(["w3", "w1", "w2"], 1):
        assert pool.ask(name, NEW).follow(name).message == f"{name} is healthy on {NEW}"
        assert pool.sim.restarts == ["w3", "w1", "w2"][:count]

    assert (pool.upgrade.status.phase, pool.upgrade.status.run.id) == ("Complete", 1)
    assert pool.sim.at_rest and pool.exempt == set()


@pytest.mark.parametrize("names", ["c1 c2 c3 w1", "b1 b2 b3 w1"])
def test_controllers_go_in_cluster_api_s_order_with_or_without_nodes(estate, names):
    site, order = estate(SimCluster(names)), names.split()[2::-1]

    assert all(site.ask(name, NEW).follow(name).done for name in order)
    assert site.sim.restarts == order


def test_nothing_restarts_while_another_host_of_the_group_is_not_ready(pool):
    pool.sim["w3"].stop_k0s()

    answer = pool.ask("w1", NEW).follow("w1")

    assert not answer.done and "is Preparing" in answer.message and "w3" in answer.message
    assert pool.sim.restarts == []
    assert pool.exempt == {"w1"}, "a health check may still replace the broken one"


def test_a_machine_is_exempt_before_its_turn_and_not_done_during_probation(pool):
    pool.site = replace(pool.site, probation="1m")

    pool.ask("w1", NEW).call("w1")
    assert (pool.exempt, pool.sim.restarts) == ({"w1"}, [])

    assert not pool.follow("w1").done
    assert (pool.sim["w1"].version, pool.exempt) == (NEW, {"w1"})
    assert pool.follow("w1", 60).done and pool.exempt == set()


def test_a_host_that_has_failed_since_its_turn_is_not_done(pool):
    pool.ask("w1", NEW).call("w1")
    pool.sim.settle()["w1"].stop_k0s()
    pool.sim.settle()

    assert not pool.follow("w1").done


def test_a_host_that_runs_the_version_is_done_with_no_restart_but_only_on_a_coordinator_s_word(estate):
    site = estate(SimCluster("c1 w1", NEW)).ask("w1", NEW)
    site.site = replace(site.site, mirror="https://mirror.example/{version}")

    site.call("w1")
    assert "waits for a coordinator" in site.call("w1").message
    assert site.follow("w1").done and site.sim.restarts == []


def test_a_failed_release_shows_on_every_machine_and_is_tried_on_no_other(estate):
    site = estate(SimCluster("c1 w1 w2 w3", c1=NEW), other_pool=["w3"])
    site.sim["w1"].bad = {NEW: "ails"}

    answers = [site.ask(name, NEW).follow(name, 120) for name in ("w1", "w2", "w3")]

    assert all(not each.done and "w1 rolled back" in each.message for each in answers)
    assert set(site.sim.restarts) == {"w1"} and "w1" in site.exempt


def test_a_release_that_one_pool_has_given_up_is_not_tried_on_the_next(estate):
    site = estate(SimCluster("c1 w1 w2", c1=NEW), other_pool=["w2"])
    site.sim["w1"].bad = {NEW: "ails"}
    site.ask("w1", NEW).follow("w1", 120)
    site.wishes[POOL] = OLD
    assert site.follow("w1").done

    answer = site.ask("w2", NEW).follow("w2")

    assert f"{NEW} failed in run 1" in answer.message and "w2" not in site.sim.restarts


def test_a_retry_in_the_settings_tries_it_again(pool):
    pool.sim["w1"].bad = {NEW: "ails"}
    pool.ask("w1", NEW).follow("w1", 120)
    pool.sim["w1"].bad = {}
    assert not pool.follow("w1").done

    pool.site = replace(pool.site, retry="2")

    assert pool.follow("w1").done


def test_after_a_failure_the_old_version_frees_the_machine_and_takes_the_others_back(pool):
    pool.sim["w2"].bad = {NEW: "ails"}
    pool.ask("w1", NEW).follow("w1")
    pool.ask("w2", NEW).follow("w2", 120)

    pool.wishes[POOL] = OLD

    assert pool.follow("w2").done and pool.versions["w2"] == OLD
    assert pool.sim["w1"].version == NEW, "it is not asked for yet"
    assert pool.ask("w1", OLD).follow("w1").done
    assert (pool.upgrade.status.phase, pool.upgrade.status.version) == ("Complete", OLD)


def test_a_controller_whose_release_failed_goes_straight_to_the_next(estate):
    site = estate(SimCluster("c1 w1"))
    site.sim["c1"].bad = {NEW: "ails"}
    site.ask("c1", NEW).follow("c1", 120)

    site.wishes[CONTROL_PLANE] = "v1.34.4+k0s.0"

    assert site.follow("c1").done and site.sim["c1"].version == "v1.34.4+k0s.0"


def test_a_version_that_is_taken_back_in_mid_turn_waits_for_the_turn(pool):
    pool.site = replace(pool.site, probation="1m")
    pool.ask("w1", NEW).follow("w1", 10)

    pool.wishes[POOL] = OLD

    assert "the turn of w1 must end" in pool.follow("w1").message
    assert pool.follow("w1", 60).done and pool.versions["w1"] == NEW


def test_a_release_that_breaks_the_system_pods_is_never_done(estate):
    site = estate(SystemCluster("c1 c2 c3 w1"))
    site.sim.crashing = {NEW}
    waiting = next(name for name in ("c1", "c2", "c3") if not site.ask(name, NEW).follow(name, 240).done)

    assert "kube-proxy" in site.call(waiting).message
    assert {host.version for host in site.sim.machines.values()} == {OLD}

    site.sim.crashing, site.site = set(), replace(site.site, retry="2")

    assert site.follow(waiting, 240).done
    assert site.versions == {name: host.version for name, host in site.sim.machines.items()}


def test_controllers_that_must_stop_on_the_way_go_together(estate):
    site = estate(SimCluster("c1 c2 c3", "v1.32.3+k0s.0"))

    assert site.ask("c2", NEW).follow("c2", 60).done


def test_a_paused_cluster_begins_no_turn(pool):
    pool.ask("w1", NEW).call("w1")

    pool.paused = True
    pool.tend()

    assert "is paused" in pool.follow("w1").message and pool.sim.restarts == []
    pool.paused = False
    assert pool.follow("w1").done


def test_workers_wait_for_the_control_plane(estate):
    site = estate(SimCluster("c1 w1")).ask("w1", NEW)

    assert "Raise the control plane's version" in site.follow("w1").message
    assert "the control plane goes first" in site.ask("c1", NEW).call("w1").message
    assert site.follow("c1").done and site.follow("w1").done


def test_a_pool_keeps_the_upgrade_between_its_machines_but_not_for_ever(estate):
    site = estate(SimCluster("c1 w1 w2 w3", c1=NEW), other_pool=["w3"])
    site.ask("w1", NEW).follow("w1")

    assert f"waiting for {POOL}" in site.ask("w3", NEW).follow("w3").message
    assert site.follow("w3", 60).done
    assert site.ask("w2", NEW).follow("w2").done


def test_an_upgrade_of_the_same_name_is_not_written_over(pool):
    pool.sim.apply(UPGRADE_NAME, version=OLD).settle()

    assert "did not write" in pool.ask("w1", NEW).follow("w1").message
    assert pool.upgrade.spec.version == OLD


def test_a_machine_with_no_host_is_named(pool):
    pool.sim.leave("w2")
    pool.sim.settle()

    assert "belongs to Machine m-w2" in pool.ask("w1", NEW).follow("w1").message


def test_an_agent_that_would_ignore_the_pace_is_given_no_upgrade(pool):
    pool.sim.api.put(kinds.HOST, "c1", {"status": {"agent": {"version": "0.1.0"}}}, NAMESPACE)

    assert "Install 0.2.0" in pool.ask("w1", NEW).call("w1").message
    assert pool.upgrade is None
