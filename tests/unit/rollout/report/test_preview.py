"""A preview says what the run then does."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import msgspec
import pytest

from agent.api import kinds
from agent.api.core import Untyped
from agent.api.errors import BadInput
from agent.api.meta import Metadata
from agent.api.run import Run
from agent.api.upgrade import Upgrade, UpgradeSpec
from agent.rollout.cluster.snapshot import Workloads
from agent.rollout.forecast.configdiff import FieldChange
from agent.rollout.forecast.preview import Blocker, Estimate, NoReturn, estimate, preview
from tests.sim.cluster import NEW, SimCluster
from tests.sim.pods import pod
from tests.sim.system import SystemCluster

V132, V133, V134 = "v1.32.3+k0s.0", "v1.33.8+k0s.1", "v1.34.3+k0s.0"


def previewed(cluster, etcd=None, **spec):
    pods, budgets = (tuple(cluster.api.list(kind).values()) for kind in (kinds.POD, kinds.BUDGET))
    snapshot = replace(cluster.snapshot(), workloads=Workloads(pods, {}, budgets))
    for name, host in snapshot.hosts.items() if etcd is not None else ():
        seen = msgspec.structs.replace(host.status, etcd_version=etcd, etcd=None)
        snapshot.hosts[name] = msgspec.structs.replace(host, status=seen) if host.spec.controller else host
    return preview(Upgrade(Metadata("k0s"), msgspec.convert(spec, UpgradeSpec)), snapshot)


def test_the_order_is_the_one_that_the_run_takes():
    cluster = SimCluster("c1 c2 c3 w1 w2", c3=NEW)
    cluster.etcd_leader = "c1"

    found = previewed(cluster.settle(), version=NEW[1:])

    assert (found.order, found.done, found.notes) == (("c2", "c1", "w1", "w2"), ("c3",), ())
    assert tuple(cluster.apply(version=NEW).settle().restarts) == found.order


def test_directories_restart_nobody():
    found = previewed(SimCluster(), directories=[{"path": "/opt/a"}])

    assert (found.order, found.done, found.notes) == ((), ("c1", "w1", "w2"), ())


def test_a_missing_agent_blocks_the_run_and_the_order_is_still_given():
    cluster = SimCluster("c1")
    cluster.join("w1").agent_runs = False

    found = previewed(cluster.settle(), version=NEW, config={"spec": {"api": {"sans": ["a"]}}})

    assert found.notes == ("With one controller, the Kubernetes API is down while a controller restarts.",)
    assert [(each.code, each.host) for each in found.blockers] == [("NoAgent", "w1")]
    assert (found.order, found.blocked_after, found.least_seconds) == (("c1", "w1"), 0, None)


def test_a_paused_spec_is_forecast_as_if_resumed_and_a_pause_request_blocks():
    cluster = SimCluster()
    found = previewed(cluster, version=NEW, paused=True)
    assert (found.order, found.blockers, found.waits[0].code) == (("c1", "w1", "w2"), (), "Paused")

    cluster.apply(version=NEW, paused=True).settle().freeze().settle()

    assert [each.code for each in previewed(cluster, version=NEW).blockers] == ["Paused"]


def test_a_check_that_fails_for_this_version_blocks_an_edited_run_too():
    cluster = SimCluster()
    cluster["w2"].blocked = True
    cluster.apply(version=NEW, paused=True).settle()

    (blocker,) = previewed(cluster, version=NEW, directories=[{"path": "/opt/a"}]).blockers

    assert (blocker.host, blocker.reason) == ("w2", "disk: it is full")
    assert "w2 is Blocked now" in previewed(cluster, version=V134).notes[-1]


def test_in_mid_run_only_the_restarts_to_come_are_listed():
    cluster = SimCluster().apply(version=NEW, probation="60s").settle()
    assert cluster.restarts == ["c1"]

    found = previewed(cluster, version=NEW, probation="60s")

    assert (found.order, found.blockers) == (("w1", "w2"), ())


def test_the_watch_of_the_system_pods_is_time_and_no_blocker():
    cluster = SimCluster()
    snapshot = replace(cluster.snapshot(), system=SystemCluster().snapshot().system)

    found = preview(Upgrade(Metadata("k0s"), UpgradeSpec(NEW, probation="30s")), snapshot)

    assert (found.order, found.blockers, found.least_seconds) == (("c1", "w1", "w2"), (), 30 + 10 + 30)


def test_a_static_change_restarts_the_controllers_that_lack_it():
    change = {"api": {"sans": ["a"]}, "storage": {"kine": {"dataSource": "mysql://u:hunter2@db"}}}
    upgrade = Upgrade(Metadata("k0s"), msgspec.convert({"config": {"spec": change}}, UpgradeSpec))

    found = preview(upgrade, SimCluster("c1 c2 w1").snapshot(), {"c1": change})

    assert (found.order, found.api_outages, found.hops) == (("c2",), 1, ())
    assert found.config_diff == (
        FieldChange("spec.api.sans", "k0s.yaml", ("c2",), None, '["a"]'),
        FieldChange("spec.storage.kine.dataSource", "k0s.yaml", ("c2",), None, "(hidden)"),
    )
    assert "k0s.yaml was not read on c2" in found.notes[0]


def test_a_value_under_a_secret_key_is_hidden_however_deep_it_stands():
    chart = {"name": "app", "values": {"credentials": {"admin": "hunter2"}}}
    config = {"spec": {"extensions": {"helm": {"charts": [chart]}}}}
    upgrade = Upgrade(Metadata("k0s"), msgspec.convert({"config": config}, UpgradeSpec))

    found = preview(upgrade, SimCluster("c1").snapshot())

    assert found.config_diff and "hunter2" not in str(found)


def test_a_dynamic_change_is_compared_with_the_cluster_config_chart_by_chart():
    def helm(*charts):
        return {"extensions": {"helm": {"charts": list(charts)}}}

    cluster = SimCluster()
    cluster["c1"].facts = msgspec.structs.replace(cluster["c1"].facts, dynamic_config=True)
    current = Untyped(spec=helm({"name": "a", "version": "1.0.0"}, {"name": "b", "version": "1.0.0"}))
    spec = msgspec.convert({"config": {"spec": helm({"name": "b", "version": "1.1.0"})}}, UpgradeSpec)

    found = preview(
        Upgrade(Metadata("k0s"), spec), replace(cluster.settle().snapshot(), cluster_config=current)
    )

    field = "spec.extensions.helm.charts.b.version"
    assert found.config_diff == (FieldChange(field, "ClusterConfig", (), '"1.0.0"', '"1.1.0"'),)
    assert (found.order, found.blockers, [each.code for each in found.waits]) == ((), (), ["Chart"])


@pytest.mark.parametrize(
    ("options", "losing", "bare"),
    [
        ({}, ("shop/cache",), ("shop/bare",)),
        ({"force": True}, ("shop/bare", "shop/cache"), ()),
        ({"enabled": False}, (), ()),
    ],
)
def test_the_pods_that_lose_data_are_evicted_and_the_bare_ones_stay(options, losing, bare):
    cluster = SimCluster()
    for name, owner in (("cache", ("ReplicaSet", cluster.node("w1"))), ("bare", None)):
        body = pod("w1", name, owner)
        body["spec"]["volumes"] = [{"name": "scratch", "emptyDir": {}}]
        cluster.api.put(kinds.POD, name, body, "shop")

    found = previewed(cluster, version=NEW, drain=options)

    assert (found.losing_data, found.bare_pods) == (losing, bare)
    cluster.apply(version=NEW, drain=options).settle()
    assert tuple(sorted(f"shop/{each.name}" for each in cluster.landed if each.verb == "evict")) == losing


@pytest.mark.parametrize(
    ("spec", "said"),
    [
        ({"version": "v1.33.0+k0s.0"}, "downgrade"),
        (
            {
                "version": "v1.35.0+k0s.0",
                "binaries": [{"arch": "amd64", "url": "file:///k0s", "sha256": "a" * 64}],
            },
            "1.34",
        ),
        ({"version": "latest"}, "spec.version must be"),
        ({"version": NEW, "hosts": {"names": ["w9"]}}, "'w9' matches no host"),
    ],
)
def test_what_would_halt_the_run_is_bad_input(spec, said):
    with pytest.raises(BadInput, match=said):
        previewed(SimCluster(), **spec)


def test_an_earlier_abort_does_not_spoil_the_preview_of_an_edit():
    cluster = SimCluster().apply(version=NEW, paused=True).settle().request(abort=True).settle()

    assert previewed(cluster, version="v1.34.3+k0s.0").order == ("c1", "w1", "w2")


def test_every_host_takes_every_hop():
    stop = {"arch": "amd64", "url": "file:///k0s", "sha256": "a" * 64}
    cluster = SimCluster("c1 w1", version=V132)

    found = previewed(cluster, version=V134, binaries=[stop, stop | {"version": V133}])

    assert found.hops == (V133, V134)
    assert [(each.host, each.version) for each in found.restarts] == [
        ("c1", V133),
        ("w1", V133),
        ("c1", V134),
        ("w1", V134),
    ]
    assert (found.order, found.api_outages) == (("c1", "w1"), 2)


@pytest.mark.parametrize(("names", "outages"), [("c1 w1", 1), ("c1 c2 w1", 2), ("c1 c2 c3", 0)])
def test_the_api_is_lost_only_with_fewer_than_three_controllers(names, outages):
    assert previewed(SimCluster(names), version=NEW).api_outages == outages


@pytest.mark.parametrize(
    ("running", "etcd", "target", "points"),
    [
        (V133, "3.5.32", V134, (NoReturn("c3", V134, "3.5", "3.6"),)),
        (V133, "3.5.32", "v1.33.9+k0s.0", ()),
        # kine or an external etcd, and a build that has the newer etcd already.
        (V133, "", V134, ()),
        (V133, "3.6.1", V134, ()),
        ("v1.34.1+k0s.0", "3.5.32", V134, ()),
    ],
)
def test_the_point_of_no_return_is_the_last_controller_to_get_a_new_etcd(running, etcd, target, points):
    assert previewed(SimCluster("c1 c2 c3 w1", version=running), etcd, version=target).no_return == points


@pytest.mark.parametrize(
    ("min_available", "spec", "blocks"),
    [
        (2, {}, ("w1", "w2")),
        (2, {"hosts": {"names": ["w2"]}}, ("w2",)),
        (1, {}, ()),
        (2, {"drain": {"enabled": False}}, ()),
        (2, {"drain": {"disableEviction": True}}, ()),
    ],
)
def test_a_budget_is_named_only_if_it_would_block_a_drain(min_available, spec, blocks):
    cluster = SimCluster(c1=NEW)
    cluster.apps.deploy("web", ["w1", "w2"], min_available=min_available)
    (budget,) = cluster.settle().api.list(kinds.BUDGET).values()
    pods = tuple(
        each.key for node in blocks for each in cluster.apps.pods("web") if each.spec.node_name == node
    )

    found = previewed(cluster, version=NEW, **spec)

    assert found.blocking_budgets == ((Blocker(budget.key, blocks, pods),) if blocks else ())


def test_a_closed_window_is_given_with_its_next_opening():
    cluster = SimCluster()
    opens = (cluster.api.now + timedelta(hours=2)).replace(second=0, microsecond=0)
    window = {"start": f"{opens:%H:%M}", "end": f"{opens + timedelta(hours=1):%H:%M}"}

    assert previewed(cluster, version=NEW, windows=[window]).next_window == opens
    assert previewed(cluster, version=NEW).next_window is None


def test_k0sctl_is_told_of_hosts_that_it_would_upgrade_itself():
    changes = previewed(SimCluster(), version=NEW, hosts={"names": ["c1", "w1"]}).k0sctl

    assert f"spec.k0s.version to {NEW}" in changes[0] and "upgrade w2 too" in changes[1]
    assert previewed(SimCluster(), directories=[{"path": "/opt/a"}]).k0sctl == ()


def past(preparing, rolling, restarts, result="Complete", rollback=False):
    started = datetime(2025, 1, 1, tzinfo=UTC)
    ready = started + timedelta(seconds=preparing)
    ended = ready + timedelta(seconds=rolling)
    return Run(1, "", started, ready=ready, ended=ended, restarts=restarts, result=result, rollback=rollback)


@pytest.mark.parametrize(
    ("runs", "restarts", "expected"),
    [
        ([], 3, None),
        ([past(10, 200, 2)], 0, None),
        ([past(10, 200, 2)], 5, Estimate(510, 510, 510, 1)),
        ([past(0, 100, 1), past(0, 240, 2), past(0, 86400, 1)], 2, Estimate(240, 200, 172800, 3)),
        ([past(0, 9, 3, "Halted"), past(0, 9, 1, rollback=True), past(0, 9, 0), past(0, -9, 1)], 3, None),
    ],
)
def test_a_duration_comes_only_from_runs_that_made_their_restarts(runs, restarts, expected):
    assert estimate(runs, restarts) == expected
