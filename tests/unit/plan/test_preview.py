"""A preview says what the run then does."""

import pytest

from agent.api import kinds
from agent.api.errors import BadInput
from agent.plan.preview import preview
from tests.sim.cluster import NEW, Cluster


def previewed(cluster, **spec):
    hosts, nodes = (list(cluster.api.list(kind).values()) for kind in (kinds.HOST, kinds.NODE))
    return preview(cluster.apply(**spec).upgrade(), hosts, nodes)


def test_the_order_is_the_one_that_the_run_takes():
    cluster = Cluster("c1 c2 c3 w1 w2", c3=NEW)
    cluster.etcd_leader = "c1"

    found = previewed(cluster.settle(), version=NEW[1:])

    assert (found.order, found.done, found.notes) == (("c2", "c1", "w1", "w2"), ("c3",), ())
    assert tuple(cluster.settle().restarts) == found.order


def test_directories_restart_nobody():
    found = previewed(Cluster(), directories=[{"path": "/opt/a"}])

    assert (found.order, found.done, found.notes) == ((), ("c1", "w1", "w2"), ())


def test_it_notes_the_loss_of_the_api_a_config_change_and_a_missing_agent():
    cluster = Cluster("c1")
    cluster.join("w1").agent_runs = False

    found = previewed(cluster.settle(), version=NEW, config={"spec": {"api": {"sans": ["a"]}}})

    assert found.notes == (
        "With one controller, the Kubernetes API is down while a controller restarts.",
        "Each controller whose k0s.yaml the config change alters restarts too.",
        "w1 has no agent, so the run would wait.",
    )


@pytest.mark.parametrize(
    ("spec", "said"),
    [
        ({"version": "v1.33.0+k0s.0"}, "downgrade"),
        ({"version": "v1.35.0+k0s.0"}, "1.33 -> 1.34 -> 1.35"),
        ({"version": "latest"}, "spec.version must be"),
        ({"version": NEW, "hosts": {"names": ["w9"]}}, "'w9' matches no host"),
    ],
)
def test_what_would_halt_the_run_is_bad_input(spec, said):
    with pytest.raises(BadInput, match=said):
        previewed(Cluster(), **spec)


def test_an_earlier_abort_does_not_spoil_the_preview_of_an_edit():
    cluster = Cluster().apply(version=NEW, paused=True).settle().request(abort=True).settle()

    assert previewed(cluster, version="v1.34.3+k0s.0").order == ("c1", "w1", "w2")
