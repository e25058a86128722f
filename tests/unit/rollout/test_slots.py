"""The slot protocol, and what people and accidents do to it."""

import pytest
from msgspec.structs import replace

from agent.api import kinds
from agent.api.errors import AgentError
from agent.api.meta import NAMESPACE
from agent.api.slots import LEASE_NAME, SLOTS_ANNOTATION
from agent.api.upgradekinds import UPGRADE
from agent.api.waits import Code
from agent.cli.cluster.hostrows import host_rows
from tests.sim.cluster import NEW, OLD, SimCluster
from tests.sim.forks import fork


@pytest.fixture
def cluster():
    return SimCluster(c1=NEW).apply(version=NEW)


MOMENTS = {
    "granted": lambda cluster: cluster.slots,
    "cordoned": lambda cluster: cluster.node("w1").spec.unschedulable,
    "ordered": lambda cluster: not cluster.host("w1").spec.order.closed,
    "accepted": lambda cluster: cluster.host("w1").status.order,
    "down": lambda cluster: not cluster["w1"].process,
    "closed": lambda cluster: cluster.host("w1").spec.order.mark == (1, True),
}


def reach(cluster, moment):
    return cluster.until(lambda: MOMENTS[moment](cluster))


def test_a_slot_opens_on_lease_node_host_and_closes_on_host_node_lease(cluster):
    reach(cluster, "granted").until(lambda: not cluster.slots)

    protocol = [
        (write.kind.name, write.note and write.note.reason)
        for write in cluster.landed
        if write.kind is kinds.LEASE or (write.note and write.kind is not UPGRADE)
    ]
    assert protocol == [
        *(("Lease", "SlotGranted"), ("Node", "Cordoned"), ("Host", "Ordered")),
        *(("Host", "SlotClosed"), ("Node", "Uncordoned"), ("Lease", None)),
    ]


def test_every_patch_names_the_version_that_was_read(cluster):
    cluster.apply(directories=[{"path": "/opt/a"}]).settle()

    patches = [write for write in cluster.landed if write.verb == "patch"]
    assert all(write.body["metadata"]["resourceVersion"] for write in patches)
    assert {cluster.send(write) for write in patches} == {409}


def test_someone_else_s_cordon_stays(cluster):
    cluster.cordon("w1")
    cluster.settle()

    assert cluster.status.phase == "Complete"
    assert [cluster.node(name).spec.unschedulable for name in ("w1", "w2")] == [True, False]


def test_a_lifted_cordon_means_a_fresh_slot(cluster):
    reach(cluster, "cordoned").api.put(kinds.NODE, "w1", {"spec": {"unschedulable": None}})
    cluster.settle()

    assert (cluster.status.phase, cluster["w1"].journal.order_id) == ("Complete", 2)


@pytest.mark.parametrize("moment", ["granted", "cordoned", "ordered"])
def test_an_order_that_is_not_accepted_is_withdrawn_and_no_late_write_revives_it(cluster, moment):
    reach(cluster, moment)
    late = [*cluster.decide(), *filter(None, [cluster.run_agent("w1")])]
    cluster["w1"].agent_runs = False
    cluster.freeze().settle()
    cluster["w1"].agent_runs = True

    assert {cluster.send(write) for write in late} == {409}
    assert (cluster.settle().restarts, cluster.at_rest) == ([], True)


def test_an_accepted_order_is_never_withdrawn(cluster):
    reach(cluster, "accepted").freeze().settle()

    assert (cluster.restarts, cluster.status.phase, cluster.at_rest) == (["w1"], "Paused", True)


def test_no_timer_frees_the_slot_of_a_silent_host_but_release_does(cluster):
    reach(cluster, "down")["w1"].power_off()
    cluster.settle().wait(10**6)
    assert ([slot.host for slot in cluster.slots], cluster.waits) == (["w1"], [("AgentSilent", "w1")])
    assert "Stalled" in cluster.holding
    assert "agentctl release w1" in cluster.status.waits[0].remedy

    cluster.release("w1").settle()
    assert (cluster.slots, cluster.node("w1").spec.unschedulable, cluster.restarts) == ((), False, ["w1"])
    assert cluster.host("w1").spec.order.closed
    assert (cluster.request(skip=("w1",)).settle().status.phase, cluster.at_rest) == ("Complete", True)


def test_a_dead_agent_never_accepts_and_the_remedy_is_to_skip_it(cluster):
    reach(cluster, "granted")["w1"].agent_runs = False
    cluster.settle()
    assert "agentctl skip w1" in cluster.status.waits[0].remedy

    cluster.request(skip=("w1",)).settle()
    assert (cluster.status.phase, cluster.restarts, cluster.at_rest) == ("Complete", ["w2"], True)


def test_a_failure_after_a_release_still_halts_the_run(cluster):
    cluster["w1"].bad[NEW] = "ails"
    cluster.settle().release("w1").settle().wait(300)

    assert (cluster.status.phase, cluster.restarts) == ("Halted", ["w1"])


@pytest.mark.parametrize("moment", MOMENTS)
def test_deleting_the_node_frees_its_slot_and_its_host(cluster, moment):
    reach(cluster, moment).leave("w1")
    cluster.settle()

    assert (cluster.status.phase, cluster.at_rest, cluster.host("w1")) == ("Complete", True, None)
    assert "Left the cluster during the run: w1." in cluster.status.warnings


def test_a_controller_that_has_lost_its_node_is_not_restarted():
    cluster = SimCluster("b1 w1")
    cluster.api.remove(kinds.NODE, "b1")
    cluster.apply(version=NEW).settle()

    assert (cluster.status.message, cluster.restarts) == ("b1: it has no Node", [])


@pytest.mark.parametrize("moment", [each for each in MOMENTS if each != "granted"])
def test_a_lease_that_is_made_anew_gets_its_slots_back(cluster, moment):
    reach(cluster, moment).api.remove(kinds.LEASE, LEASE_NAME, NAMESPACE)
    cluster.api.put(kinds.LEASE, LEASE_NAME, {}, NAMESPACE)
    cluster.coordinate()
    cluster.settle()

    assert (cluster.status.phase, cluster.restarts, cluster.at_rest) == ("Complete", ["w1", "w2"], True)


def test_a_deleted_host_does_not_make_the_run_complete(cluster):
    cluster["w2"].defers = True
    cluster.settle().api.remove(kinds.HOST, "w2", NAMESPACE)
    cluster.settle()

    assert (cluster.status.phase, cluster.status.behind) == ("Rolling", ("w2",))


def test_a_deleted_host_does_not_let_the_others_begin(cluster):
    cluster["w2"].blocked = True
    cluster.settle().api.remove(kinds.HOST, "w2", NAMESPACE)
    cluster.settle()

    assert (cluster.status.phase, cluster.host("w1").spec.order.id) == ("Preparing", 0)


def test_a_host_deleted_in_its_slot_finishes_there_and_the_halt_that_was_said_stands(cluster):
    reach(cluster, "down").api.remove(kinds.HOST, "w1", NAMESPACE)
    cluster.settle()
    assert (cluster.status.phase, cluster.status.run.reason, cluster.at_rest) == (
        "Halted",
        "RecordsLost",
        True,
    )

    cluster.request(retry=True).settle()
    assert (cluster.status.phase, cluster.restarts, cluster.at_rest) == ("Complete", ["w1", "w2"], True)


def test_a_journal_ahead_of_its_host_halts_and_a_retry_gets_a_higher_id(cluster):
    cluster.apply(paused=True).settle()
    cluster["w1"].journal = replace(cluster["w1"].journal, order_id=7)
    cluster.settle()
    assert cluster.status.phase == "Halted"
    assert cluster.status.message.startswith("w1 has made a restart that the cluster has no record of")

    cluster.apply(paused=False).request(retry=True).settle()
    assert (cluster.status.phase, cluster["w1"].journal.order_id) == ("Complete", 8)


def test_a_stranded_host_keeps_its_slot_until_it_is_mended(cluster):
    reach(cluster, "down")["w1"].bad = {NEW: "crashes", OLD: "crashes"}
    cluster.settle().wait(10**5)
    assert (cluster.status.phase, cluster.waits) == ("Halted", [("Stranded", "w1")])
    assert cluster.node("w1").spec.unschedulable
    cluster.request(retry=True).settle()
    assert (cluster.status.phase, cluster.waits) == ("Pending", [("SlotHeld", "w1")])

    cluster["w1"].bad.clear()
    cluster["w1"].start_k0s()
    assert cluster.settle().wait(60).status.phase == "Complete"


def test_one_refusal_earns_another_turn(cluster):
    cluster["w1"].fails_last_check = True
    reach(cluster, "closed")["w1"].fails_last_check = False

    assert (cluster.settle().status.phase, cluster.restarts) == ("Complete", ["w1", "w2"])


def test_a_host_that_keeps_refusing_halts_the_run(cluster):
    cluster["w1"].fails_last_check = True
    cluster.settle()

    assert (cluster.status.phase, cluster.restarts, cluster.at_rest) == ("Halted", [], True)
    assert cluster.status.message.startswith("w1 refused to restart twice: the last preflight failed.")


def test_a_worker_s_claim_is_checked_against_its_node(cluster, monkeypatch):
    monkeypatch.setattr(cluster, "run_kubernetes", lambda: None)
    cluster.settle()

    assert cluster.status.message == f"w1: its agent reports {NEW}, but its Node is Ready on v1.33.4+k0s"
    assert cluster.restarts == ["w1"]


@pytest.mark.parametrize(("stored", "said"), [('{"format": 3}', "has format 3"), ("[", "is damaged")])
def test_slots_that_cannot_be_understood_stop_every_write(cluster, stored, said):
    annotations = {SLOTS_ANNOTATION: stored}
    # The simulation's own checks read the slots too.
    cluster.api.watchers.clear()
    cluster.api.put(kinds.LEASE, LEASE_NAME, {"metadata": {"annotations": annotations}}, NAMESPACE)

    with pytest.raises(AgentError, match=said):
        cluster.decide()


def test_only_an_order_that_follows_the_canary_says_that_the_release_is_proven():
    cluster = SimCluster("c1 c2 w1 w2 w3").apply(version=NEW).settle()

    orders = [(each.name, each.body.get("spec", {}).get("order", {})) for each in cluster.landed]
    opened = {name: bool(order.get("proven")) for name, order in orders if order.get("closed") is False}
    assert opened == {"c1": False, "c2": False, "w1": False, "w2": True, "w3": True}


def test_a_k0s_that_is_still_starting_holds_no_turn_and_holds_the_end_of_the_run():
    cluster = SimCluster("c1 w1 w2 w3").apply(version=NEW)
    cluster.until(lambda: cluster.host("w2").spec.order.mark == (1, True))
    agent = cluster.machines.pop("w2")
    starting = {"healthy": False, "starting": True, "problem": "no socket yet"}
    cluster.api.put(kinds.HOST, "w2", {"status": starting}, NAMESPACE)
    cluster.machines["w2"] = fork(agent, work=lambda host: None)

    cluster.settle()
    assert (cluster["w3"].version, cluster.status.phase) == (NEW, "Rolling")
    assert cluster.waits == [(Code.VERIFYING, "w2")]
    (row,) = host_rows([cluster.host("w2")], [cluster.upgrade()], ())
    assert (row.healthy, row.trouble) == (False, "")

    cluster.machines["w2"] = agent
    assert cluster.settle().status.phase == "Complete"
