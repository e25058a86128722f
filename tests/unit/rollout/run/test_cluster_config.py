"""`spec.config`, under static and under dynamic config."""

import hashlib

import pytest
from msgspec.structs import replace

from agent.api import kinds
from tests.sim.cluster import SimCluster

NAMESPACE = "kube-system"
KEY = "ClusterConfig kube-system/k0s"
WEB = {"name": "web", "chartname": "repo/web", "version": "1.0.0"}
STORED = {
    "network": {"provider": "calico", "kubeProxy": {"mode": "iptables", "disabled": False}},
    "extensions": {"helm": {"charts": [{"name": "db", "version": "2.0.0"}, WEB]}},
}
IPVS = {"network": {"kubeProxy": {"mode": "ipvs"}}}
SANS = {"api": {"sans": ["k0s.example"]}}


@pytest.fixture
def cluster():
    cluster = SimCluster("c1 c2 w1")
    for name in ("c1", "c2"):
        cluster[name].facts = replace(cluster[name].facts, dynamic_config=True)
    cluster.api.put(kinds.CLUSTER_CONFIG, "k0s", {"spec": STORED}, NAMESPACE)
    return cluster.settle()


def sent(cluster):
    return [write.body["spec"] for write in cluster.landed if write.key == KEY]


def test_static_config_restarts_the_controllers_and_no_worker():
    cluster = SimCluster("c1 c2 w1").apply(config={"spec": IPVS}).settle()

    assert (cluster.status.phase, cluster.restarts, sent(cluster)) == ("Complete", ["c1", "c2"], [])
    assert cluster["c1"].runs[1] == IPVS


def test_a_change_to_the_file_needs_a_controller_in_the_run(cluster):
    cluster.apply(config={"spec": SANS}, hosts={"names": ["w1"]}).settle()

    assert cluster.status.phase == "Halted"
    assert "the run has no controller" in cluster.status.message


def test_only_the_named_cluster_wide_fields_that_differ_are_sent(cluster):
    change = {"network": {"kubeProxy": {"mode": "ipvs", "disabled": False}}} | SANS
    cluster.apply(config={"spec": change}).settle()

    assert (cluster.status.phase, sent(cluster)) == ("Complete", [IPVS])


@pytest.mark.parametrize("hold", ["paused", "unready"])
def test_nothing_is_sent_while_the_run_is_held(cluster, hold):
    cluster["c2"].agent_runs = hold != "unready"
    cluster.apply(config={"spec": IPVS}, paused=hold == "paused").settle()

    assert (cluster.status.phase, sent(cluster)) == ("Paused" if hold == "paused" else "Preparing", [])


@pytest.mark.parametrize(
    ("manager", "field", "force", "phase"),
    [
        ("argocd", "mode", False, "Halted"),
        ("argocd", "mode", True, "Complete"),
        ("argocd", "disabled", False, "Complete"),
        ("k0s", "mode", False, "Complete"),
        ("kubectl-edit", "mode", False, "Complete"),
    ],
)
def test_a_field_that_another_manager_declares_is_changed_only_by_force(
    cluster, manager, field, force, phase
):
    fields = {"f:spec": {"f:network": {"f:kubeProxy": {f"f:{field}": {}}}}}
    metadata = {"managedFields": [{"manager": manager, "operation": "Update", "fieldsV1": fields}]}
    cluster.api.put(kinds.CLUSTER_CONFIG, "k0s", {"metadata": metadata}, NAMESPACE)
    cluster.apply(config={"spec": IPVS, "force": force}).settle()

    assert (cluster.status.phase, sent(cluster)) == (phase, [IPVS] * (phase == "Complete"))
    assert ("spec.network.kubeProxy.mode" in cluster.status.message) == (phase == "Halted")


@pytest.mark.parametrize(("status", "phase"), [(400, "Halted"), (422, "Halted"), (503, "Rolling")])
def test_a_change_that_the_server_calls_invalid_halts_and_any_other_refusal_waits(cluster, status, phase):
    cluster.api.refuses[KEY] = status
    cluster.apply(config={"spec": IPVS}).settle()

    assert cluster.status.phase == phase
    assert f"refused with {status}" in f"{cluster.status.message} {cluster.status.waits}"


def test_a_change_that_does_not_stick_stalls(cluster):
    cluster.api.mutates[KEY] = {"spec": STORED}
    cluster.apply(config={"spec": IPVS}).settle().wait(600)

    assert (cluster.waits, cluster.holding) == ([("Config", "")], {"Stalled"})


def test_a_missing_cluster_config_is_waited_for(cluster):
    cluster.api.remove(kinds.CLUSTER_CONFIG, "k0s", NAMESPACE)
    cluster.apply(config={"spec": IPVS}).settle()

    assert cluster.status.message == "there is no ClusterConfig kube-system/k0s"


CHANGED = {"releaseName": "web", "version": "1.1.0", "values": "a: 1\n"}
APPLIED = {"version": "1.1.0", "valuesHash": hashlib.sha256(b"weba: 1\n").hexdigest()}


@pytest.mark.parametrize(
    ("spec", "status", "message"),
    [
        (None, None, "chart web has no Chart object yet"),
        (CHANGED | {"version": "1.0.0"}, APPLIED, "chart web has not been given the change by k0s yet"),
        (CHANGED | {"values": "a: 2"}, APPLIED, "chart web has not been given the change by k0s yet"),
        (CHANGED, APPLIED | {"error": "no such repo"}, "chart web reports an error: no such repo"),
        (CHANGED, APPLIED | {"version": "1.0.0"}, "chart web reports version 1.0.0, not 1.1.0"),
        (CHANGED, APPLIED | {"valuesHash": "old"}, "chart web has not applied its values yet"),
        (CHANGED, APPLIED | {"version": "v1.1.0"}, "the change is in place on 2 hosts"),
    ],
)
def test_a_chart_merges_by_name_and_is_done_when_it_is_seen_installed(cluster, spec, status, message):
    if spec:
        cluster.api.put(kinds.CHART, "k0s-addon-chart-web", {"spec": spec, "status": status}, NAMESPACE)
    change = {"name": "web", "version": "1.1.0", "values": "a: 1\n"}
    cluster.apply(config={"spec": {"extensions": {"helm": {"charts": [change]}}}}).settle()

    assert cluster.status.message == message
    assert sent(cluster) == [
        {"extensions": {"helm": {"charts": [{"name": "db", "version": "2.0.0"}, WEB | change]}}}
    ]
