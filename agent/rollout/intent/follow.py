"""`spec.follow`: which release stands in for `spec.version`, and which one is next."""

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
from agent.api.upgrade import Candidate, Follow, Following, Release, Upgrade, UpgradeSpec
from agent.api.validation import checked
from agent.api.waits import Code, Wait
from agent.k0s.version import RELEASE_LIST, Minor, Version, newest_named
from agent.rollout.cluster.snapshot import Cluster, Listing, Member
from agent.rollout.intent.failures import is_release

MOST_CANDIDATES = 16
# The seconds between readings of the list before a run's first restart, so that a withdrawn release is
# noticed in time.
READ_BEFORE_FIRST_RESTART = 60.0
_LONGEST_PROBLEM = 1000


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


def lists_to_read(snapshot: Cluster) -> dict[str, tuple[float, datetime | None]]:
    """Return the release lists to read, by URL.

    Each has the seconds between readings, and the time that a reading must come after: the end of a soak, or a
    request for a release.
    """
    wanted: dict[str, tuple[float, datetime | None]] = {}
    for upgrade in (each for each in snapshot.upgrades.values() if each.spec.follow):
        try:
            follow = checked(upgrade.spec).follow or Follow()
        except BadInput:
            continue
        status = upgrade.status
        every, since = wanted.get(url_of(follow), (float("inf"), None))
        if status.run and status.run.work.release and not (status.run.begun or status.run.ended):
            every = min(every, READ_BEFORE_FIRST_RESTART)
        due = status.follow.due if status.follow else None
        request = unanswered_expedite(upgrade, snapshot.now)
        ended = (each for each in (since, due, request and request.at) if each and each <= snapshot.now)
        wanted[url_of(follow)] = (min(every, seconds(follow.every)), max(ended, default=None))
    return wanted


@dataclass(frozen=True)
class Follower:
    """Applies a release list to one Upgrade. Each public method returns the resulting `status.follow`."""

    follow: Follow
    # The hosts that the Upgrade selects.
    members: list[Member]
    failures: tuple[KnownFailure, ...]
    snapshot: Cluster

    def observed(self, upgrade: Upgrade) -> Following:
        """Update the candidates from the list, and choose none. An unusable list only has its problem recorded."""
        following = self._carried_over(upgrade)
        if self._listing is None or self._floor is None:
            return self._with_next(following)
        if problem := self._problem(self._listing, self._floor):
            return self._with_next(replace(following, problem=problem[:_LONGEST_PROBLEM]))
        # The same version with other files is another release, whose soak begins anew.
        seen = {each.release: each.seen for each in following.candidates}
        newer = [each for each in self._offered if self._is_candidate(each, following)][-MOST_CANDIDATES:]
        candidates = tuple(Candidate(each, seen.get(each, self._listing.at)) for each in newer)
        return self._with_next(
            replace(following, candidates=candidates, checked=self._listing.at, problem="")
        )

    def chosen(self, following: Following, asked: bool) -> Following:
        """Choose the newest release whose soak is over.

        `asked` says that a person has retried or edited the Upgrade.
        """
        if self._listing is None or self._floor is None or following.problem:
            return following
        # Compare with the time when the list was read, not with now, so that a release withdrawn just before
        # its soak ended is not taken.
        ripe = [
            each.release for each in self._usable(following) if each.seen + self._soak <= self._listing.at
        ]
        if ripe:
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
        offered = {_version(each): each for each in self._offered}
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
        return self._with_choice(following, offered[version])

    def without_withdrawn(self, following: Following) -> Following:
        """Drop the chosen release if the list no longer names it, and fall back to the release that runs now."""
        release, listing = following.chosen, self._listing
        if release is None or release == following.completed or release in self._listed:
            return following
        if listing is None or listing.problem or (following.checked and listing.at < following.checked):
            return following
        if all(each.status.version in ("", release.version) for each in self.members):
            return following
        dropped, completed = replace(following, chosen=None), following.completed
        if completed and Version.of(completed.version) == self._floor:
            return self._with_choice(dropped, completed)
        return self._with_choice(dropped, self._floor and self._needing_no_soak(dropped, self._floor))

    def _carried_over(self, upgrade: Upgrade) -> Following:
        source, address, run = source_of(self.follow), address_of(url_of(self.follow)), upgrade.status.run
        following = upgrade.status.follow or Following(source)
        if following.source != source:
            return Following(source, following.chosen, following.chosen_from)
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

    def _with_choice(self, following: Following, release: Release | None) -> Following:
        later = (
            each for each in following.candidates if not release or _version(each.release) > _version(release)
        )
        address = address_of(url_of(self.follow)) if release else ""
        return self._with_next(
            replace(following, chosen=release, chosen_from=address, candidates=tuple(later))
        )

    def _with_next(self, following: Following) -> Following:
        """Set `next` and `due` to the newest candidate whose soak is over, or else the newest whose soak ends
        first.
        """
        usable, now = reversed(self._usable(following)), self.snapshot.now
        first = min(usable, key=lambda each: max(each.seen + self._soak, now), default=None)
        return replace(
            following, next=first.release.version if first else "", due=first and first.seen + self._soak
        )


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
    if following.problem:
        remedy = "Fix that, or correct spec.follow. The list is read again within a minute."
        return Wait(Code.SOURCE, f"the list of releases cannot be used: {following.problem}", remedy)
    if following.due:
        remedy = f"None needed. To have it sooner, run `agentctl upgrade {following.next}`."
        return Wait(Code.NOT_YET, _next(following), remedy, deadline=following.due + timedelta(minutes=5))
    if unread:
        return Wait(
            Code.SOURCE, "reading the list of releases", "If it lasts, see that a controller's k0s runs."
        )
    reason = "every newer release in the list has failed here"
    return Wait(Code.SOURCE, reason, "Wait for another, or name one in spec.version and retry.")


def _next(following: Following) -> str:
    return f"{following.next} is next, and due at {following.due:%Y-%m-%dT%H:%M:%SZ}"


def outlook(following: Following, held: str) -> str:
    """Describe the next release, for an idle Upgrade's message. `held` says what keeps it from being chosen."""
    if following.problem:
        return f"the list of releases cannot be used: {following.problem}"
    return following.next and _next(following) + (held and f", {held}")
