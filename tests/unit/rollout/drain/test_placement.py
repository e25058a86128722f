"""A pod that no Node would take back is not evicted."""

import json

import pytest

from agent.api import kinds
from agent.api.slots import CORDON_ANNOTATION
from agent.rollout.drain.placement import why_homeless
from tests.sim.cluster import NEW, Cluster
from tests.sim.pods import NAMESPACE, pod


def why(spec, annotations=None, **node_spec):
    metadata = {"name": "w1", "labels": {"pool": "a", "cores": "8"}, "annotations": annotations or {}}
    node = kinds.NODE.decode(json.dumps({"metadata": metadata, "spec": node_spec}).encode())
    return why_homeless(kinds.POD.decode(json.dumps({"metadata": {}, "spec": spec}).encode()), [node])


def term(key, operator, *values, part="matchExpressions"):
    return {part: [{"key": key, "operator": operator, "values": values}]}


@pytest.mark.parametrize(
    ("terms", "fits"),
    [
        ([term("pool", "In", "a", "b")], True),
        ([term("pool", "In", "b")], False),
        ([term("pool", "In", "b"), term("pool", "Exists")], True),
        ([term("zone", "NotIn", "x")], True),
        ([term("pool", "DoesNotExist")], False),
        ([term("cores", "Gt", "4")], True),
        ([term("cores", "Lt", "8")], False),
        ([term("pool", "Gt", "4")], False),
        ([term("metadata.name", "In", "w1", part="matchFields")], True),
        ([term("pool", "Exists") | term("metadata.name", "In", "w2", part="matchFields")], False),
        ([{}], False),
        ([term("pool", "OfALaterKubernetes")], True),
    ],
)
def test_node_affinity(terms, fits):
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}

    said = why({"affinity": {"nodeAffinity": required}})

    assert said == ("" if fits else "no Node matches its node affinity")


GPU = {"key": "gpu", "value": "big", "effect": "NoSchedule"}


@pytest.mark.parametrize(
    ("taint", "tolerations", "fits"),
    [
        (GPU, [], False),
        (GPU, [GPU], True),
        (GPU, [GPU | {"value": "small"}], False),
        (GPU, [GPU | {"effect": "NoExecute"}], False),
        (GPU, [{"operator": "Exists"}], True),
        (GPU | {"effect": "PreferNoSchedule"}, [], True),
        (GPU | {"key": "node.kubernetes.io/unschedulable"}, [], True),
    ],
)
def test_taints(taint, tolerations, fits):
    said = why({"tolerations": tolerations}, taints=[taint])

    assert said.endswith("by the taint gpu:NoSchedule") != fits and bool(said) != fits


def test_only_the_runs_own_cordon_will_be_lifted():
    assert why({}, {CORDON_ANNOTATION: "true"}, unschedulable=True) == ""
    assert why({}, unschedulable=True).endswith("someone else's cordon of w1")


def draining(ready=True):
    cluster = Cluster(c1=NEW)
    cluster.api.put(kinds.STATEFUL_SET, "owner", {}, NAMESPACE)
    owner = ("Job", cluster.api.get(kinds.STATEFUL_SET, "owner", NAMESPACE))
    for name, selector in (("db", {"pool": "gone"}), ("web", {})):
        body = pod("w1", name, owner, ready)
        body["spec"]["nodeSelector"] = selector
        cluster.api.put(kinds.POD, name, body, NAMESPACE)
    return cluster.apply(version=NEW, hosts={"names": ["w1"]}).settle()


def test_nothing_is_evicted_and_the_wait_and_the_halt_say_why():
    cluster = draining()
    said = f"{NAMESPACE}/db (no Node matches its node selector pool=gone) could not come back"

    assert [said in wait.reason for wait in cluster.status.waits] == [True]
    assert said in cluster.wait(3600).status.message
    assert (cluster.status.phase, cluster.restarts, cluster.at_rest) == ("Halted", [], True)
    assert not [write for write in cluster.landed if write.kind is kinds.POD]


def test_the_drain_goes_on_once_a_node_matches():
    cluster = draining()
    cluster.api.put(kinds.NODE, "w1", {"metadata": {"labels": {"pool": "gone"}}})

    assert cluster.settle().status.phase == "Complete"


def test_a_pod_that_was_broken_already_holds_nothing():
    assert draining(ready=False).status.phase == "Complete"
