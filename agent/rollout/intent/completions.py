"""Records the releases that this cluster has completed, for other clusters that name it in `follow.provenBy`.

A completed release is withdrawn again if it later fails or is rolled back.
"""

from collections.abc import Iterable
from datetime import datetime

from msgspec.structs import replace

from agent.api.formats import SHA256
from agent.api.host import Outcome
from agent.api.proven import PROVEN_FORMAT, Proven, ProvenRelease
from agent.api.records import Completion, KnownFailure, read_record
from agent.api.run import Run, RunPhase
from agent.api.upgrade import Binary, Failure, Release, Upgrade
from agent.k0s.version import Version
from agent.rollout.cluster.snapshot import Cluster, Member
from agent.rollout.intent.failures import is_release, known_failures, release_of, runs_of

COMPLETIONS_KEPT = 100


def proven_by(snapshot: Cluster) -> Proven:
    """Return the list of releases that this cluster has completed, for clusters that name it in `provenBy`.

    It includes those that the coordinator has yet to store.
    """
    valid = (each for each in completions(snapshot, known_failures(snapshot)) if not each.withdrawn)
    return Proven(PROVEN_FORMAT, snapshot.stamp, tuple(each.release for each in valid))


def completions(snapshot: Cluster, known: Iterable[KnownFailure]) -> tuple[Completion, ...]:
    """Return the stored and the newly completed upgrades, oldest first.

    One whose release has since failed or been rolled back gets a `withdrawn` time.
    """
    failures = [each.failure for each in known if not each.retried]
    found = list(read_record(snapshot.decisions).completions)
    for _, upgrade in sorted(snapshot.upgrades.items()):
        if (new := _completion(upgrade, failures, snapshot)) and _adds_to_record(new.release, found):
            found.append(new)
    kept = sorted(found, key=lambda each: each.release.completed)[-COMPLETIONS_KEPT:]
    left = _versions_rolled_back_from(snapshot.members.values()) if kept else set()

    def judged(completion: Completion) -> Completion:
        """Return the completed upgrade, marked as withdrawn if its release has since failed or been rolled back."""
        release = completion.release
        if completion.withdrawn or not (
            release.version in left or _has_failed(completion, failures) or _is_rolled_back(release, snapshot)
        ):
            return completion
        return replace(completion, withdrawn=max(snapshot.stamp, release.completed))

    return tuple(map(judged, kept))


def is_rebuilt(release: Release, snapshot: Cluster) -> bool:
    """Whether hosts here have installed the release's version, but from other binaries than the release names."""
    recorded = (each.release for each in read_record(snapshot.decisions).completions)
    installed = {
        (arch, release_of(each.version, sha256)) for each in recorded for arch, sha256 in each.sha256.items()
    }
    installed |= _last_installed(
        each for each in snapshot.members.values() if each.status.version == release.version
    )
    known = {arch for arch, name in installed if name.startswith(release_of(release.version, ""))}
    named = {
        (each.arch, release_of(release.version, each.sha256)) for each in release.binaries if each.sha256
    }
    return any(arch in known for arch, _ in named - installed)


def _last_installed(members: Iterable[Member]) -> set[tuple[str, str]]:
    """Return each host's architecture, with the name of the release that its last order installed."""
    return {(each.arch, each.host.spec.order.release) for each in members}


def _completion(upgrade: Upgrade, failures: list[Failure], snapshot: Cluster) -> Completion | None:
    """Return what the Upgrade's last run has completed, or None if it has completed no release."""
    run = upgrade.status.run
    if not (run and run.ended and run.phase is RunPhase.COMPLETE and run.work.release and run.version):
        return None
    members = (snapshot.members[name] for name in run.hosts if name in snapshot.members)
    if not (running := [each for each in members if each.status.version == run.version]):
        return None
    installed = _installed(upgrade, run.version, running)
    return Completion(
        ProvenRelease(run.version, run.ended, installed), _failed_builds(run, installed, failures)
    )


def _failed_builds(run: Run, installed: dict[str, str], failures: list[Failure]) -> tuple[str, ...]:
    """Return the keys of the failures that are of the run's version, but of other binaries."""
    binaries = [Binary(arch, "", sha256) for arch, sha256 in (*run.digests.items(), *installed.items())]
    of_version = (each for each in failures if each.version == run.version)
    return tuple(each.key for each in of_version if not is_release(each, run.version, binaries))


def _installed(upgrade: Upgrade, version: str, running: list[Member]) -> dict[str, str]:
    """Return the checksums of the binaries that these hosts got in their last turns, by architecture.

    The run's own checksums are not enough: a host that runs the version already is not given a rebuilt binary.
    Earlier runs count too, since a retry leaves alone the hosts that they finished.
    """
    ordered = _last_installed(running)
    return {
        arch: sha256
        for run in reversed(runs_of(upgrade))
        for arch, sha256 in run.digests.items()
        if (arch, release_of(version, sha256)) in ordered and SHA256.fits(sha256)
    }


def _adds_to_record(release: ProvenRelease, known: list[Completion]) -> bool:
    """Whether a completed release should be added to the `known` ones.

    It is not if it was completed before its version was last withdrawn, or if all its binaries are listed already.
    """
    same = [each for each in known if each.release.version == release.version]
    if any(each.withdrawn and release.completed <= each.withdrawn for each in same):
        return False
    valid = [each.release for each in same if not each.withdrawn]
    proven = {binary for each in valid for binary in each.sha256.items()}
    return not valid or not proven.issuperset(release.sha256.items())


def _has_failed(completion: Completion, failures: list[Failure]) -> bool:
    """Whether a completed version has a failure, other than of the builds that were known to be different ones."""
    version = completion.release.version
    return any(each.version == version and each.key not in completion.failed_builds for each in failures)


def _is_rolled_back(release: ProvenRelease, snapshot: Cluster) -> bool:
    """Whether a rollback from the release has started since it was completed, even if no host has gone back yet."""
    runs = (run for upgrade in snapshot.upgrades.values() for run in runs_of(upgrade))
    return any(_goes_back_from(run, release.version, release.completed) for run in runs)


def _goes_back_from(run: Run, version: str, since: datetime) -> bool:
    """Whether the run is a rollback from `version` to an older one, and started after `since`."""
    if not (run.rollback and run.started > since and version in run.previous):
        return False
    return any(_is_below(target, version) for target in (run.version, *run.back_to.values()))


def _versions_rolled_back_from(members: Iterable[Member]) -> set[str]:
    """Return the versions that some host has run and is now below, by whatever means it went back."""
    moves = {
        (member.status.version, ran)
        for member in members
        for turn in member.status.turns
        for ran in (turn.previous, turn.target if turn.outcome is Outcome.SUCCEEDED else turn.previous)
    }
    return {ran for now, ran in moves if _is_below(now, ran)}


def _is_below(one: str, other: str) -> bool:
    low, high = Version.of(one), Version.of(other)
    return low is not None and high is not None and low < high
