"""Knowledge has an age: what was not seen lately is Unknown, and no Upgrade is Ready on it."""

import dataclasses
from datetime import timedelta

import pytest
from msgspec.structs import replace

from agent.api import kinds
from agent.api.host import as_unknown
from agent.api.meta import NAMESPACE, Metadata, replacing_patch, to_json
from agent.api.upgrade import Upgrade, UpgradeSpec, Window
from agent.rollout.cluster.inventory import last_heard, unheard
from agent.rollout.forecast.preview import preview
from tests.sim.cluster import NEW, OLD, SimCluster

UNREACHABLE = {"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}


def stop_agent(cluster, name):
    cluster[name].work = lambda host: None
    was = cluster.host(name).status
    change = replacing_patch(to_json(was), to_json(as_unknown(was, "its agent was stopped", cluster.api.now)))
    cluster.api.put(kinds.HOST, name, {"status": change}, NAMESPACE)
    return cluster.settle()


@pytest.mark.parametrize(
    ("name", "age", "heartbeat", "evidence", "unknown"),
    [
        ("w1", 700, True, None, False),
        ("w1", 720, True, None, True),
        ("w1", 720, False, None, True),
        ("w1", 40, True, "node", False),
        ("w1", 45, False, "node", True),
        ("c1", 45, True, {"c1": False}, True),
        ("c1", 45, True, {"c1": True}, False),
        ("c1", 45, True, {"c9": False}, False),
        ("w1", 45, True, {"w1": False}, False),
    ],
)
def test_a_host_is_unknown_when_it_is_silent_or_its_health_is_contradicted(
    name, age, heartbeat, evidence, unknown
):
    cluster = SimCluster("c1 w1")
    if evidence == "node":
        cluster.api.put(kinds.NODE, name, UNREACHABLE)
    snapshot, host = cluster.snapshot(), cluster.host(name)
    then = snapshot.now - timedelta(seconds=age)
    snapshot = dataclasses.replace(
        snapshot,
        hosts={name: replace(host, status=replace(host.status, seen=then if heartbeat else None))},
        heard={name: then},
        controller_leases=evidence if isinstance(evidence, dict) else {},
    )

    found = [(each.state, each.healthy, each.version) for each in unheard(snapshot).values()]

    assert found == [("Unknown", False, "")] * unknown


def test_the_controller_lease_that_k0s_leaves_behind_on_kine_does_not_make_its_host_unknown():
    cluster = SimCluster("c1 w1")
    snapshot, host = cluster.snapshot(), cluster.host("c1")
    status = replace(host.status, machine=replace(host.status.machine, sole_controller=True))
    snapshot = dataclasses.replace(
        snapshot,
        hosts={"c1": replace(host, status=status)},
        heard={"c1": snapshot.now - timedelta(minutes=5)},
        controller_leases={"c1": False},
    )

    assert unheard(snapshot) == {}


@pytest.mark.parametrize("skew", [-86400, 86400])
def test_a_heartbeat_that_is_seen_to_arrive_is_dated_by_the_readers_clock(skew):
    cluster = SimCluster("c1")
    before, now = cluster.host("c1"), cluster.api.now
    host = replace(before, status=replace(before.status, seen=now + timedelta(seconds=skew)))
    long_ago = now - timedelta(hours=1)

    assert last_heard(host, before, long_ago, now) == now
    assert last_heard(host, host, long_ago, now) == long_ago
    assert last_heard(host, None, None, now) <= now


def test_an_upgrade_is_ready_only_while_its_hosts_are_seen_on_the_target():
    cluster = stop_agent(SimCluster("c1 w1").apply(version=NEW).settle(), "w1")
    ready = next(each for each in cluster.status.conditions if each.type == "Ready")
    assert (cluster.holding, ready.reason, cluster.status.version) == (set(), "Unknown", "")
    assert "w1 is Unknown (its agent was stopped)" in cluster.status.message
    assert cluster.landed[-1].note.warning

    del cluster["w1"].work
    cluster["w1"].crash_agent()
    assert cluster.settle().holding == {"Ready", "Complete"}


def test_nothing_restarts_on_the_word_of_a_host_that_is_unknown():
    cluster = stop_agent(SimCluster("c1 w1").apply(version=NEW, paused=True).settle(), "w1")
    cluster.apply(paused=False).settle()
    assert (cluster.waits, cluster.restarts) == ([("Unknown", "w1")], [])

    assert "Ready" in cluster.request(skip=("w1",)).settle().holding


def test_a_local_rollback_after_complete_halts_with_an_event_and_a_line_of_history():
    cluster = SimCluster("s1").apply(version=NEW).settle()
    cluster.promises.excused.add("s1")
    cluster["s1"].roll_back_by_hand()
    status = cluster.settle().status
    assert (status.phase, status.version, status.run.hosts, len(status.history)) == (
        "Halted",
        OLD,
        ("s1",),
        1,
    )
    assert "Ready" not in cluster.holding
    assert "rollback --local" in [each.note for each in cluster.landed if each.note][-1].message

    assert cluster.request(retry=True).settle().status.version == NEW


@pytest.mark.parametrize(
    "node",
    [
        {"metadata": {"labels": {"kubernetes.io/os": "windows"}}},
        {"metadata": {"labels": {"type": "virtual-kubelet"}}},
        {"spec": {"taints": [{"key": "virtual-kubelet.io/provider", "effect": "NoSchedule"}]}},
    ],
)
def test_a_node_that_cannot_run_the_agent_is_left_out_and_named_once(node):
    cluster = SimCluster("c1 w1")
    kubelet = "v1.33.4" if "windows" in str(node) else "v1.18.4"
    cluster.api.put(kinds.NODE, "far", node | {"status": {"nodeInfo": {"kubeletVersion": kubelet}}})
    status = cluster.apply(version=NEW).settle().status

    assert (status.phase, status.progress, status.drift, cluster.host("far")) == ("Complete", "2/2", (), None)
    assert sum("far" in each for each in status.warnings) == 1


def test_a_windows_kubelet_that_would_fall_too_far_behind_holds_the_controllers():
    cluster = SimCluster("c1 w1")
    windows = {"metadata": {"labels": {"kubernetes.io/os": "windows"}}}
    cluster.api.put(kinds.NODE, "far", windows | {"status": {"nodeInfo": {"kubeletVersion": "v1.30.4"}}})
    status = cluster.apply(version=NEW).settle().status
    assert (status.message, cluster.restarts) == ("c1: cannot go to 1.34 while far runs 1.30", [])

    cluster.api.put(kinds.NODE, "far", {"status": {"nodeInfo": {"kubeletVersion": "v1.33.4"}}})
    assert cluster.settle().status.phase == "Complete"


def in_two_hours(cluster):
    opens = cluster.api.now + timedelta(hours=2)
    return f"{opens:%H:%M}", f"{opens + timedelta(hours=1):%H:%M}"


def test_a_forecast_that_waits_for_a_window_does_not_take_the_agents_for_dead():
    cluster = SimCluster("c1 w1")
    snapshot = cluster.snapshot()
    heard = {
        name: replace(each, status=replace(each.status, seen=snapshot.now))
        for name, each in snapshot.hosts.items()
    }
    wanted = Upgrade(Metadata("k0s"), UpgradeSpec(NEW, windows=(Window(*in_two_hours(cluster)),)))

    found = preview(wanted, dataclasses.replace(snapshot, hosts=heard))

    assert (found.blockers, found.order, [each.code for each in found.waits]) == (
        (),
        ("c1", "w1"),
        ["Window"],
    )


def test_a_run_that_waits_for_its_window_is_not_called_rolling():
    cluster = SimCluster("c1 w1")
    start, end = in_two_hours(cluster)

    status = cluster.apply(version=NEW, windows=[{"start": start, "end": end}]).settle().status

    assert (status.phase, [each.code for each in status.waits]) == ("Pending", ["Window"])
