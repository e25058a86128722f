"""Restarts and reboots take turns, happen once, and never leave the Upgrade Ready while one is due."""

import json
from datetime import timedelta

import pytest

from agent.api import kinds
from agent.api.upgrade import Phase
from agent.api.waits import Code
from agent.rollout.cluster.neighbours import KURED_LOCK, OUR_LOCK
from tests.sim.cluster import NEW, OLD, SimCluster
from tests.sim.upkeep import BAD_PROFILE, PROFILE, RAISED, USUAL, fetch_profile, stamp

WHEN_NEEDED = {"whenNeeded": True}


def cluster_of(names="c1 w1 w2"):
    cluster = SimCluster(names)
    cluster.upkeep = True
    for machine in cluster.machines.values():
        machine.crash_agent()
    return cluster.wait(60)


def boots(cluster):
    return {name: machine.boots for name, machine in cluster.machines.items() if machine.boots}


def play_out(cluster):
    for _ in range(20):
        cluster.wait(30)
    return cluster


@pytest.mark.parametrize("field", ["restart", "reboot"])
def test_each_host_goes_down_once_at_the_time_and_no_retry_repeats_it(field):
    cluster = cluster_of()
    cluster.apply(**{field: {"after": stamp(cluster, 100)}}).wait(99)
    assert (cluster.status.phase, cluster.waits, cluster.restarts) == ("Pending", [(Code.NOT_YET, "")], [])

    cluster.wait(1).request(retry=True).wait(60)

    assert (cluster.restarts, cluster.status.phase) == (["c1", "w1", "w2"], Phase.COMPLETE)
    assert len(boots(cluster)) == (3 if field == "reboot" else 0)


def test_an_abort_calls_off_what_is_still_to_come():
    cluster = cluster_of()
    cluster.apply(reboot={"after": stamp(cluster, 100)}).settle().request(abort=True).settle().wait(200)

    assert (cluster.status.phase, cluster.restarts) == (Phase.HALTED, [])


def test_a_config_beside_a_restart_leaves_no_worker_out():
    cluster = cluster_of()
    cluster.apply(
        restart={"after": stamp(cluster)}, config={"spec": {"telemetry": {"enabled": False}}}
    ).settle()

    assert cluster.restarts == ["c1", "w1", "w2"]


def test_a_controller_restarts_by_itself_when_its_certificates_near_their_end():
    cluster = cluster_of("c1 c2 c3 w1").apply(restart={"certificatesExpireWithin": "720h"}).settle()
    cluster["c2"].expiry = cluster.api.now + timedelta(hours=721)
    assert cluster.wait(3500).restarts == []

    assert cluster.wait(200).wait(3600).restarts == ["c2"]
    assert cluster.status.run.due == "the certificates of c2 expire within 720h"
    assert "Ready" in cluster.holding


def test_a_version_and_a_reboot_cost_one_turn():
    cluster = cluster_of()
    cluster["w1"].signal = True

    cluster.apply(version=NEW, reboot=WHEN_NEEDED).settle()

    assert (cluster.restarts, boots(cluster), cluster["w1"].version) == (["c1", "w1", "w2"], {"w1": 1}, NEW)


def test_a_signal_that_survives_causes_one_reboot():
    cluster = cluster_of().apply(reboot=WHEN_NEEDED).settle()
    cluster["w2"].signal = cluster["w2"].signal_sticks = True

    assert (boots(play_out(cluster)), cluster.status.phase) == ({"w2": 1}, Phase.HALTED)
    assert "still needs a reboot" in cluster.status.message


def test_a_pause_holds_a_reboot_that_is_due_and_the_upgrade_is_not_ready():
    cluster = cluster_of().apply(reboot=WHEN_NEEDED).settle().apply(paused=True)
    cluster["w2"].signal = True

    assert (boots(cluster.wait(60)), "Ready" in cluster.holding) == ({}, False)
    assert "a reboot is needed on w2. A run starts once the pause is lifted" in cluster.status.message
    assert (boots(cluster.apply(paused=False).settle()), "Ready" in cluster.holding) == ({"w2": 1}, True)


def test_a_reboot_that_is_due_does_not_undo_a_rollback_by_hand():
    cluster = cluster_of().apply(version=NEW, reboot=WHEN_NEEDED).settle()
    cluster.promises.excused.add("w2")
    cluster["w1"].signal = True
    assert cluster["w2"].roll_back_by_hand()
    cluster["w1"].agent_runs = False
    cluster.settle()["w1"].agent_runs = True

    assert (play_out(cluster)["w2"].version, cluster.status.phase) == (OLD, Phase.HALTED)


def test_a_host_that_stays_away_halts_the_run_and_keeps_its_slot():
    cluster = cluster_of("c1 w1 w2")
    cluster.apply(reboot={"after": stamp(cluster)}, hosts={"names": ["w1", "w2"]}, healthTimeout="30s")
    cluster.until(lambda: cluster["w1"].rebooting)["w1"].power_off()
    assert (Code.REBOOTING, "w1") in cluster.wait(59).waits

    assert (cluster.wait(2).status.phase, cluster.status.run.reason) == (Phase.HALTED, "HostNotBack")
    assert [slot.host for slot in cluster.wait(9999).slots] == ["w1"]
    cluster["w1"].power_on()
    assert (cluster.settle().at_rest, boots(cluster)) == (True, {"w1": 1})


@pytest.mark.parametrize("lock", [None, json.dumps({"nodeID": "w9", "created": "2030-01-01T00:00:00Z"})])
def test_no_host_has_a_slot_unless_kureds_lock_is_ours(lock):
    def holder():
        held = cluster.api.get(kinds.DAEMON_SET, "kured", "kube-system").metadata.annotations.get(KURED_LOCK)
        return held and json.loads(held)["nodeID"]

    def locked(text):
        cluster.api.put(
            kinds.DAEMON_SET, "kured", {"metadata": {"annotations": {KURED_LOCK: text}}}, "kube-system"
        )

    cluster = cluster_of()
    locked(lock)
    cluster.apply(restart={"after": stamp(cluster)})
    if lock:
        assert (cluster.settle().restarts, holder()) == ([], "w9")
        locked(None)

    assert {holder() for _ in cluster.turns() if cluster.slots} == {OUR_LOCK}
    assert (len(cluster.restarts), holder()) == (3, None)


def test_a_profile_reaches_the_canary_first_and_a_controllers_kubelet_last():
    cluster = cluster_of("b1 w1 w2").apply(config=PROFILE).settle()

    assert (cluster.restarts, "Ready" in cluster.holding) == (["b1", "w1", "w2", "b1"], True)
    assert [each.kubelet for each in cluster.machines.values()] == [RAISED] * 3


def test_a_profile_that_breaks_a_later_host_is_taken_back_from_all_and_a_retry_tries_it_again():
    cluster = cluster_of("c1 w1 w2")
    cluster["w2"].bad[BAD_PROFILE] = "ails"

    play_out(cluster.apply(config=PROFILE, healthTimeout="30s"))

    assert [cluster["w1"].kubelet, cluster["w2"].kubelet, fetch_profile(cluster["w1"])] == [USUAL] * 3
    assert (cluster.status.phase, cluster.at_rest) == (Phase.HALTED, True)
    assert "The worker profile default has its old values again" in cluster.status.message
    cluster["w2"].bad.clear()
    play_out(cluster.request(retry=True))
    assert (cluster["w2"].kubelet, "Ready" in cluster.holding) == (RAISED, True)


def test_a_change_of_spec_retry_after_a_rollback_request_is_not_lost():
    cluster = SimCluster().apply(version=NEW).settle()

    cluster.request(rollback="w2").apply(retry="again").settle()

    assert (cluster.restarts[3:], cluster["w2"].version) == (["w2", "w2"], NEW)


def test_workers_that_go_back_a_minor_get_a_changed_profile_before_any_controller_serves_that_minor():
    cluster = cluster_of().apply(version=NEW, config=PROFILE).settle()

    play_out(cluster.apply(version=OLD))

    assert (cluster.status.phase, cluster.restarts[-3:]) == (Phase.COMPLETE, ["w1", "w2", "c1"])
    assert [(cluster[name].version, cluster[name].kubelet) for name in ("w1", "w2")] == [(OLD, RAISED)] * 2
