"""k0s's DaemonSets roll a tenth at a time once their first new pods are healthy, and get their own pace back."""

import dataclasses
import json
import math
from datetime import UTC, datetime, timedelta

import msgspec
import pytest

from agent.api import kinds
from agent.api.core import Lease, StackWorkload
from agent.api.meta import Metadata, to_json
from agent.api.run import TemplateTrial
from agent.api.upgrade import Upgrade, UpgradeSpec
from agent.api.upgradekinds import UPGRADE
from agent.k0s.system import LAST_APPLIED, STACK_LABEL
from agent.rollout.cluster.snapshot import Cluster, System
from agent.rollout.forecast.preview import preview
from agent.rollout.system import widening
from agent.rollout.system.parts import Part, Progress
from tests.sim.cluster import NEW, OLD
from tests.sim.violation import require
from tests.unit.rollout.run.test_system_rollouts import TunnelCluster

NOW = datetime(2030, 1, 1, tzinfo=UTC)
NAME, KEY = "konnectivity-agent", "DaemonSet kube-system/konnectivity-agent"
OURS = {widening.WAS_ANNOTATION: "unset"}
VALUE = {"f:spec": {"f:updateStrategy": {"f:rollingUpdate": {"f:maxUnavailable": {}}}}}
CREATED = VALUE | {"f:metadata": {"f:annotations": {f"f:{LAST_APPLIED}": {}}}}
WORKERS = " ".join(f"w{number:02}" for number in range(1, 13))


def strategy(value, type="RollingUpdate"):
    return {"updateStrategy": {"type": type, "rollingUpdate": {"maxUnavailable": value}}}


def daemon_set(value=1, pods=30, updated=4, manifest=None, ours=False, by=None, type="RollingUpdate"):
    applied = json.dumps({"spec": strategy(manifest) if manifest else {}})
    managers = [{"manager": "k0s-v1.36", "fieldsV1": CREATED}]
    metadata = {
        "name": NAME,
        "namespace": "kube-system",
        "resourceVersion": "7",
        "annotations": {LAST_APPLIED: applied} | (OURS if ours else {}),
        "managedFields": managers + ([{"manager": by, "fieldsV1": VALUE}] if by else []),
    }
    status = {"desiredNumberScheduled": pods, "updatedNumberScheduled": updated}
    return msgspec.convert(
        {"metadata": metadata, "spec": strategy(value, type), "status": status}, StackWorkload
    )


def patch_for(found, trusted=True, proven=True):
    parts = [Part(f"DaemonSet {NAME}", progress=Progress(proven=proven))] if trusted else []
    return [
        write.body for write in widening.writes(Cluster(NOW, Lease(), system=System((found,))), parts, "k0s")
    ]


def change(was, **value):
    metadata = {"metadata": {"annotations": {widening.WAS_ANNOTATION: was}, "resourceVersion": "7"}}
    return [metadata | ({"spec": {"updateStrategy": {"rollingUpdate": value}}} if value else {})]


WIDEN = change("unset", maxUnavailable="10%")
PUT_BACK = change(None, maxUnavailable=None)
FORGET = change(None)


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        pytest.param(daemon_set(), WIDEN, id="k0s left it unset"),
        pytest.param(daemon_set(by="k0s-agent"), WIDEN, id="an earlier run put it back"),
        pytest.param(daemon_set(pods=11), WIDEN, id="a tenth is two pods"),
        pytest.param(daemon_set(pods=10), [], id="a tenth is one pod"),
        pytest.param(daemon_set(updated=29), [], id="one pod is left"),
        pytest.param(daemon_set(manifest=1), [], id="k0s set 1, as for Calico"),
        pytest.param(daemon_set(by="kubectl"), [], id="a person set 1"),
        pytest.param(daemon_set(2), [], id="it is 2"),
        pytest.param(daemon_set("10%"), [], id="it is 10% and not ours"),
        pytest.param(daemon_set(type="OnDelete"), [], id="it does not roll"),
        pytest.param(daemon_set("10%", ours=True), [], id="it is wide already"),
        pytest.param(daemon_set(1, ours=True), [], id="a webhook undid the value"),
        pytest.param(daemon_set("10%", ours=True, updated=30), PUT_BACK, id="every pod is new"),
    ],
)
def test_only_an_unset_value_is_raised_and_only_where_that_gains_time(found, expected):
    assert patch_for(found) == expected


@pytest.mark.parametrize("applied", [None, "", "{", "[]", '{"spec": {"updateStrategy": 3}}', "[" * 100_000])
def test_a_daemon_set_whose_manifest_cannot_be_read_is_left_alone(applied):
    body = to_json(daemon_set())
    body["metadata"]["annotations"] = {} if applied is None else {LAST_APPLIED: applied}

    assert patch_for(msgspec.convert(body, StackWorkload)) == []


def test_it_is_not_widened_while_fewer_than_three_new_pods_are_ready():
    assert patch_for(daemon_set(), proven=False) == []


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        pytest.param(daemon_set(), [], id="it was never changed"),
        pytest.param(daemon_set("10%"), [], id="10% is not ours"),
        pytest.param(daemon_set("10%", ours=True, by="k0s-agent"), PUT_BACK, id="ours is in place"),
        pytest.param(daemon_set("10%", ours=True, pods=5), PUT_BACK, id="the cluster has shrunk"),
        pytest.param(daemon_set(5, ours=True), FORGET, id="a person set another meanwhile"),
        pytest.param(daemon_set("10%", ours=True, by="flux"), FORGET, id="a tool has declared the same"),
        pytest.param(daemon_set("10%", ours=True, manifest="10%"), FORGET, id="k0s has set the same"),
    ],
)
def test_only_our_own_value_is_put_back(found, expected):
    assert patch_for(found, trusted=False) == expected


EARLIER = NOW - timedelta(minutes=1)


@pytest.mark.parametrize(
    ("last", "progress", "fails", "expected"),
    [
        (None, Progress(), False, None),
        (None, Progress(unfinished=True, proven=False), False, TemplateTrial("new")),
        (None, Progress(unfinished=True), False, TemplateTrial("new", NOW)),
        (TemplateTrial("new", EARLIER), Progress(proven=False), False, TemplateTrial("new", EARLIER)),
        (TemplateTrial("old", EARLIER), Progress(unfinished=True, proven=False), False, TemplateTrial("new")),
        (TemplateTrial("old", failed=True), Progress(unfinished=True), True, TemplateTrial("new")),
        (TemplateTrial("new", EARLIER), Progress(), True, TemplateTrial("new", failed=True)),
        (TemplateTrial("new", failed=True), Progress(), False, TemplateTrial("new", NOW, failed=True)),
    ],
)
def test_each_template_is_tried_afresh_and_a_failure_is_remembered(last, progress, fails, expected):
    assert widening.next_trial(last, Part("proxy", "new", progress=progress), fails, NOW) == expected


@pytest.mark.parametrize(("failed", "seconds"), [(False, 10), (True, 300)])
def test_pods_must_stay_up_for_longer_after_a_failure(failed, seconds):
    trial, due = TemplateTrial("new", NOW, failed), NOW + timedelta(seconds=seconds)

    assert (widening.has_passed(trial, due - timedelta(seconds=1)), widening.has_passed(trial, due)) == (
        False,
        True,
    )


class PacedCluster(TunnelCluster):
    """Stores konnectivity-agent in the API server, and rolls it as fast as its maxUnavailable says."""

    def __init__(self, names=f"c1 {WORKERS}"):
        self.most_unavailable = 0
        super().__init__(names)

    @property
    def stored(self):
        return self.api.get(kinds.STACK_DAEMON_SET, NAME, "kube-system")

    @property
    def setting(self):
        return self.stored.spec.max_unavailable, widening.WAS_ANNOTATION in self.stored.metadata.annotations

    @property
    def at_once(self):
        value = self.stored.spec.max_unavailable
        return value if isinstance(value, int) else math.ceil(len(self.agents) * int(value[:-1]) / 100)

    @property
    def widening_writes(self):
        return [write for write in self.landed if write.key == KEY]

    def edit(self, body):
        self.api.put(kinds.STACK_DAEMON_SET, NAME, body, "kube-system")

    def run_kubernetes(self):
        if self.stored is None:
            annotations = {LAST_APPLIED: '{"spec": {}}'}
            self.edit({"metadata": {"labels": {STACK_LABEL: "konnectivity"}, "annotations": annotations}})
        if self.stored.spec.max_unavailable is None:
            self.edit({"spec": strategy(1)})
        super().run_kubernetes()
        self.most_unavailable = max(self.most_unavailable, self.unavailable)

    def coordinate(self):
        was = self.setting
        super().coordinate()
        if self.setting == ("10%", True) != was:
            require(self.replaced >= 3, "pace", f"it was widened with {self.replaced} new pods Ready")

    def snapshot(self, pick=None, skew=0.0):
        seen = super().snapshot(pick, skew)
        if not seen.system.daemon_sets:
            return seen
        proxy, tunnel = seen.system.daemon_sets
        stored, replace = self.stored, msgspec.structs.replace
        tunnel = StackWorkload(
            stored.metadata,
            replace(tunnel.spec, update_strategy=stored.spec.update_strategy),
            replace(tunnel.status, observed_generation=stored.metadata.generation),
        )
        return dataclasses.replace(seen, system=dataclasses.replace(seen.system, daemon_sets=(proxy, tunnel)))

    def after(self, seconds):
        """Like `pass_time`, in steps of 10 s."""
        for _ in range(seconds // 10):
            self.wait(10)
        return self


NARROW, WIDE = (1, False), ("10%", True)


@pytest.fixture(scope="module")
def just_widened():
    cluster = PacedCluster().apply(version=NEW).settle().after(180)
    assert (cluster.replaced, cluster.setting, cluster.most_unavailable) == (3, NARROW, 1)
    assert cluster.wait(10).setting == WIDE
    return cluster


@pytest.fixture
def wide(just_widened):
    twin = just_widened.fork()
    twin.agents = {name: dataclasses.replace(each) for name, each in twin.agents.items()}
    twin.faults, twin.proxies = {}, dict(twin.proxies)
    return twin


def test_a_wide_rollout_is_not_damage_and_has_its_pace_back_before_complete(wide):
    for _ in range(27):
        assert (wide.status.phase, wide.status.run.system.down) == ("Rolling", ())
        wide.wait(10)
    assert wide.setting == NARROW

    # One pod at a time would take 730 s in all, and this has taken 490 s.
    assert (wide.after(30).status.phase, wide.replaced, wide.most_unavailable) == ("Complete", 12, 2)
    assert [write.note.reason for write in wide.widening_writes] == ["RolloutNarrowed"]


@pytest.mark.parametrize(
    "stop",
    [
        pytest.param(lambda cluster: cluster.request(abort=True), id="abort"),
        pytest.param(lambda cluster: cluster.freeze(), id="Freeze"),
        pytest.param(lambda cluster: cluster.apply(paused=True), id="pause"),
        pytest.param(lambda cluster: cluster.api.remove(UPGRADE, "k0s"), id="deleted Upgrade"),
    ],
)
def test_whatever_stops_the_run_puts_the_pace_back_at_once(wide, stop):
    stop(wide)

    assert wide.settle().setting == NARROW
    assert wide.after(30).setting == NARROW


def test_the_rollout_is_widened_again_when_a_freeze_ends(wide):
    assert wide.freeze().settle().thaw().settle().setting == WIDE


def test_a_new_pod_that_fails_narrows_the_rollout_and_a_short_recovery_does_not_widen_it(wide):
    wide.faults = {"w05": "crashes"}
    assert wide.after(20).setting == WIDE
    assert wide.wait(10).setting == NARROW

    wide.faults = {}
    assert (wide.after(120).setting, len(wide.widening_writes)) == (NARROW, 1)


def test_a_failure_of_another_system_component_narrows_the_rollout_while_it_lasts(wide):
    wide.broken_nodes = {"w09"}
    assert wide.wait(1).setting == NARROW

    wide.broken_nodes = set()
    assert wide.wait(1).setting == WIDE


def test_a_second_template_in_the_same_run_must_prove_itself_again(wide):
    wide.controller_count = 2

    assert wide.wait(1).setting == NARROW
    assert (wide.after(60).setting, wide.replaced < 3) == (NARROW, True)
    assert wide.after(100).setting == WIDE


def test_a_value_that_a_person_sets_meanwhile_stays(wide):
    wide.edit({"spec": strategy(4)})

    assert (wide.after(200).status.phase, wide.setting) == ("Complete", (4, False))


def test_a_refusal_to_put_the_pace_back_is_a_warning_and_it_is_put_back_after_the_run(wide):
    wide.api.refuses[KEY] = 403
    wide.after(270)
    assert any("keeps maxUnavailable 10%" in each for each in wide.status.warnings)
    assert (wide.after(30).status.phase, wide.setting) == ("Complete", WIDE)

    wide.api.refuses.clear()
    wide.coordinate()
    assert wide.settle().setting == NARROW


def test_a_refused_write_costs_only_speed_and_is_not_repeated():
    cluster = PacedCluster()
    cluster.api.refuses[KEY] = 403
    cluster.apply(version=NEW).settle().after(200)
    assert [code for code, _ in cluster.waits] == ["System"]
    assert sum("refused a faster pace: refused with 403" in each for each in cluster.status.warnings) == 1

    assert KEY not in {write.key for write in cluster.decide()}
    assert (cluster.after(540).status.phase, cluster.most_unavailable) == ("Complete", 1)


def test_nothing_is_widened_while_a_controller_may_yet_change_the_template():
    cluster = PacedCluster(f"c1 c2 c3 {WORKERS}")
    cluster.apply(version=NEW, probation="300s").settle()
    # c1 has led since c2's restart, and its template has been proved meanwhile.
    assert (cluster.after(580).replaced > 3, cluster["c3"].version, cluster.widening_writes) == (
        True,
        OLD,
        [],
    )


def test_a_release_whose_second_pod_fails_is_never_widened():
    cluster = PacedCluster()
    cluster.faults = {"w02": "crashes"}
    cluster.apply(version=NEW, healthTimeout="2m").settle().after(140)
    assert (cluster.template, cluster.widening_writes) == (NEW, [])

    assert [each.version for each in cluster.after(40).status.failed] == [NEW]


@pytest.mark.parametrize(("value", "minutes"), [(1, 3 + 5), (2, 12)])
def test_the_forecast_counts_the_wider_rollout_and_says_that_the_agent_makes_it(value, minutes):
    cluster = PacedCluster()
    cluster.edit({"spec": strategy(value)})

    found = preview(Upgrade(Metadata("k0s"), UpgradeSpec(NEW, probation="0s")), cluster.snapshot())

    assert (found.blockers, found.least_seconds) == ((), minutes * 60 + 10)
    assert any("lets 10% of them go at a time" in each for each in found.notes) is (value == 1)
