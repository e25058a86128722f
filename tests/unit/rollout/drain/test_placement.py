"""Which Nodes would take a pod's replacement."""

import json

import pytest

from agent.api import kinds
from agent.api.slots import CORDON_ANNOTATION
from agent.rollout.drain.pods import out_of_service, suits


def node(annotations=None, ready=True, **spec):
    metadata = {"name": "w1", "labels": {"pool": "a", "cores": "8"}, "annotations": annotations or {}}
    status = {"conditions": [{"type": "Ready", "status": str(ready)}]}
    return kinds.NODE.decode(json.dumps({"metadata": metadata, "spec": spec, "status": status}).encode())


def pod(**spec):
    return kinds.POD.decode(json.dumps({"metadata": {}, "spec": spec}).encode())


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

    assert suits(node(), pod(affinity={"nodeAffinity": required})) == fits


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
    assert suits(node(taints=[taint]), pod(tolerations=tolerations)) == fits


def tainted(name):
    return node(taints=[{"key": f"node.kubernetes.io/{name}", "effect": "NoSchedule"}])


@pytest.mark.parametrize(
    ("found", "in_turn", "said"),
    [
        (node(), False, None),
        (node(), True, "w1 is in its own turn"),
        (node(ready=False), False, "w1 is not Ready"),
        (node(unschedulable=True), False, "w1 is cordoned"),
        (node({CORDON_ANNOTATION: "true"}, unschedulable=True), False, None),
        (tainted("disk-pressure"), False, "w1 has the taint node.kubernetes.io/disk-pressure"),
        (tainted("unschedulable"), False, None),
    ],
)
def test_what_keeps_a_node_out_of_service(found, in_turn, said):
    assert out_of_service(found, pod(), in_turn) == said
