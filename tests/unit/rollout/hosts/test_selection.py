"""Which hosts an Upgrade means."""

import pytest
from msgspec.structs import replace

from agent.api import kinds
from tests.sim.cluster import NEW, SimCluster


@pytest.fixture
def cluster():
    cluster = SimCluster("c1 w1 w2", NEW)
    cluster["c1"].facts = replace(cluster["c1"].facts, aliases=("Control-A", "10.0.0.1"))
    cluster["w1"].facts = replace(cluster["w1"].facts, hostname="Alpha.example")
    addresses = [{"type": "InternalIP", "address": each} for each in ("10.0.0.11", "fd00::a", "172.17.0.1")]
    node = {
        "metadata": {"annotations": {"cluster.x-k8s.io/machine": "md-0-abcde"}, "labels": {"pool": "a"}},
        "spec": {"providerID": "aws:///eu-west-1a/i-0ABC"},
        "status": {"addresses": addresses},
    }
    cluster.api.put(kinds.NODE, "w1", node)
    cluster.api.put(kinds.NODE, "w2", {"status": {"addresses": addresses[2:]}})
    return cluster.settle()


@pytest.mark.parametrize(
    ("name", "host"),
    [
        ("w1", "w1"),
        ("W1", "w1"),
        ("alpha.EXAMPLE", "w1"),
        ("md-0-abcde", "w1"),
        ("aws:///eu-west-1a/i-0abc", "w1"),
        ("10.0.0.11", "w1"),
        ("FD00::A", "w1"),
        ("control-a", "c1"),
        ("10.0.0.1", "c1"),
    ],
)
def test_a_host_answers_to_each_of_its_names_in_any_case(cluster, name, host):
    cluster.apply(version=NEW, hosts={"names": [name]}).settle()

    assert (cluster.status.phase, cluster.status.run.hosts) == ("Complete", (host,))


def expression(operator, *values):
    return {"selector": {"matchExpressions": [{"key": "pool", "operator": operator, "values": values}]}}


@pytest.mark.parametrize(
    ("hosts", "selected"),
    [
        (None, "c1 w1 w2"),
        ({"selector": {}}, "c1 w1 w2"),
        ({"names": ["w1", "md-0-abcde"]}, "w1"),
        ({"selector": {"matchLabels": {"pool": "a"}}}, "w1"),
        ({"selector": {"matchLabels": {"k0s-agent.dev/role": "controller"}}}, "c1"),
        ({"names": ["c1"], "selector": {"matchLabels": {"pool": "a"}}}, "c1 w1"),
        (expression("In", "a", "b"), "w1"),
        (expression("NotIn", "a"), "c1 w2"),
        (expression("Exists"), "w1"),
        (expression("DoesNotExist"), "c1 w2"),
    ],
)
def test_names_and_selector_add_up(cluster, hosts, selected):
    cluster.apply(version=NEW, hosts=hosts).settle()

    assert cluster.status.run.hosts == tuple(selected.split())


@pytest.mark.parametrize(
    ("hosts", "said"),
    [
        (
            {"names": ["w2", "alpha.exmple"]},
            "'alpha.exmple' matches no host. The closest names: alpha.example,",
        ),
        ({"names": ["172.17.0.1"]}, "'172.17.0.1' matches w1 and w2"),
        ({"selector": {"matchLabels": {"pool": "z"}}}, "selects no host"),
    ],
)
def test_a_name_for_no_host_or_for_two_halts_before_anything_is_handed_out(cluster, hosts, said):
    cluster.apply(version=NEW, hosts=hosts, directories=[{"path": "/opt/a"}]).settle()

    assert cluster.status.phase == "Halted"
    assert said in cluster.status.message
    assert [cluster.host(name).metadata.generation for name in ("w1", "w2")] == [2, 2]
    assert (cluster.host("w2").spec.step, cluster.host("w2").spec.directories) == (None, ())


def test_of_thousands_of_unknown_names_only_the_first_are_explained(cluster):
    cluster.apply(version=NEW, hosts={"names": [f"gone-{number}" for number in range(5000)]}).settle()

    assert (cluster.status.phase, cluster.status.message.count("matches no host")) == ("Halted", 5)


def test_a_node_cannot_label_itself_a_controller(cluster):
    cluster.label("w1", {"k0s-agent.dev/role": "controller"})
    cluster.apply(version=NEW, hosts={"selector": {"matchLabels": {"k0s-agent.dev/role": "controller"}}})

    assert cluster.settle().status.run.hosts == ("c1",)
