"""The worker-config bridge, for releases in which only the leader writes worker config."""

import pytest

from agent.api import kinds
from agent.api.upgradekinds import UPGRADE
from agent.rollout.executor.bridge import COMPONENT_LABEL, ROLE_NAME
from tests.sim.cluster import SimCluster

FROM, UNFIXED = "v1.29.4+k0s.0", "v1.30.0+k0s.0"
NAMESPACE = "kube-system"


def lead(cluster, minor, profiles=("default", "gpu"), text="by"):
    """What an unfixed leader does: it writes its own minor's config, and prunes that of any other."""
    for name, config in cluster.api.list(kinds.CONFIG_MAP).items():
        if "k0s.k0sproject.io/stack" in config.metadata.labels and not name.endswith(minor):
            cluster.api.remove(kinds.CONFIG_MAP, name, NAMESPACE)
    for profile in profiles:
        labels = {"k0s.k0sproject.io/stack": "x", "k0s.k0sproject.io/worker-profile": profile}
        body = {
            "metadata": {"labels": labels | COMPONENT_LABEL},
            "data": {"text": f"{profile} {text} {minor}"},
        }
        cluster.api.put(kinds.CONFIG_MAP, f"worker-config-{profile}-{minor}", body, NAMESPACE)
    return cluster


def served(cluster, profile, minor):
    """What a kubelet could fetch through the bridge's rights."""
    name = f"worker-config-{profile}-{minor}"
    config, role = (
        cluster.api.get(*each, NAMESPACE) for each in ((kinds.CONFIG_MAP, name), (kinds.ROLE, ROLE_NAME))
    )
    bound = cluster.api.get(kinds.ROLE_BINDING, ROLE_NAME, NAMESPACE)
    return (
        config.data["text"] if config and role and bound and name in role.rules[0]["resourceNames"] else None
    )


def objects(cluster):
    every = (cluster.api.list(kind).values() for kind in (kinds.CONFIG_MAP, kinds.ROLE, kinds.ROLE_BINDING))
    return sorted(each.name for found in every for each in found if each.metadata.namespace == NAMESPACE)


@pytest.fixture
def cluster():
    return lead(SimCluster("b1 b2 w1", FROM), "1.29")


def test_the_target_s_config_exists_for_every_profile_before_the_first_restart(cluster):
    theirs = cluster.api.list(kinds.CONFIG_MAP)
    cluster.apply(version=UNFIXED).until(lambda: cluster.slots)

    assert [served(cluster, each, "1.30") for each in ("default", "gpu")] == [
        "default by 1.29",
        "gpu by 1.29",
    ]
    assert theirs.items() <= cluster.api.list(kinds.CONFIG_MAP).items()


def test_the_old_minor_s_config_is_restored_after_the_new_leader_prunes_it(cluster):
    cluster.apply(version=UNFIXED).until(lambda: cluster["b2"].switching)
    lead(cluster, "1.30").coordinate()

    assert [served(cluster, "gpu", minor) for minor in ("1.29", "1.30")] == ["gpu by 1.29", "gpu by 1.30"]


def test_the_copy_follows_a_change_that_k0s_makes(cluster):
    cluster.apply(version=UNFIXED, paused=True).settle()
    lead(cluster, "1.29", text="changed by").settle()
    lead(cluster, "1.30").settle()

    assert served(cluster, "default", "1.29") == "default changed by 1.29"


def test_the_last_host_can_still_go_back_while_it_is_on_probation(cluster):
    cluster.apply(version=UNFIXED, workers={"probation": "1m"}).settle()
    lead(cluster, "1.30").settle()

    assert (cluster["w1"].version, served(cluster, "default", "1.29")) == (UNFIXED, "default by 1.29")


def test_it_is_removed_only_once_k0s_s_own_config_is_enough(cluster):
    cluster.apply(version=UNFIXED).settle()
    assert (cluster.status.phase, served(cluster, "default", "1.30")) == ("Complete", "default by 1.29")

    lead(cluster, "1.30").settle()
    assert objects(cluster) == ["worker-config-default-1.30", "worker-config-gpu-1.30"]


def test_it_is_removed_after_an_abort(cluster):
    before = objects(cluster)
    cluster.apply(version=UNFIXED, paused=True).settle().request(abort=True).settle()

    assert objects(cluster) == before


def test_it_outlives_the_upgrade_while_minors_are_mixed(cluster):
    cluster.apply(version=UNFIXED, hosts={"names": ["b1", "b2"]}).settle().api.remove(UPGRADE, "k0s")
    lead(cluster, "1.30").settle()

    assert served(cluster, "default", "1.29") == "default by 1.29"


@pytest.mark.parametrize(
    ("old", "new"), [("v1.29.5+k0s.0", "v1.30.1+k0s.0"), (FROM, "v1.29.9+k0s.0")], ids=["fixed", "same-minor"]
)
def test_none_is_built_where_none_is_needed(old, new):
    cluster = lead(SimCluster("b1 w1", old), "1.29").apply(version=new).settle()

    assert cluster.status.phase == "Complete"
    assert [write.key for write in cluster.landed if write.namespace == NAMESPACE] == []
