"""The last good version, `agentctl rollback --all`, and spec.backup."""

import pytest

from agent.rollout.forecast.preview import rollback_refusal
from tests.sim.cluster import SimCluster

Z, A, B, C, D = (f"v1.33.{patch}+k0s.0" for patch in range(3, 8))
NEXT_MINOR = "v1.34.1+k0s.0"
CLOSED = [{"start": "01:00", "end": "03:00"}]


def failing(cluster, *versions):
    """Each works on the controller and on the canary."""
    for version in versions:
        cluster["w2"].bad[version] = "crashes"
        cluster.apply(version=version).settle()
        assert (cluster.status.phase, cluster["w1"].version) == ("Halted", version)
    return cluster


def runs(cluster):
    return [machine.version for machine in cluster.machines.values()]


def test_after_any_number_of_failures_one_request_leads_back_past_a_closed_window():
    cluster = failing(SimCluster("c1 w1 w2 w3", A), B, C, D).apply(windows=CLOSED)
    before = len(cluster.restarts)

    cluster.request(rollback="*").settle()

    assert (runs(cluster), cluster.restarts[before:]) == ([A] * 4, ["w1", "c1"])
    assert cluster.status.phase == "Halted" and f"c1, w1 went back to {A}" in cluster.status.message
    assert "nothing to go back to" in rollback_refusal(cluster.upgrade(), "*", cluster.snapshot())


def test_so_does_asking_for_that_version():
    cluster = failing(SimCluster(version=A), B, C).apply(version=A).settle()

    assert (runs(cluster), cluster.status.phase) == ([A] * 3, "Complete")


def test_it_serves_after_complete_and_a_restart_does_not_change_it():
    cluster = (
        SimCluster(version=A)
        .apply(version=B)
        .settle()
        .apply(config={"spec": {"telemetry": {"enabled": False}}})
    )

    assert runs(cluster.settle().request(rollback="*").settle()) == [A] * 3


def test_a_host_that_never_got_its_turn_does_not_go_back_an_upgrade_too_far():
    cluster = failing(SimCluster("c1 w1 w2 w3", A).apply(version=B).settle(), C, D)

    assert runs(cluster.request(rollback="*").settle()) == [B] * 4


def test_each_host_goes_to_its_own():
    cluster = SimCluster(version=A, w2=Z).apply(version=B).settle().request(rollback="*").settle()

    assert (runs(cluster), cluster.restarts[-1]) == ([A, A, Z], "c1")
    assert f"w2 went back to {Z}, and c1, w1 went back to {A}" in cluster.status.message


def test_it_is_refused_whole_once_etcd_has_migrated():
    cluster = SimCluster(version=A)
    cluster.migrates_at = NEXT_MINOR
    cluster.apply(version=NEXT_MINOR).settle()
    assert "etcd has moved on" in rollback_refusal(cluster.upgrade(), "*", cluster.snapshot())

    assert runs(cluster.request(rollback="*").settle()) == [NEXT_MINOR] * 3


@pytest.mark.parametrize(
    ("backup", "version", "taken"),
    [(None, NEXT_MINOR, False), ("Minor", B, False), ("Minor", NEXT_MINOR, True), ("Always", B, True)],
)
def test_spec_backup_says_when_a_controller_takes_one(backup, version, taken):
    cluster = SimCluster(version=A).apply(version=version, backup=backup).settle()

    assert [bool(cluster.host(name).status.turns[-1].backup) for name in ("c1", "w1")] == [taken, False]
