"""A host is told which list chose its binary, so that it can refuse a list that anyone could have altered."""

import pytest

from agent.api.upgrade import Binary, Release
from agent.rollout.cluster.snapshot import Listing
from tests.sim.cluster import SimCluster

RUNNING, FORGED = "v1.33.4+k0s.0", "v1.33.99+k0s.0"
PLAIN, SECURE = "http://m.example/index.yaml", "https://m.example/index.yaml"


def follow(cluster, url, version, **more):
    cluster.apply(follow={"minor": "1.33", "soak": "0s", "url": url}, **more)
    release = Release(version, (Binary("amd64", "https://m.example/k0s", "a" * 64),))
    cluster.listings = {url: Listing(cluster.api.now, (release,))}
    return cluster.settle()


@pytest.mark.parametrize(("address", "needs_check"), [(PLAIN, True), (SECURE, False)])
def test_a_step_names_its_list_without_the_login_and_an_agent_that_cannot_check_it_must_refuse(
    address, needs_check
):
    url = f"{address.replace('//', '//me:hunter2@')}?token=hunter2"

    step = follow(SimCluster("c1 w1", RUNNING), url, FORGED, restartOnly=[]).host("w1").spec.step

    assert (step.release_list, "release-list" in step.needs) == (address, needs_check)


def test_a_release_from_a_plain_http_list_is_not_passed_off_as_one_from_the_https_list_that_replaces_it():
    cluster = follow(SimCluster("c1 w1", RUNNING), PLAIN, FORGED)
    assert cluster.status.phase == "Halted"

    follow(cluster, SECURE, RUNNING, retry="1")

    steps = filter(None, (cluster.host(name).spec.step for name in ("c1", "w1")))
    assert (FORGED, SECURE) not in {(step.version, step.release_list) for step in steps}
