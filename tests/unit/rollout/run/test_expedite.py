"""`agentctl upgrade` under spec.follow, and --now, played on the simulated cluster."""

import secrets

import msgspec
import pytest

from agent.api.requests import ALL_HOSTS, EXPEDITE_ANNOTATION, Expedite
from agent.api.upgradekinds import UPGRADE
from agent.k0s.version import RELEASE_LIST
from agent.rollout.intent.follow import lists_to_read
from tests.sim.cluster import SimCluster
from tests.unit.rollout.run.test_following import HOUR, NEXT_MINOR, A, B, C, D, following, read, runs

# The simulation begins at midnight on Tuesday.
SATURDAYS = [{"days": ["Sat"], "start": "01:00", "end": "05:00"}]


def ask(cluster, release=None, now=False):
    generation = cluster.upgrade().metadata.generation
    request = Expedite(secrets.token_hex(6), cluster.api.now, "ada", generation, release, now)
    annotations = {EXPEDITE_ANNOTATION: msgspec.json.encode(request).decode()}
    cluster.api.put(UPGRADE, "k0s", {"metadata": {"annotations": annotations}})
    return cluster


def production():
    return following(A, soak="168h").apply(windows=SATURDAYS).settle().wait(60)


def test_a_release_is_taken_from_a_fresh_list_with_no_soak_and_following_goes_on():
    cluster = following(A, soak="2h").wait(60)
    spec = cluster.upgrade().spec

    ask(cluster, "1.33").settle()
    assert cluster.status.expedited is None
    assert lists_to_read(cluster.snapshot())[RELEASE_LIST][1] == cluster.api.now

    read(cluster, A, B, C, "v1.33.9-rc.1+k0s.0", NEXT_MINOR)
    assert (runs(cluster), cluster.upgrade().spec, cluster.status.run.asked_by) == ({C}, spec, "ada")
    assert runs(read(cluster, C, D)) == {C}
    assert runs(read(cluster.wait(2 * HOUR), C, D)) == {D}


def test_the_named_release_goes_before_a_newer_one_whose_soak_is_over():
    cluster = read(following(A, soak="1h"), A, B, C).wait(2 * HOUR)

    read(ask(cluster, "1.33.5"), A, B, C)

    assert [run.version for run in (cluster.status.run, *cluster.status.history)] == [C, B, A]


def test_without_now_the_windows_hold_and_with_it_only_one_run_ignores_them():
    cluster = read(ask(production(), B), A, B)
    assert (runs(cluster), cluster.waits) == ({A}, [("Window", "")])

    read(ask(cluster, B, now=True), A, B)
    assert (runs(cluster), cluster.status.phase) == ({B}, "Complete")

    read(cluster.apply(follow={"soak": "0s"}), B, C)
    assert (runs(cluster), cluster.waits) == ({B}, [("Window", "")])


def test_a_freeze_holds_a_run_that_ignores_windows_and_the_request_outlasts_it():
    cluster = production()
    cluster.freeze()
    read(ask(cluster, B, now=True), A, B)
    cluster.api.put(UPGRADE, "k0s", {"metadata": {"annotations": None}})
    assert (runs(cluster.wait(HOUR)), cluster.status.phase) == ({A}, "Paused")

    cluster.thaw()
    assert runs(cluster.settle()) == {B}


def test_an_edit_ends_now_for_good_and_a_retry_does_not_inherit_it():
    cluster = SimCluster("c1 w1", A).apply(version=B, windows=SATURDAYS, paused=True).settle()
    ask(cluster, now=True).settle()
    cluster.apply(version=C).settle().apply(version=B, paused=False).settle()
    assert (runs(cluster), cluster.waits) == ({A}, [("Window", "")])

    ask(cluster.apply(paused=True), now=True).settle().request(abort=True).settle()
    cluster.apply(paused=False).request(retry=True).settle()
    assert (runs(cluster), cluster.waits) == ({A}, [("Window", "")])

    assert runs(ask(cluster, now=True).settle()) == {B}


def test_now_does_not_hurry_a_run_that_only_reboots():
    cluster = SimCluster("c1 w1", A).apply(
        version=A, windows=SATURDAYS, reboot={"after": "2030-01-01T01:00:00Z"}
    )
    cluster.settle().wait(2 * HOUR)

    ask(cluster, now=True).settle()

    assert (cluster.restarts, cluster.status.expedited.run) == ([], None)


@pytest.mark.parametrize(
    ("wanted", "problem", "said"),
    [
        ("1.34", "", "keeps the cluster on 1.33"),
        ("1.33.9", "", f"names no final release 1.33.9: its newest of 1.33 is {C}"),
        (A, "", f"{A} is older than {B}"),
        (C, "it answered 503", "cannot be used: it answered 503"),
    ],
)
def test_a_refusal_is_final(wanted, problem, said):
    cluster = following(B).apply(follow={"soak": "168h"})
    read(ask(cluster, wanted, now=True), A, B, C, NEXT_MINOR, problem=problem)
    assert said in cluster.status.expedited.refusal

    read(cluster, A, B, C, "v1.33.9+k0s.0", NEXT_MINOR)
    assert (runs(cluster), cluster.status.run.id) == ({B}, 1)


def test_a_request_is_void_if_it_is_old_or_the_spec_has_changed():
    cluster = ask(production(), B, now=True).wait(301)
    assert (runs(read(cluster, A, B)), cluster.status.expedited) == ({A}, None)

    read(ask(cluster, B, now=True).apply(healthTimeout="9m"), A, B)
    assert runs(cluster) == {A} and "changed meanwhile" in cluster.status.expedited.refusal


def test_a_taken_release_is_still_dropped_if_it_is_withdrawn_before_the_first_restart():
    cluster = read(ask(production(), B), A, B)

    read(cluster.wait(60), A).wait(7 * 24 * HOUR)

    assert (runs(cluster), cluster.restarts) == ({A}, [])


def test_a_rollback_goes_first_and_afterwards_only_a_newer_release_goes_forward():
    cluster = following(B).apply(follow={"soak": "168h"}).settle()
    read(ask(cluster.request(rollback=ALL_HOSTS), C), B, C)
    assert runs(cluster) == {A} and "rollback is under way" in cluster.status.expedited.refusal

    assert runs(read(ask(cluster, B), B, C)) == {A}
    assert runs(read(ask(cluster, C), B, C)) == {C}
