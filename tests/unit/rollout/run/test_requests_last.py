"""What a person asked, and what went wrong, stays in force until a person undoes it."""

import pytest

from agent.api.slots import SLOTS_ANNOTATION
from agent.api.upgradekinds import UPGRADE
from agent.k0s.version import Version
from agent.rollout.executor.gates import still_held_by
from tests.sim.cluster import NEW, NEWER, OLD, SimCluster

DIRECTORY = {"directories": [{"path": "/opt/a"}]}


@pytest.fixture
def cluster():
    cluster = SimCluster("c1 w1 w2").apply(version=NEW)
    return cluster.until(lambda: cluster.status.run)


@pytest.fixture
def failed():
    cluster = SimCluster("c1 w1 w2")
    cluster["w1"].bad = {NEW: "crashes"}
    cluster.apply(version=NEW).settle()
    cluster["w1"].bad = {}
    assert (cluster.status.run.reason, cluster.restarts) == ("ReleaseFailed", ["c1", "w1"])
    return cluster


def events(cluster):
    return [write.note.message for write in cluster.landed if write.note]


@pytest.mark.parametrize(("asked", "phase"), [({"pause": True}, "Paused"), ({"abort": True}, "Halted")])
def test_a_request_made_after_an_edit_holds_for_the_new_run(cluster, asked, phase):
    cluster.apply(version=NEWER).request(**asked).settle()

    assert (cluster.status.phase, cluster.status.run.version, cluster.restarts) == (phase, NEWER, [])


@pytest.mark.parametrize(
    "edit", [DIRECTORY, {"hosts": {"names": ["c1", "w1"]}}, {"retry": "2"}, {"version": NEWER}]
)
def test_no_edit_ends_a_pause(cluster, edit):
    cluster.freeze().settle().apply(**edit).settle()
    assert (cluster.status.phase, cluster.restarts) == ("Paused", [])

    assert cluster.thaw().settle().status.phase == "Complete"


def test_a_new_version_ends_a_skip_and_says_so(cluster):
    cluster.freeze().request(skip=("w2",)).settle().apply(version=NEWER).settle().thaw().settle()

    assert (cluster.status.phase, cluster.restarts) == ("Complete", ["c1", "w1", "w2"])
    assert any("includes w2, which had been skipped" in each for each in events(cluster))


def test_a_skip_outlives_its_run_and_a_rollback_until_a_retry(cluster):
    cluster.request(skip=("w2",)).settle().request(rollback="w1").settle().apply(**DIRECTORY).settle()
    assert (cluster.status.phase, cluster.status.skipped, cluster["w2"].version) == ("Complete", ("w2",), OLD)

    assert cluster.request(retry=True).settle()["w2"].version == NEW


def test_a_coordinator_that_has_not_read_an_acknowledged_pause_grants_nothing(cluster):
    cluster.until(lambda: all(cluster.host(name).status.phase == "Prepared" for name in cluster.machines))
    before = cluster.upgrade()
    assert cluster.freeze().settle().status.phase == "Paused"

    writes = cluster.decide(lambda versions: before if before in versions else versions[-1])

    assert not [each for each in writes if SLOTS_ANNOTATION in str(each.body)]


@pytest.mark.parametrize(
    "edits",
    [
        [DIRECTORY],
        [{"hosts": {"names": ["c1", "w2"]}}],
        [{"hosts": {"names": ["c1"]}}],
        [{"version": NEWER, "paused": True}, {"version": NEW, "paused": False}],
    ],
)
def test_no_edit_tries_a_failed_release_again_or_makes_it_ready(failed, edits):
    for edit in edits:
        failed.apply(**edit).settle()

    assert (failed.status.phase, failed.restarts, "Ready" in failed.holding) == (
        "Halted",
        ["c1", "w1"],
        False,
    )
    assert f"{NEW} failed in run 1" in failed.status.message


def test_a_failure_counts_though_its_run_was_edited_away_before_it_came(cluster):
    cluster["c1"].bad = {NEW: "ails"}
    cluster.until(lambda: cluster.restarts).apply(**DIRECTORY).settle().wait(400)

    assert (cluster.status.run.id, cluster.status.phase, cluster.restarts) == (2, "Halted", ["c1"])


@pytest.mark.parametrize("retry", [lambda c: c.request(retry=True), lambda c: c.apply(retry="2")])
def test_a_retry_tries_it_again_once(failed, retry):
    failed["w2"].bad = {NEW: "crashes"}
    retry(failed).settle()

    assert (failed.status.run.id, failed.restarts) == (2, ["c1", "w1", "w1", "w2"])
    assert [each.run for each in failed.status.failed] == [2]


def test_another_version_needs_no_retry(failed):
    assert "Ready" in failed.apply(version=NEWER).settle().holding


def test_a_change_of_retry_before_a_halt_does_not_retry_it(cluster):
    cluster["w1"].bad = {NEW: "crashes"}
    cluster.apply(retry="2").settle()

    assert (cluster.status.run.id, cluster.status.phase) == (1, "Halted")


def test_a_halt_names_the_hosts_on_the_new_version_and_the_way_back(failed):
    assert f"Left on {NEW}: c1. To go back, run `agentctl rollback --all`." in failed.status.message
    assert failed.host("w2").status.message == f"ready for {NEW}, but its run has halted"

    assert {each.version for each in failed.apply(version=OLD).settle().machines.values()} == {OLD}


def test_no_host_stays_prepared_for_a_version_that_nobody_asks_for(failed):
    failed.apply(version=NEWER, hosts={"names": ["nobody"]}).settle()

    assert (failed.status.phase, failed.host("w2").status.phase) == ("Halted", "Idle")


@pytest.mark.parametrize(
    ("skipped", "ill", "target", "said"),
    [
        ("w1", True, NEW, ""),
        ("c1", True, "v1.33.9+k0s.0", "c2 may not restart while another controller is down"),
        ("c1", False, "v1.33.9+k0s.0", ""),
        ("c1", False, NEW, "keeps w1 from 1.34 while c1 runs 1.33"),
        ("w1", False, "v1.37.0+k0s.0", "keeps c1, c2 from 1.37 while w1 runs 1.33"),
    ],
)
def test_a_skip_that_cannot_free_the_run_says_why(skipped, ill, target, said):
    cluster = SimCluster("c1 c2 w1")
    cluster[skipped].ill = ill
    members = dict(cluster.wait(60).snapshot().members)

    cause = still_held_by(members.pop(skipped), list(members.values()), Version.parse(target))

    assert said in cause if said else cause is None


def test_an_upgrade_in_line_can_be_aborted(cluster):
    cluster.until(lambda: cluster.restarts).apply("other", **DIRECTORY).request("other", abort=True).settle()

    assert cluster.api.get(UPGRADE, "other").status.run.reason == "Aborted"


@pytest.fixture
def complete():
    return SimCluster("c1 w1 w2").apply(version=NEW).settle()


def test_a_rollback_asked_after_an_edit_is_carried_out(complete):
    complete.apply(**DIRECTORY).request(rollback="w1").settle()

    assert (complete.status.phase, complete["w1"].version) == ("Halted", OLD)


def test_an_edit_ends_a_rollback_that_has_not_begun_whatever_is_asked_next(complete):
    complete.request(rollback="w1").apply(**DIRECTORY).request(skip=("w2",)).settle()

    assert (complete.status.phase, complete["w1"].version) == ("Complete", NEW)


def test_a_retry_ends_a_rollback_that_has_not_begun(complete):
    complete.request(rollback="w1").request(retry=True).settle()

    assert (complete.status.phase, complete.status.run.id, complete["w1"].version) == ("Complete", 2, NEW)


def test_a_halt_that_does_not_wait_for_an_overdue_host_names_it_at_once(cluster):
    cluster.until(lambda: cluster.host("c1").status.order)
    cluster["c1"].agent_runs = False
    cluster.wait(7200).request(abort=True).until(lambda: cluster.status.phase == "Halted")

    assert [host for _, host in cluster.waits] == ["c1"]
