"""Directories, and the label that says that a Node has them."""

import pytest

from agent.api import kinds
from agent.api.upgradekinds import UPGRADE
from agent.host.state import tasks
from tests.sim import machine
from tests.sim.children import result_of
from tests.sim.cluster import NEW, SimCluster

ONE, TWO = [{"path": "/opt/a"}], [{"path": "/opt/a"}, {"path": "/opt/b"}]
POOL = {"selector": {"matchLabels": {"pool": "a"}}}


@pytest.fixture
def cluster():
    return SimCluster()


def labelled(cluster, upgrade="k0s"):
    nodes = cluster.api.list(kinds.NODE).values()
    return [node.name for node in nodes if node.metadata.labels.get(f"prepared.k0s-agent.dev/{upgrade}")]


def paths(cluster, name):
    return [each.path for held in cluster.host(name).spec.directories for each in held.directories]


def test_directories_alone_restart_nothing(cluster):
    cluster.apply(directories=ONE).settle()

    assert (cluster.status.phase, cluster.status.message) == ("Complete", "the change is in place on 3 hosts")
    assert (cluster.restarts, labelled(cluster), paths(cluster, "c1")) == ([], ["w1", "w2"], ["/opt/a"])


def test_the_label_follows_what_the_host_sees(cluster):
    cluster["w1"].lacks_directories = True
    cluster.apply(directories=ONE).settle()
    assert (labelled(cluster), cluster.waits) == (["w2"], [("Directories", "w1")])

    cluster["w1"].lacks_directories = False
    assert labelled(cluster.settle()) == ["w1", "w2"]

    cluster["w2"].lacks_directories = True
    assert (labelled(cluster.settle()), cluster.status.drift) == (["w1"], ("w2",))


def test_the_label_never_blinks_while_the_list_changes(cluster):
    cluster.apply(directories=ONE).settle()
    before = cluster.node("w1")
    cluster.apply(directories=TWO).settle()

    assert (paths(cluster, "w1"), cluster.node("w1")) == (["/opt/a", "/opt/b"], before)


def test_a_host_that_joins_later_gets_them(cluster):
    cluster.apply(directories=ONE).settle().join("w3")

    assert (labelled(cluster.settle()), cluster.status.run.id) == (["w1", "w2", "w3"], 1)


def test_each_upgrade_keeps_its_own_and_takes_them_along_when_deleted(cluster):
    cluster.apply(directories=ONE).apply("other", directories=TWO[1:], hosts={"names": ["w1"]}).settle()
    assert (paths(cluster, "w1"), labelled(cluster, "other")) == (["/opt/a", "/opt/b"], ["w1"])

    cluster.api.remove(UPGRADE, "k0s")
    cluster.settle()
    assert (paths(cluster, "w1"), labelled(cluster), labelled(cluster, "other")) == (["/opt/b"], [], ["w1"])


@pytest.mark.parametrize(
    "fault", [{"version": "v1.30.0+k0s.0"}, {"version": "1"}, {"hosts": {"names": ["x"]}}]
)
def test_an_edit_with_a_fault_in_it_leaves_the_hosts_as_they_were(cluster, fault):
    cluster.apply(directories=ONE).settle().apply(directories=TWO, **fault).settle()

    assert cluster.status.phase == "Halted"
    assert (paths(cluster, "w1"), labelled(cluster)) == (["/opt/a"], ["w1", "w2"])


def test_a_host_that_the_selector_drops_mid_run_is_finished_and_then_let_go():
    cluster = SimCluster(c1=NEW)
    for name in ("w1", "w2"):
        cluster.label(name, {"pool": "a"})
    cluster.apply(version=NEW, directories=ONE, hosts=POOL).until(lambda: cluster["w1"].switching)
    cluster.label("w2", {"pool": None})
    cluster.settle()

    assert (cluster.status.phase, cluster.restarts, labelled(cluster)) == ("Complete", ["w1", "w2"], ["w1"])


def test_a_selector_on_the_prepared_label_itself_comes_to_rest(cluster):
    unprepared = {"key": "prepared.k0s-agent.dev/k0s", "operator": "DoesNotExist"}
    cluster.apply(directories=ONE, hosts={"selector": {"matchExpressions": [unprepared]}}).settle()

    assert cluster.status.phase in ("Complete", "Halted")


def test_a_host_whose_hooks_still_run_is_not_called_silent(cluster, monkeypatch):
    def slow_on_w1(host, task):
        return (
            None if host.name == "w1" and isinstance(task, tasks.CreateDirectories) else result_of(host, task)
        )

    monkeypatch.setattr(machine, "result_of", slow_on_w1)
    cluster["w1"].lacks_directories = True
    cluster.apply(version=NEW, directories=ONE).settle()

    assert (cluster.waits, cluster.restarts) == ([("Hook", "w1")], [])
