"""Every Node has the system images before the first restart, and pins are named."""

import pytest

from agent.api import kinds
from agent.k0s.system import image_pins, unused_images
from agent.rollout.forecast.preview import preview
from tests.sim.cluster import NEW, OLD
from tests.sim.system import SystemCluster, image
from tests.unit.rollout.run.test_routes import binaries


def lacking(host, version=NEW, names="c1 w1 w2", start=OLD):
    cluster = SystemCluster(names, start)
    cluster.unpullable = {host: [image(version)]}
    return cluster


def test_a_missing_image_holds_the_first_restart_and_is_named():
    cluster = lacking("w2").apply(version=NEW).settle()
    assert (cluster.status.phase, cluster.restarts) == ("Preparing", [])
    assert cluster.status.message == f"w2: lacks the image {image(NEW)}: not found"

    cluster.unpullable = {}
    assert cluster.pass_time(20).status.phase == "Complete"
    assert cluster.host("w2").spec.images is None


def test_a_node_that_the_run_does_not_select_needs_them_too():
    cluster = lacking("w2").apply(version=NEW, hosts={"names": ["c1"]}).settle()

    assert (cluster.waits, cluster.restarts) == ([("Images", "w2")], [])


def test_a_node_that_is_down_and_not_selected_is_named_and_holds_nothing():
    cluster = lacking("w2")
    cluster["w2"].stop_k0s()
    cluster.apply(version=NEW, hosts={"names": ["c1"]}).settle()

    assert cluster.restarts == ["c1"]
    assert any("not checked on w2" in each for each in cluster.status.warnings)


def test_the_images_of_every_stop_count():
    start = "v1.32.8+k0s.0"
    cluster = lacking("w1", OLD, start=start)
    cluster.apply(version=NEW, binaries=binaries([OLD])).settle()

    assert (cluster.waits, cluster.restarts) == ([("Images", "w1")], [])
    assert cluster.host("w1").spec.images.names == (image(OLD), image(NEW))


def test_a_pure_controller_is_asked_for_none():
    cluster = lacking("c1").apply(version=NEW).settle()

    assert (cluster.restarts, cluster.host("c1").spec.images) == (["c1"], None)


def test_the_spec_can_waive_it_in_the_same_run_and_the_image_stays_named():
    cluster = lacking("w2").apply(version=NEW).settle().apply(allowMissingImages=True).settle()

    assert (cluster.status.run.id, cluster.restarts) == (1, ["c1"])
    assert f"{image(NEW)} is missing on w2." in cluster.status.warnings


def test_a_release_whose_images_cannot_be_listed_holds_the_run():
    cluster = SystemCluster()
    cluster.list_problem = "it failed"
    cluster.apply(version=NEW).settle()

    assert (cluster.status.message, cluster.restarts) == (
        "c1: cannot list the release's system images: it failed",
        [],
    )


@pytest.mark.parametrize(
    ("older", "said"), [("w2", "not checked on w2"), ("c1", "no controller's agent can list")]
)
def test_an_agent_that_knows_nothing_of_images_is_named_and_holds_nothing(older, said):
    cluster = lacking("w2")
    cluster.older_agents = {older}
    cluster.apply(version=NEW).settle().pass_time(20)

    assert cluster.status.phase == "Complete"
    assert any(said in each for each in cluster.status.warnings)


@pytest.mark.parametrize(
    ("pinned", "skewed"), [("v1.26.2", True), ("v1.31.0", False), ("v1.35.0", True), ("edge", False)]
)
def test_a_pin_is_named_in_the_status_and_the_forecast_with_its_skew(pinned, skewed):
    cluster = SystemCluster()
    cluster.pins = {"c1": {"images.kubeproxy.version": pinned}}
    cluster.apply(version=NEW, paused=True).settle()

    for said in (cluster.status.warnings, preview(cluster.upgrade(), cluster.snapshot()).notes):
        (warning,) = (each for each in said if "pinned" in each)
        assert f"images.kubeproxy.version is pinned to {pinned} in k0s.yaml on c1" in warning
        assert ("skew policy" in warning) is skewed


def test_a_pinned_kube_proxy_that_would_fall_too_far_behind_holds_the_controllers():
    cluster = SystemCluster()
    cluster.pins = {"c1": {"images.kubeproxy.version": "v1.30.2"}}
    assert (cluster.apply(version=NEW).settle().waits, cluster.restarts) == ([("VersionSkew", "c1")], [])

    cluster.pins = {"c1": {"images.kubeproxy.version": "v1.31.0"}}
    assert cluster.settle().pass_time(20).status.phase == "Complete"


def test_a_pin_in_the_cluster_config_of_a_hosted_control_plane_is_named():
    cluster = SystemCluster("w1")
    cluster.api.put(
        kinds.CLUSTER_CONFIG, "k0s", {"spec": {"images": {"coredns": {"version": "1.9"}}}}, "kube-system"
    )
    cluster.apply(version=NEW, paused=True).settle()

    assert any(
        "images.coredns.version is pinned to 1.9 in the ClusterConfig" in each
        for each in cluster.status.warnings
    )


def test_only_a_version_is_a_pin():
    spec = {
        "images": {
            "repository": "mirror.example",
            "pause": {"image": "p"},
            "calico": {"node": {"version": 3.1}},
        }
    }

    assert image_pins(spec) == {"images.calico.node.version": "3.1"}
    assert image_pins({"images": None, "network": "x"}) == {}


@pytest.mark.parametrize(
    ("spec", "disabled", "words"),
    [
        ({}, "", "calico"),
        ({"network": {"provider": "calico"}}, "", "kuberouter"),
        (
            {"network": {"provider": "custom", "kubeProxy": {"disabled": True}}},
            "",
            "calico kubeproxy kuberouter",
        ),
        ({}, "network-provider kube-proxy helm", "calico kubeproxy kuberouter"),
        ({}, "coredns konnectivity-server metrics-server", "calico coredns konnectivity metricsserver"),
    ],
)
def test_the_images_of_components_that_do_not_run_do_not_count(spec, disabled, words):
    assert {field.split(".")[1] for field in unused_images(spec, set(disabled.split()))} == set(words.split())
