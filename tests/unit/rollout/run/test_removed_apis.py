"""Writes to an API that the target removes hold a run before its first restart."""

import dataclasses

import pytest

from agent.k0s.version import Minor
from agent.rollout.cluster.snapshot import ApiUsage, DeprecatedApi
from agent.rollout.executor.removedapis import needs_metrics
from tests.sim.cluster import NEW, NEWER, OLD, SimCluster

HELD = [("RemovedApi", "")]


class Metered(SimCluster):
    """As the coordinator's view does, it gives a reading only while a run needs one."""

    usage = ()

    def snapshot(self, *args, **options):
        snapshot = super().snapshot(*args, **options)
        return dataclasses.replace(snapshot, api_usage=self.usage if needs_metrics(snapshot) else None)


def server(removed_in="1.34", writes=1, name="c1"):
    return ApiUsage(name, (DeprecatedApi("a.k8s.io/v1beta1", "policies", Minor.of(removed_in), writes),))


def upgrading(usage, start=OLD, **spec):
    cluster = Metered("c1 w1", start)
    cluster.usage = usage
    return cluster.apply(**{"version": NEW, **spec}).settle()


def test_the_hosts_stage_and_none_restarts_until_the_write_is_waived():
    cluster = upgrading((server(writes=2), server(writes=0, name="c2"), server(writes=3, name="c3")))

    assert (cluster.status.phase, cluster.waits, cluster.restarts) == ("Preparing", HELD, [])
    assert {cluster.host(name).status.phase for name in ("c1", "w1")} == {"Prepared"}
    assert "policies of a.k8s.io/v1beta1 (removed in 1.34; writes so far: 5)" in cluster.status.message
    assert 'spec.allowRemovedApis to "1.34"' in cluster.status.waits[0].remedy

    assert cluster.apply(allowRemovedApis="1.34").settle().status.phase == "Complete"
    assert cluster.status.run.id == 1


def test_a_hold_outlasts_the_time_for_preparing_and_ends_when_the_counters_are_reset():
    cluster = upgrading((server(),))
    cluster.tick(86400)
    assert (cluster.settle().waits, cluster.restarts) == (HELD, [])

    cluster.usage = (ApiUsage("c1", ()),)

    assert cluster.settle().status.phase == "Complete"


def test_no_restart_comes_before_the_first_reading():
    cluster = upgrading(None)

    assert (cluster.waits, cluster.restarts) == ([("Checking", "")], [])


@pytest.mark.parametrize("allowed", ["1.33", "1.35"])
def test_a_waiver_for_another_minor_waives_nothing(allowed):
    assert upgrading((server(),), allowRemovedApis=allowed).waits == HELD


@pytest.mark.parametrize(
    ("allowed", "phase"), [(None, "Preparing"), ("1.33", "Complete"), ("1.34", "Complete")]
)
def test_an_api_that_a_stop_on_the_way_removes_counts_too(allowed, phase):
    cluster = upgrading((server("1.33"),), "v1.32.5+k0s.0", allowRemovedApis=allowed)

    assert cluster.status.phase == phase


@pytest.mark.parametrize(
    ("usage", "said"),
    [
        (server(writes=0), "has read policies of a.k8s.io/v1beta1"),
        (ApiUsage("c1", problem="forbidden"), "the metrics of c1 cannot be read: forbidden"),
    ],
)
def test_reads_and_unreadable_metrics_are_a_warning_that_lasts_to_the_end(usage, said):
    status = upgrading((usage,)).status

    assert status.phase == "Complete"
    assert sum(said in each for each in status.warnings) == 1


def test_an_api_that_outlives_the_target_is_not_mentioned():
    status = upgrading((server("1.35"),)).status

    assert status.phase == "Complete" and "policies" not in " ".join(status.warnings)


def test_a_patch_release_needs_no_reading():
    assert upgrading(None, NEW, version=NEWER).status.phase == "Complete"


def test_a_run_that_has_begun_and_its_rollback_are_never_held():
    cluster = Metered("c1 c2 c3 w1")
    cluster.apply(version=NEW).until(lambda: cluster.restarts)
    cluster.usage = (server(),)
    assert not needs_metrics(cluster.snapshot())
    assert cluster.settle().status.phase == "Complete"

    cluster.request(rollback="*").settle()

    assert {machine.version for machine in cluster.machines.values()} == {OLD}
