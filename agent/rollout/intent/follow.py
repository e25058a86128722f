"""`spec.follow`: which release stands in for `spec.version`, and which one is next."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property

from msgspec.structs import replace

from agent.api.errors import BadInput
from agent.api.masking import address_of
from agent.api.meta import digest
from agent.api.records import KnownFailure
from agent.api.requests import unanswered_expedite
from agent.api.run import Run, RunPhase
from agent.api.units import seconds
from agent.api.upgrade import Candidate, Follow, Following, ProofStatus, Release, Upgrade, UpgradeSpec
from agent.api.validation import checked
from agent.api.waits import Code, Wait
from agent.k0s.version import RELEASE_LIST, Minor, Version, newest_named
from agent.rollout.cluster.snapshot import Cluster, Listing, Member
from agent.rollout.intent.completions import is_rebuilt
from agent.rollout.intent.failures import is_release
from agent.rollout.intent.proof import REMEDY, Proof, without_proof

MOST_CANDIDATES = 16
# The seconds between readings of the list before a run's first restart, so that a withdrawn release is
# noticed in time.
READ_BEFORE_FIRST_RESTART = 60.0
_LONGEST_PROBLEM = 1000
# How long an Upgrade with no release of its minor may wait for proof of one before it is Stalled.
_PROOF_PATIENCE = timedelta(days=7)

# By URL: the seconds between readings, and the time that a reading must come after.
ReadingPlan = dict[str, tuple[float, datetime | None]]


def url_of(follow: Follow) -> str:
    return follow.url or RELEASE_LIST


def source_of(follow: Follow) -> str:
    return digest(follow.minor, url_of(follow), follow.bundles)


def with_release(spec: UpgradeSpec, following: Following | None) -> UpgradeSpec:
    """Return the spec with the followed release filled in as its version, binaries and bundles."""
    if not (spec.follow and following and (chosen := following.chosen)):
        return spec
    bundles = tuple(dict.fromkeys((*spec.bundles, *chosen.bundles)))
    return replace(spec, version=chosen.version, binaries=chosen.binaries, bundles=bundles)


def lists_to_read(snapshot: Cluster) -> ReadingPlan:
    """Return the release lists to read. A reading must come after the end of a soak, or a request for a release."""
    wanted: ReadingPlan = {}
    for upgrade, follow in _followers(snapshot):
        _plan_reading(wanted, url_of(follow), _interval(upgrade, follow), upgrade, snapshot.now)
    return wanted


def proofs_to_read(snapshot: Cluster) -> ReadingPlan:
    wanted: ReadingPlan = {}
    for upgrade, follow in _followers(snapshot):
        if follow.proven_by:
            soon = _awaits_newer_proof(upgrade.status.follow, snapshot.now)
            every = min(_interval(upgrade, follow), READ_BEFORE_FIRST_RESTART if soon else float("inf"))
            _plan_reading(wanted, follow.proven_by, every, upgrade, snapshot.now)
    return wanted


def _followers(snapshot: Cluster) -> Iterator[tuple[Upgrade, Follow]]:
    for upgrade in (each for each in snapshot.upgrades.values() if each.spec.follow):
        try:
            follow = checked(upgrade.spec).follow or Follow()
        except BadInput:
            continue
        yield upgrade, follow


def _interval(upgrade: Upgrade, follow: Follow) -> float:
    run, every = upgrade.status.run, seconds(follow.every)
    before_first_restart = run and run.work.release and not (run.begun or run.ended)
    return min(every, READ_BEFORE_FIRST_RESTART) if before_first_restart else every


def _awaits_newer_proof(following: Following | None, now: datetime) -> bool:
    """Whether the last document was of no use, or was made before the end of a soak that is over."""
    if following is None or (proof := following.proof) is None:
        return False
    return bool(proof.problem or (proof.made and following.due and proof.made < following.due <= now))


def _plan_reading(wanted: ReadingPlan, url: str, every: float, upgrade: Upgrade, now: datetime) -> None:
    others_every, since = wanted.get(url, (every, None))
    due = upgrade.status.follow.due if upgrade.status.follow else None
    request = unanswered_expedite(upgrade, now)
    ended = (each for each in (since, due, request and request.at) if each and each <= now)
    wanted[url] = (min(every, others_every), max(ended, default=None))


@dataclass(frozen=True)
class Follower:
    """Applies a release list to one Upgrade. Each public method returns the resulting `status.follow`."""

    follow: Follow
    # The hosts that the Upgrade selects.
    members: list[Member]
    failures: tuple[KnownFailure, ...]
    snapshot: Cluster
    # What the Upgrade's status holds of `provenBy`.
    stored_proof: ProofStatus | None = None

    @cached_property
    def proof(self) -> Proof | None:
        if (url := self.follow.proven_by) is None:
            return None
        architectures = {each.arch for each in self.members if each.arch}
        return Proof(url, self.snapshot.proofs.get(url), self.stored_proof, architectures)

    def observed(self, upgrade: Upgrade) -> Following:
        """Update the candidates from the list, and choose none. An unusable list only has its problem recorded."""
        following = self._with_proof(self._with_listed(self._carried_over(upgrade)))
        return self._with_next(replace(following, candidates=self._fitted(following)))

    def _with_listed(self, following: Following) -> Following:
        if self._listing is None or self._floor is None:
            return following
        if problem := self._problem(self._listing, self._floor):
            return replace(following, problem=problem[:_LONGEST_PROBLEM])
        # The same version with other files is another release, whose soak begins anew.
        known = {each.release: each for each in following.candidates}
        newer = (each for each in self._available(following) if self._is_candidate(each, following))
        candidates = tuple(known.get(each) or Candidate(each, self._listing.at) for each in newer)
        return replace(following, candidates=candidates, checked=self._listing.at, problem="")

    def _with_proof(self, following: Following) -> Following:
        """Date the candidates by the other cluster's document. With no usable document, the last dates stay."""
        if (proof := self.proof) is None:
            undated = tuple(replace(each, proven=None) for each in following.candidates)
            return replace(following, candidates=undated, proof=None)
        if proof.document is None:
            return replace(following, proof=proof.status)
        candidates = tuple(replace(each, proven=proof.since(each.release)) for each in following.candidates)
        return replace(following, candidates=candidates, proof=proof.status)

    def _fitted(self, following: Following) -> tuple[Candidate, ...]:
        """Keep the newest candidates, and the proven one that is due first, which newer ones must not crowd out."""
        first = self._first_due(following) if self.proof else None
        older, newest = following.candidates[:-MOST_CANDIDATES], following.candidates[-MOST_CANDIDATES:]
        return (first, *newest[1:]) if first and first in older else newest

    def chosen(self, following: Following, asked: bool) -> Following:
        """Choose the newest release whose soak is over.

        `asked` says that a person has retried or edited the Upgrade.
        """
        if self._listing is None or self._floor is None or following.problem:
            return following
        if ripe := self._ripe(following, self._listing):
            return self._with_choice(following, ripe[-1])
        if (asked or following.chosen is None) and (running := self._needing_no_soak(following, self._floor)):
            return self._with_choice(following, running)
        return following

    def has_read_since(self, moment: datetime) -> bool:
        return self._listing is not None and self._floor is not None and self._listing.at >= moment

    def taken(self, following: Following, wanted: str, halted: bool) -> Following:
        """Choose, with no soak, the newest release that `wanted` names. Raise BadInput if it may not be chosen."""
        assert self._floor is not None
        if (minor := _wanted(self.follow, self._floor)) != Minor.of(wanted):
            raise BadInput(f"it follows {minor}", f"To go to {Minor.of(wanted)}, set spec.follow.minor.")
        if following.problem:
            raise BadInput(f"the list of releases cannot be used: {following.problem}")
        offered = {_version(each): each for each in self._available(following)}
        if (version := newest_named(wanted, offered)) is None:
            raise BadInput(
                f"the list names no final release {wanted}: its newest of {minor} is {max(offered)}"
            )
        if version < self._floor:
            raise BadInput(
                f"{version} is below {self._floor}, which runs", "To go back, run `agentctl rollback --all`."
            )
        if following.chosen and version < _version(following.chosen) and not halted:
            raise BadInput(
                f"it has taken {following.chosen.version} already",
                "End that run with `agentctl abort` first.",
            )
        if self._has_failed(offered[version]):
            raise BadInput(f"{version} has failed in this cluster", "Only `agentctl retry` tries it again.")
        return replace(self._with_choice(following, offered[version]), named=True)

    def needs_proof(self, following: Following) -> bool:
        """Whether the chosen release may begin to roll out only while the cluster in `provenBy` proves it."""
        release = following.chosen
        if self.proof is None or release is None or following.named:
            return False
        if is_rebuilt(release, self.snapshot):
            return True
        runs_here = _version(release) == self._floor and not self._has_ever_failed(_version(release))
        return not (runs_here or release == following.completed)

    def without_withdrawn(self, following: Following) -> Following:
        """Drop the chosen release if the list or `provenBy` has withdrawn it, and fall back to what runs now."""
        release = following.chosen
        if release is None or release == following.completed or not self.withdrawal(following):
            return following
        if all(each.status.version in ("", release.version) for each in self.members):
            return following
        dropped, completed = replace(following, chosen=None), following.completed
        if completed and Version.of(completed.version) == self._floor:
            return self._with_choice(dropped, completed)
        return self._with_choice(dropped, self._floor and self._needing_no_soak(dropped, self._floor))

    def withdrawal(self, following: Following) -> str | None:
        """Say how the chosen release was withdrawn, or return None if it was not."""
        release, listing = following.chosen, self._listing
        if release is None:
            return None
        disproved = self.proof is not None and self.proof.disproves(release)
        if disproved and self.needs_proof(following):
            return f"{release.version} is no longer proven"
        if release in self._listed or (self._was_replaced(release) and not disproved):
            return None
        if listing is None or listing.problem or (following.checked and listing.at < following.checked):
            return None
        return f"{release.version} was withdrawn from the list"

    def _carried_over(self, upgrade: Upgrade) -> Following:
        source, address, run = source_of(self.follow), address_of(url_of(self.follow)), upgrade.status.run
        following = upgrade.status.follow or Following(source)
        if following.source != source:
            return Following(source, following.chosen, following.chosen_from, named=following.named)
        if following.chosen and not following.chosen_from:
            following = replace(following, chosen_from=address)
        just_completed = (
            run and following.chosen_from == address and self._completed_by(run, following.chosen)
        )
        completed = following.chosen if just_completed else following.completed
        return replace(
            following, completed=None if completed and self._is_undone(completed, run) else completed
        )

    def _completed_by(self, run: Run, release: Release | None) -> bool:
        if release is None or run.phase is not RunPhase.COMPLETE or not run.work.release:
            return False
        # Check that some host runs the release, since a run also completes when other Upgrades have taken all
        # of its hosts away.
        in_use = any(each.status.version == release.version for each in self.members)
        return in_use and run.version == release.version

    def _is_undone(self, release: Release, run: Run | None) -> bool:
        """Whether the release has failed, or the Upgrade's last run rolled it back."""
        return self._has_failed(release) or bool(run and run.rollback and run.asked == release.version)

    @property
    def _listing(self) -> Listing | None:
        return self.snapshot.listings.get(url_of(self.follow))

    @property
    def _soak(self) -> timedelta:
        return timedelta(seconds=seconds(self.follow.soak))

    @cached_property
    def _floor(self) -> Version | None:
        """The running version, below which no release is chosen.

        It is that of the newest controller. With only workers it is the oldest, since a worker could claim
        any version.
        """
        controllers = (each.version for each in self.members if each.controller and each.version)
        workers = (each.version for each in self.members if not each.controller and each.version)
        if any(each.controller for each in self.members):
            return max(controllers, default=None)
        return min(workers, default=None)

    @cached_property
    def _listed(self) -> list[Release]:
        """Every release in the list, oldest first."""
        releases = sorted(self._listing.releases if self._listing else (), key=_version)
        return [each if self.follow.bundles else replace(each, bundles=()) for each in releases]

    @cached_property
    def _offered(self) -> list[Release]:
        """The final releases of the minor that is followed, oldest first."""
        minor = self._floor and _wanted(self.follow, self._floor)
        return [each for each in self._listed if _version(each).minor == minor and _version(each).final]

    def _available(self, following: Following) -> list[Release]:
        """The releases on offer, after the recorded ones that they have replaced. Oldest first."""
        recorded = (following.chosen, *(each.release for each in following.candidates))
        minor = self._floor and _wanted(self.follow, self._floor)
        replaced = (each for each in recorded if each and self._was_replaced(each))
        usable = (
            each for each in replaced if _version(each).minor == minor and not self._missing_binary(each)
        )
        return [*sorted(dict.fromkeys(usable), key=_version), *self._offered]

    def _was_replaced(self, release: Release) -> bool:
        """Whether an index.yaml has moved on to a newer release, which under `provenBy` does not withdraw this one.

        An index.yaml names one release, so patches that come faster than the soak would keep each other out.
        """
        index = self._listed[-1] if self._listed and self._listed[-1].binaries else None
        return bool(self.proof and index and release.binaries and _version(release) < _version(index))

    def _problem(self, listing: Listing, floor: Version) -> str | None:
        """Return why the list cannot be used, or None if it can."""
        minor = _wanted(self.follow, floor)
        if listing.problem:
            return listing.problem
        if minor < floor.minor:
            return f"spec.follow.minor is {minor}, and the cluster is on {floor}. It never goes down."
        if not self._offered:
            newest = f": its newest is {self._listed[-1].version}" if self._listed else ""
            return f"it names no final release of {minor}{newest}"
        if _version(self._offered[-1]) < floor:
            return f"it is stale: its newest release of {minor} is {self._offered[-1].version}, below {floor}"
        return self._missing_binary(self._offered[-1])

    def _missing_binary(self, release: Release) -> str | None:
        """Say which host needs a binary that the list does not give. A release with no binaries is official."""
        offered = {each.arch for each in release.binaries}
        problems = {each.arch: each.problem for each in release.unusable}
        for member in self.members if offered else ():
            if member.arch and member.arch not in offered and member.status.version != release.version:
                problem = problems.get(member.arch, f"has no entry for {release.version} on {member.arch}")
                return f"{member.name} is {member.arch}, and the list {problem}"
        return None

    def _is_candidate(self, release: Release, following: Following) -> bool:
        version, chosen = _version(release), following.chosen
        if release == chosen or (chosen in self._listed and chosen and version < _version(chosen)):
            return False
        if version == self._floor:
            # The controllers may have been left on a release that failed elsewhere, and has been built again.
            lagging = any(each.version and each.version < version for each in self.members)
            return lagging and self._has_ever_failed(version)
        return self._floor is not None and version > self._floor

    def _needing_no_soak(self, following: Following, floor: Version) -> Release | None:
        """Return the release that runs already, if it may be chosen with no soak.

        The list's entry is preferred, since the files may have moved since the release was chosen.
        """
        if (following.chosen and _version(following.chosen) > floor) or self._has_ever_failed(floor):
            return None
        if listed := next((each for each in self._offered if _version(each) == floor), None):
            return listed
        everywhere = {each.version for each in self.members} <= {floor, None}
        followed = _wanted(self.follow, floor) == floor.minor
        return Release(str(floor)) if everywhere and followed and following.chosen is None else None

    def _has_ever_failed(self, version: Version) -> bool:
        return any(each.failure.version == str(version) for each in self.failures)

    def _has_failed(self, release: Release) -> bool:
        standing = (each.failure for each in self.failures if not each.retried)
        return any(is_release(each, release.version, release.binaries) for each in standing)

    def _usable(self, following: Following) -> list[Candidate]:
        return [each for each in following.candidates if not self._has_failed(each.release)]

    def _due(self, following: Following) -> list[tuple[Candidate, datetime]]:
        """Return the usable candidates whose soak has begun, each with the time when it ends."""
        begun = ((each, each.proven if self.proof else each.seen) for each in self._usable(following))
        return [(each, start + self._soak) for each, start in begun if start]

    def _ripe(self, following: Following, listing: Listing) -> list[Release]:
        """Return the releases whose soak was over when the list was read, and when the proof was made.

        Comparing with now instead would take a release that was withdrawn just before its soak ended.
        """
        known_until = listing.at
        if self.proof:
            if self.proof.document is None:
                return []
            known_until = min(known_until, self.proof.document.made)
        return [each.release for each, due in self._due(following) if due <= known_until]

    def _first_due(self, following: Following) -> Candidate | None:
        """Return the newest candidate whose soak is over, or else the newest whose soak ends first."""
        soaking, now = self._due(following), self.snapshot.now
        return min(reversed(soaking), key=lambda each: max(each[1], now))[0] if soaking else None

    def _with_choice(self, following: Following, release: Release | None) -> Following:
        later = (
            each for each in following.candidates if not release or _version(each.release) > _version(release)
        )
        address = address_of(url_of(self.follow)) if release else ""
        return self._with_next(
            replace(following, chosen=release, chosen_from=address, candidates=tuple(later), named=False)
        )

    def _with_next(self, following: Following) -> Following:
        """Say which release is next and when, and why the newest is withheld."""
        first, usable = self._first_due(following), self._usable(following)
        if self.proof and self.proof.document:
            withheld = self.proof.lack(usable[-1].release) if usable else None
            following = replace(following, proof=replace(self.proof.status, withheld=withheld))
        due = dict(self._due(following))[first] if first else None
        return replace(following, next=first.release.version if first else "", due=due)


def _version(release: Release) -> Version:
    return Version.parse(release.version)


def _wanted(follow: Follow, floor: Version) -> Minor:
    return Minor.of(follow.minor or "") or floor.minor


def release_wait(follow: Follow, following: Following) -> Wait | None:
    """The wait to report until the release list offers a version of the followed minor."""
    chosen = Version.of(following.chosen.version) if following.chosen else None
    unread = not (following.checked or following.problem)
    if chosen and _wanted(follow, chosen) == chosen.minor and not unread:
        return None
    if following.unusable:
        remedy = "Fix that, or correct spec.follow. The list is read again within a minute."
        return Wait(Code.SOURCE, following.unusable, remedy if following.problem else REMEDY)
    if following.due:
        remedy = f"None needed. To have it sooner, run `agentctl upgrade {following.next}`."
        return Wait(Code.NOT_YET, _next(following), remedy, deadline=following.due + timedelta(minutes=5))
    if unread:
        return Wait(
            Code.SOURCE, "reading the list of releases", "If it lasts, see that a controller's k0s runs."
        )
    reason = "every newer release in the list has failed here"
    failed = Wait(Code.SOURCE, reason, "Wait for another, or name one in spec.version and retry.")
    return _proof_wait(following) or failed


def _proof_wait(following: Following) -> Wait | None:
    if (proof := following.proof) is None or not following.candidates:
        return None
    if proof.made is None:
        return Wait(Code.SOURCE, f"reading {proof.source}", "None needed.")
    if proof.withheld is None:
        return None
    newest = following.candidates[-1]
    remedy = without_proof(newest.release.version)
    return Wait(Code.NOT_YET, proof.withheld, remedy, deadline=newest.seen + _PROOF_PATIENCE)


def _next(following: Following) -> str:
    return f"{following.next} is next, and due at {following.due:%Y-%m-%dT%H:%M:%SZ}"


def outlook(following: Following, held: str) -> str:
    """Describe the next release, for an idle Upgrade's message. `held` says what keeps it from being chosen."""
    if following.unusable:
        return following.unusable
    upcoming = following.next and _next(following) + (held and f", {held}")
    withheld = following.proof.withheld if following.proof else None
    return "; ".join(filter(None, (upcoming, withheld)))
