"""A Freeze holds every turn but a rollback's, until it ends. Requests outlive `kubectl replace`."""

import pytest

from agent.api.freeze import PAUSE_LABEL
from agent.api.requests import REQUESTS_ANNOTATION
from agent.api.slots import SLOTS_ANNOTATION
from agent.api.upgrade import Release
from agent.api.upgradekinds import FREEZE, UPGRADE
from agent.k0s.version import RELEASE_LIST
from agent.rollout.cluster.snapshot import Listing
from tests.sim.cluster import NEW, NEWER, OLD, SimCluster
from tests.sim.upkeep import stamp


@pytest.fixture
def cluster():
    return SimCluster("c1 w1 w2")


def phase(cluster, name="pause"):
    return cluster.api.get(FREEZE, name).status.phase


def kubectl_replace(cluster):
    cluster.api.put(UPGRADE, "k0s", {"metadata": {"annotations": None}})
    return cluster


def test_a_freeze_on_an_idle_cluster_holds_upgrades_that_are_made_later_and_they_still_stage(cluster):
    assert phase(cluster.freeze(reason="year end").settle()) == "Active"

    cluster.apply(version=NEW).apply("other", directories=[{"path": "/etc/kubernetes/a"}]).settle()

    assert (cluster.status.phase, cluster.restarts, cluster.host("w2").status.phase) == (
        "Paused",
        [],
        "Prepared",
    )
    assert "Freeze pause" in cluster.status.message and "year end" in cluster.status.message
    assert cluster.thaw().settle().status.phase == "Complete"


def test_a_freeze_during_the_first_soak_holds_the_release_when_it_is_due(cluster):
    def read():
        cluster.listings = {RELEASE_LIST: Listing(cluster.api.now, (Release(NEW),))}
        return cluster.settle()

    cluster.apply(follow={"minor": "1.34", "soak": "1h"})
    read().freeze().wait(7200)

    assert (read().status.phase, cluster.restarts) == ("Paused", [])


@pytest.mark.parametrize(
    "act",
    [
        kubectl_replace,
        lambda cluster: cluster.request(retry=True),
        lambda cluster: cluster.request(abort=True).settle().request(retry=True),
        lambda cluster: cluster.apply(version=NEWER),
        lambda cluster: cluster.apply("restart", restart={"after": stamp(cluster)}),
    ],
)
def test_nothing_else_that_a_person_does_lifts_a_freeze(cluster, act):
    act(cluster.freeze().apply(version=NEW).settle()).wait(3600)

    assert cluster.restarts == []


def test_a_freeze_begins_and_ends_by_the_clock(cluster):
    cluster.freeze(**{"from": stamp(cluster, 100), "until": stamp(cluster, 200)}).apply(version=NEW).settle()
    assert (phase(cluster), cluster.status.phase) == ("Scheduled", "Complete")

    cluster.wait(100).apply(version=NEWER).wait(99)
    assert (phase(cluster), cluster.status.phase) == ("Active", "Paused")

    assert (phase(cluster.wait(1)), cluster.status.phase) == ("Ended", "Complete")


def test_a_freeze_that_names_upgrades_holds_no_others(cluster):
    cluster.freeze(upgrades=["held"]).apply("held", version=NEW, hosts={"names": ["w1"]}).settle()

    cluster.apply(version=NEW, hosts={"names": ["c1"]}).settle()

    assert (cluster.restarts, cluster.upgrade("held").status.phase) == (["c1"], "Paused")


def test_a_rollback_goes_through_a_freeze(cluster):
    cluster.apply(version=NEW).settle().freeze().request(rollback="*").settle()

    assert ({each.version for each in cluster.machines.values()}, phase(cluster)) == ({OLD}, "Active")


def test_a_freeze_is_acknowledged_only_once_an_open_order_is_withdrawn(cluster):
    cluster.apply(version=NEW).until(lambda: not cluster.host("c1").spec.order.closed).freeze()

    while phase(cluster) is None:
        assert cluster.restarts == []
        cluster.coordinate()

    assert cluster.host("c1").spec.order.closed and cluster.settle().restarts == []


def test_a_coordinator_whose_watch_lacks_an_acknowledged_freeze_grants_nothing(cluster):
    cluster.apply(version=NEW).until(
        lambda: all(cluster.host(name).status.phase == "Prepared" for name in ["c1", "w1", "w2"])
    )
    before = cluster.upgrade()
    cluster.freeze().settle()
    stored = cluster.api.get(FREEZE, "pause")

    writes = cluster.decide(lambda versions: None if stored in versions else versions[-1])

    assert before.status.phase != "Paused"
    assert not [each for each in writes if SLOTS_ANNOTATION in str(each.body)]


def test_a_pause_that_an_earlier_release_stored_becomes_a_freeze_that_resume_can_delete(cluster):
    cluster.apply(version=NEW, paused=True).settle()
    cluster.api.put(
        UPGRADE, "k0s", {"metadata": {"annotations": {REQUESTS_ANNOTATION: '{"run":1,"pause":true}'}}}
    )

    kubectl_replace(cluster.apply(paused=False).settle()).wait(3600)

    (freeze,) = cluster.api.list(FREEZE).values()
    assert (PAUSE_LABEL in freeze.metadata.labels, freeze.spec.upgrades, cluster.restarts) == (
        True,
        ("k0s",),
        [],
    )
    assert cluster.thaw().settle().status.phase == "Complete"


def test_a_skip_survives_kubectl_replace(cluster):
    cluster.apply(version=NEW, paused=True).settle().request(skip=("w2",)).settle()

    kubectl_replace(cluster).apply(paused=False).settle()

    assert (cluster.restarts, cluster.status.skipped) == (["c1", "w1"], ("w2",))


@pytest.mark.parametrize(("asked", "ends_on"), [({"abort": True}, NEW), ({"rollback": "*"}, OLD)])
def test_an_abort_or_a_rollback_that_waits_for_a_turn_survives_kubectl_replace(cluster, asked, ends_on):
    cluster.apply(version=NEW, probation="60s").settle().request(**asked).settle()

    kubectl_replace(cluster).wait(60).wait(60).wait(60)

    assert (cluster.status.phase, cluster["c1"].version, cluster["w1"].version) == ("Halted", ends_on, OLD)
