"""`spec.config.remove`, the rollback of a config change, and drift of the config."""

import dataclasses

import pytest
from msgspec.structs import replace

from agent.api import kinds
from agent.api.host import ConfigStatus
from agent.api.meta import to_json
from agent.api.upgrade import ConfigChange, UpgradeSpec
from agent.rollout.forecast.configdiff import config_diff
from agent.rollout.forecast.preview import rollback_refusal
from agent.rollout.intent.goal import inputs_hash
from agent.rollout.triggers.table import goal_of, new_run, rollout_at_start
from tests.sim.cluster import SimCluster

A, B = "v1.33.4+k0s.0", "v1.33.5+k0s.0"
NAMESPACE = "kube-system"


def flags(**values):
    return {"scheduler": {"extraArgs": values}}


def edit(cluster, spec):
    cluster.api.put(kinds.CLUSTER_CONFIG, "k0s", {"spec": spec}, NAMESPACE)
    return cluster


def stored(cluster):
    return cluster.snapshot().cluster_config.spec


def ready(cluster, name="k0s"):
    return next(each for each in cluster.upgrade(name).status.conditions if each.type == "Ready")


@pytest.fixture
def cluster():
    cluster = SimCluster("c1 c2 w1", A)
    for name in ("c1", "c2"):
        cluster[name].facts = replace(cluster[name].facts, dynamic_config=True)
    return edit(cluster, flags(v="old-secret")).settle()


def test_the_inputs_of_an_upgrade_without_remove_keep_their_hash():
    assert inputs_hash(UpgradeSpec(config=ConfigChange(flags(v="2"), force=True))) == "09261ede1b680906"


def test_a_removal_is_rolled_back_once_and_a_retry_repeats_it(cluster):
    cluster.apply(config={"remove": ["scheduler.extraArgs.v"]}).settle()
    assert (cluster.status.phase, stored(cluster)) == ("Complete", flags())

    edit(cluster, flags(later="1")).request(rollback="*").settle()
    assert (stored(cluster), cluster.restarts) == (flags(v="old-secret", later="1"), [])
    assert "scheduler.extraArgs.v in the ClusterConfig" in cluster.status.message
    assert "nothing to go back to" in rollback_refusal(cluster.upgrade(), "*", cluster.snapshot())
    others = [write.body for write in cluster.landed if write.kind is not kinds.CLUSTER_CONFIG]
    assert "old-secret" not in str(to_json(others))

    cluster.request(retry=True).settle()
    assert (cluster.status.phase, stored(cluster)) == ("Complete", flags(later="1"))


def test_version_and_config_go_back_together(cluster):
    cluster.apply(version=B, config={"spec": flags(v="2")}).settle().request(rollback="*").settle()

    assert {each.version for each in cluster.machines.values()} == {A}
    assert stored(cluster) == flags(v="old-secret")


def test_a_config_that_came_before_the_last_run_stays(cluster):
    cluster.apply(config={"spec": flags(v="2")}).settle().apply(version=B).settle()

    cluster.request(rollback="*").settle()

    assert ({each.version for each in cluster.machines.values()}, stored(cluster)) == ({A}, flags(v="2"))


def test_a_retry_that_changed_nothing_does_not_hide_the_change(cluster):
    cluster.apply(config={"spec": flags(v="2")}).settle().request(retry=True).settle()

    assert stored(cluster.request(rollback="*").settle()) == flags(v="old-secret")


def test_only_a_controller_that_was_changed_is_told_to_undo_and_is_given_no_values():
    cluster = SimCluster("c1 c2 w1", A).apply(config={"spec": flags(v="2")}).settle().request(rollback="*")
    snapshot, series = cluster.snapshot(), cluster.status.run.config_series.id
    said = ConfigStatus("k0s", "hash", series=series, changed=("scheduler.extraArgs.v",))
    changed = replace(snapshot.hosts["c1"], status=replace(snapshot.hosts["c1"].status, configs=(said,)))
    snapshot = dataclasses.replace(snapshot, hosts=snapshot.hosts | {"c1": changed})
    goal = goal_of(cluster.upgrade(), snapshot)

    steps = rollout_at_start(goal, new_run(goal, snapshot), snapshot).steps

    assert (steps["c1"].undo_config, steps["c1"].config, steps["c1"].needs) == (
        series,
        None,
        ("config-undo",),
    )
    assert not steps["c2"].may_restart and "w1" not in steps


def test_two_upgrades_that_set_one_field_come_to_rest_and_the_first_shows_drift(cluster):
    cluster.apply(config={"spec": flags(v="2")}, converge=True).settle()
    cluster.apply("other", config={"spec": flags(v="another-secret")}, converge=True).settle()
    cluster.wait(600)

    assert (cluster.status.run.id, stored(cluster)) == (1, flags(v="another-secret"))
    assert (ready(cluster).status, ready(cluster).reason) == ("False", "Drift")
    assert "scheduler.extraArgs.v" in cluster.status.message and "secret" not in cluster.status.message
    assert ready(cluster, "other").status == "True"


def test_a_removed_field_that_comes_back_is_drift(cluster):
    cluster.apply(config={"remove": ["scheduler.extraArgs.v"]}).settle()

    assert ready(edit(cluster, flags(v="3")).settle()).reason == "Drift"


def test_a_field_that_another_manager_declares_is_not_removed(cluster):
    fields = {"f:spec": {"f:scheduler": {"f:extraArgs": {"f:v": {}}}}}
    metadata = {"managedFields": [{"manager": "argocd", "operation": "Apply", "fieldsV1": fields}]}
    cluster.api.put(kinds.CLUSTER_CONFIG, "k0s", {"metadata": metadata}, NAMESPACE)

    cluster.apply(config={"remove": ["scheduler.extraArgs"]}).settle()

    assert (cluster.status.run.halt.code, stored(cluster)) == ("ConfigRefused", flags(v="old-secret"))


def test_a_worker_profile_that_is_in_use_is_not_removed():
    cluster = SimCluster("c1 w1", A)
    cluster.upkeep = True
    cluster["w1"].crash_agent()

    cluster.wait(60)
    cluster.apply(config={"remove": ["workerProfiles.default"]}).settle()

    assert "cannot be removed while w1 uses it" in cluster.status.message and cluster.restarts == []


def test_the_forecast_shows_a_removal_in_both_places(cluster):
    snapshot, change = cluster.snapshot(), ConfigChange(remove=("api.sans", "scheduler.extraArgs.v")).change

    rows = config_diff(change, snapshot.controllers, snapshot, {}, {})

    assert [(each.field, each.place, each.after) for each in rows] == [
        ("spec.api.sans", "k0s.yaml", "(unset)"),
        ("spec.scheduler.extraArgs.v", "ClusterConfig", "(unset)"),
    ]


def test_the_rollback_of_a_chart_version_that_never_installed_ends_though_its_error_stays(cluster):
    def chart(version):
        return {"extensions": {"helm": {"charts": [{"name": "web", "version": version}]}}}

    def given(version):
        body = {"spec": {"version": version}, "status": {"version": "1.0.0", "error": "no such version"}}
        cluster.api.put(kinds.CHART, "k0s-addon-chart-web", body, NAMESPACE)

    given("9.9.9")
    edit(cluster, chart("1.0.0")).apply(config={"spec": chart("9.9.9")}).settle().request(
        rollback="*"
    ).settle()
    assert "has not been given the change" in cluster.status.message

    given("1.0.0")
    assert cluster.settle().status.run.result == "Complete"
