"""What a cluster proves, and what spec.follow.provenBy makes of that in another, played on simulated clusters."""

import hashlib
from datetime import timedelta

import msgspec
import pytest

from agent.api.proven import Proven, ProvenRelease
from agent.api.upgrade import Binary, Release
from agent.api.upgradekinds import UPGRADE
from agent.rollout.cluster.snapshot import ProofReading
from agent.rollout.forecast.preview import preview
from agent.rollout.intent.completions import proven_by
from agent.rollout.intent.follow import MOST_CANDIDATES, proofs_to_read
from tests.sim.cluster import SimCluster
from tests.unit.rollout.run.test_expedite import SATURDAYS, ask
from tests.unit.rollout.run.test_following import HOUR, NEXT_MINOR, A, B, C, following, read, runs

ADDRESS = "https://staging.example:9853/proven"
URL = ADDRESS.replace("//", "//me:hunter2@")
OTHER_BUILD = "f" * 64
DAY = 24 * HOUR


def checksum(version):
    """That of the binary which a simulated host stages."""
    return hashlib.sha256(version.encode()).hexdigest()


def indexed(version, sha256=None):
    binary = Binary("amd64", f"https://mirror.example/k0s-{version}", sha256 or checksum(version))
    return Release(version, (binary,))


def pinned(version, sha256=None):
    return {"version": version, "binaries": msgspec.to_builtins(list(indexed(version, sha256).binaries))}


def staging(*versions):
    cluster = SimCluster("c1 w1", A)
    for version in versions:
        cluster.apply(version=version).settle().wait(HOUR)
    return cluster


def proven(cluster):
    return {each.version: each.sha256 for each in proven_by(cluster.snapshot()).releases}


def test_a_release_is_proven_once_its_run_is_complete_and_outlives_its_upgrade():
    cluster = staging().apply(version=B)
    cluster.until(lambda: cluster["c1"].version == B)
    assert proven(cluster) == {}

    ended = cluster.settle().status.run.ended
    cluster.api.remove(UPGRADE, "k0s")
    cluster.wait(DAY).apply("again", version=B).settle()

    release = ProvenRelease(B, ended, {"amd64": checksum(B)})
    assert proven_by(cluster.snapshot()) == Proven(1, cluster.api.now, (release,))


@pytest.mark.parametrize(
    "go_back",
    [
        lambda cluster: cluster.request(rollback="*"),
        lambda cluster: cluster.request(rollback="w1"),
        lambda cluster: cluster.apply(version=B),
        lambda cluster: cluster["w1"].roll_back_by_hand(),
        lambda cluster: (cluster.api.remove(UPGRADE, "k0s"), cluster["w1"].roll_back_by_hand()),
    ],
    ids=["all", "one host", "an edit", "on the host", "on the host with no Upgrade"],
)
def test_every_way_back_withdraws_that_release_alone(go_back):
    cluster = staging(B, C)
    assert list(proven(cluster)) == [B, C]

    go_back(cluster)

    assert list(proven(cluster.settle().wait(60))) == [B]


def test_a_rollback_withdraws_before_any_host_is_back_and_only_a_new_completion_proves_again():
    cluster = staging(B).request(rollback="*")
    cluster.until(lambda: cluster.status.run.rollback)
    assert (proven(cluster), runs(cluster)) == ({}, {B})

    cluster.settle().wait(HOUR).request(retry=True).settle()

    assert [each.completed for each in proven_by(cluster.snapshot()).releases] == [cluster.api.now]


def test_a_failure_on_a_later_host_withdraws_the_release_and_a_retry_alone_does_not_bring_it_back():
    cluster = staging(B)
    cluster.join("w2", A).bad[B] = "crashes"
    cluster.apply(converge=True).settle().wait(HOUR)
    assert (cluster.status.phase, proven(cluster)) == ("Halted", {})

    cluster.freeze().request(retry=True).settle()

    assert (cluster.status.run.retried, proven(cluster)) == (True, {})


def test_a_checksum_that_no_host_has_installed_is_not_proven():
    assert proven(staging().apply(**pinned(A)).settle()) == {A: {}}
    assert proven(staging(B).apply(**pinned(B, OTHER_BUILD)).settle()) == {B: {"amd64": checksum(B)}}


def test_a_rebuilt_release_is_proven_though_its_first_build_failed():
    cluster = staging()
    cluster["c1"].bad[B] = "crashes"
    cluster.apply(**pinned(B)).settle().wait(HOUR)
    cluster["c1"].bad.clear()
    cluster.api.remove(UPGRADE, "k0s")
    for machine in cluster.machines.values():
        machine.other_digest = OTHER_BUILD

    cluster.apply(**pinned(B, OTHER_BUILD)).settle()

    assert proven(cluster) == {B: {"amd64": OTHER_BUILD}}


def production(soak="0s", **spec):
    return hear(following(indexed(A), soak=soak, provenBy=URL).apply(**spec).settle())


def done(cluster, version, **sha256):
    return ProvenRelease(version, cluster.api.now, sha256 or {"amd64": checksum(version)})


def hear(cluster, *releases, age=0, problem=None):
    """The coordinator's reader finds a document with these releases."""
    now = cluster.api.now
    document = None if problem else Proven(1, now - timedelta(seconds=age), releases)
    cluster.proofs = {URL: ProofReading(now, document, problem)}
    return cluster.settle()


def test_the_soak_counts_from_the_completion_and_needs_a_document_made_after_it():
    cluster = read(production("24h"), indexed(B))
    read(hear(cluster.wait(7 * DAY)), indexed(B))
    assert cluster.status.message == f"{A} runs on 3 hosts; {B} is not proven by {ADDRESS}"

    proof = done(cluster, B)
    assert hear(cluster, proof).status.follow.due == cluster.api.now + timedelta(hours=24)

    read(hear(cluster.wait(DAY), proof, age=600), indexed(B))
    assert (runs(cluster), proofs_to_read(cluster.snapshot())[URL][0]) == ({A}, 60)
    assert not cluster.status.follow.is_due
    assert runs(hear(cluster, proof)) == {B}
    assert "hunter2" not in repr(cluster.status)


@pytest.mark.parametrize(
    ("sha256", "said"), [({"amd64": OTHER_BUILD}, "another amd64"), ({"arm64": checksum(B)}, "no amd64")]
)
def test_another_binary_of_the_version_proves_nothing(sha256, said):
    cluster = read(production(), indexed(B))

    hear(cluster, done(cluster, B, **sha256))

    assert runs(cluster) == {A} and f"has installed {said} binary" in cluster.status.message


def test_an_official_release_is_compared_once_it_is_staged():
    cluster = read(production(), A, B)

    hear(cluster, done(cluster, B, amd64=OTHER_BUILD))
    assert cluster.restarts == [] and "has installed another amd64 binary" in cluster.status.message

    assert runs(hear(cluster, done(cluster, B))) == {B}


UNUSABLE = [
    ({"problem": "nothing listens there"}, "nothing listens there"),
    ({"age": HOUR + 1}, "it is stale"),
    ({"age": -HOUR}, "in the future"),
]


@pytest.mark.parametrize(("fault", "said"), UNUSABLE)
def test_a_source_of_no_use_withholds_and_says_so(fault, said):
    cluster = production()
    proof = done(cluster, B)

    read(hear(cluster.wait(2 * HOUR), proof, **fault), indexed(B))
    assert (cluster.status.run.version, said in cluster.status.message) == (A, True)

    assert runs(hear(cluster, proof)) == {B}


def waiting_for_saturday():
    cluster = read(production(windows=SATURDAYS), indexed(B))
    proof = done(cluster, B)
    assert hear(cluster, proof).waits == [("Window", "")]
    return cluster, proof


@pytest.mark.parametrize(("fault", "said"), UNUSABLE)
def test_a_source_of_no_use_holds_the_first_restart_of_a_run_that_has_started(fault, said):
    cluster, proof = waiting_for_saturday()

    cluster.wait(4 * DAY + 2 * HOUR)
    assert "before the first restart" in cluster.status.message
    hear(cluster, proof, **fault)
    assert (cluster.restarts, said in cluster.status.message) == ([], True)

    assert runs(hear(cluster, proof)) == {B}


def test_a_withdrawn_release_is_dropped_and_an_older_copy_does_not_bring_it_back():
    cluster, proof = waiting_for_saturday()

    hear(cluster.wait(HOUR))
    assert (cluster.upgrade().target, cluster.status.run.due) == (A, f"{B} is no longer proven")

    hear(cluster.apply(windows=None), proof, age=60)
    assert cluster.restarts == [] and "before a copy that was read earlier" in cluster.status.message


def test_a_withdrawal_during_the_first_drain_still_counts_and_one_after_the_first_restart_does_not():
    cluster = read(production(), indexed(B))
    cluster.proofs = {URL: ProofReading(cluster.api.now, Proven(1, cluster.api.now, (done(cluster, B),)))}
    cluster.until(lambda: cluster.slots)
    later = cluster.fork()
    later.until(lambda: later["c1"].version == B)

    assert (hear(cluster).restarts, cluster.at_rest) == ([], True)
    assert runs(hear(later)) == {B}


def test_a_release_that_waits_for_its_window_stays_when_a_newer_one_replaces_it():
    cluster, proof = waiting_for_saturday()

    hear(read(cluster.wait(4 * DAY + 2 * HOUR), indexed(C)), proof)

    assert (runs(cluster), cluster.status.follow.chosen) == ({B}, indexed(B))


@pytest.mark.parametrize("listed", [[indexed(A)], [A, C]], ids=["index.yaml", "versions.json"])
def test_the_list_still_withdraws_a_proven_release(listed):
    cluster = read(production("1h"), *([indexed(B)] if len(listed) == 1 else [A, B]))
    proof = done(cluster, B)
    read(hear(cluster, proof), *listed)

    assert runs(read(hear(cluster.wait(2 * HOUR), proof), *listed)) == {A}


def test_patches_that_come_faster_than_the_soak_do_not_starve_production():
    soak = MOST_CANDIDATES + 3
    cluster, proofs = production(f"{soak}h"), []
    patches = [f"v1.33.{5 + each}+k0s.0" for each in range(soak + 1)]

    for version in patches:
        # The list moves on before this cluster hears that the release before it was proven.
        hear(read(cluster, indexed(version)), *proofs)
        proofs.append(done(cluster, version))
        cluster.wait(HOUR)

    assert runs(cluster) == {B}
    assert (
        cluster.status.follow.chosen == indexed(B)
        and len(cluster.status.follow.candidates) <= MOST_CANDIDATES
    )


def test_a_release_that_a_person_names_needs_no_proof_and_the_next_one_does():
    cluster = hear(production(windows=SATURDAYS), problem="it answered 503").wait(60)

    read(ask(cluster, B), indexed(B))
    assert runs(hear(cluster.wait(4 * DAY + 2 * HOUR))) == {B}

    assert runs(read(hear(cluster), indexed(C))) == {B}


def test_the_forecast_of_a_named_release_says_that_it_skips_the_proof():
    cluster = read(hear(production(windows=SATURDAYS)).wait(60), indexed(B))

    plan = preview(ask(cluster, B).upgrade(), cluster.snapshot())

    assert f"You named this release, so the run does not wait for {ADDRESS} to prove it." in plan.notes


def test_a_person_can_hurry_a_release_that_a_newer_one_has_replaced():
    cluster = read(production("7d"), indexed(B))
    read(hear(cluster, done(cluster, B)), indexed(C)).wait(60)

    assert runs(read(ask(cluster, cluster.status.follow.next), indexed(C))) == {B}


def test_a_host_that_joins_gets_what_runs_though_the_source_is_down():
    cluster = read(production(converge=True), indexed(B))
    hear(hear(cluster, done(cluster, B)), problem="it answered 503")

    cluster.join("w3", A)

    assert runs(cluster.settle().wait(60)) == {B}


def test_a_rebuilt_binary_of_the_version_that_runs_reaches_no_host_without_proof():
    cluster = read(production(converge=True), indexed(B))
    proof = done(cluster, B)
    read(hear(cluster, proof).wait(60), indexed(B, OTHER_BUILD)).request(retry=True).settle()
    assert cluster.status.follow.chosen == indexed(B, OTHER_BUILD)

    cluster.join("w3", A).other_digest = OTHER_BUILD
    hear(cluster.settle().wait(60), proof)

    assert cluster["w3"].version == A and "has installed another amd64 binary" in cluster.status.message
    assert runs(read(ask(cluster, B), indexed(B, OTHER_BUILD))) == {B}


def test_a_new_minor_is_pending_and_not_stalled_until_it_is_proven():
    cluster = read(production().apply(follow={"minor": "1.34"}), indexed(NEXT_MINOR))

    hear(cluster.wait(DAY))

    assert (cluster.status.phase, cluster.waits) == ("Pending", [("NotYet", "")])
    assert "Stalled" not in cluster.holding and "is not proven" in cluster.status.message


def test_a_forecast_plays_a_proven_run_past_its_window():
    cluster, _ = waiting_for_saturday()

    plan = preview(cluster.upgrade(), cluster.snapshot())

    assert (plan.blockers, list(plan.order)) == ((), ["c1", "w1", "w2"])
