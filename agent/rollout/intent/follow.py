"""`spec.follow`: which release stands in for `spec.version`, and which one is next."""

from datetime import datetime, timedelta

from msgspec.structs import replace

from agent.api.errors import BadInput
from agent.api.meta import digest
from agent.api.units import seconds
from agent.api.upgrade import Candidate, Follow, Following, Release, Upgrade, UpgradeSpec
from agent.api.validation import checked
from agent.api.waits import Code, Wait
from agent.releases.official import RELEASE_LIST
from agent.releases.version import Minor, Version
from agent.rollout.cluster.snapshot import Listing, Member, Snapshot

MOST_CANDIDATES = 16
_LONGEST_PROBLEM = 1000


def url_of(follow: Follow) -> str:
    return follow.url or RELEASE_LIST


def source_of(follow: Follow) -> str:
    return digest(follow.minor, url_of(follow), follow.bundles)


def with_release(spec: UpgradeSpec, following: Following | None) -> UpgradeSpec:
    """The spec as if it named the chosen release itself."""
    if not (spec.follow and following and (chosen := following.chosen)):
        return spec
    bundles = tuple(dict.fromkeys((*spec.bundles, *chosen.bundles)))
    return replace(spec, version=chosen.version, binaries=chosen.binaries, bundles=bundles)


def lists_to_read(snapshot: Snapshot) -> dict[str, tuple[float, datetime | None]]:
    """By URL: the seconds between readings, and the end of a soak that the next reading must come after."""
    wanted: dict[str, tuple[float, datetime | None]] = {}
    for upgrade in (each for each in snapshot.upgrades.values() if each.spec.follow):
        try:
            follow = checked(upgrade.spec).follow or Follow()
        except BadInput:
            continue
        due = upgrade.status.follow.due if upgrade.status.follow else None
        every, since = wanted.get(url_of(follow), (float("inf"), None))
        ended = (each for each in (since, due) if each and each <= snapshot.now)
        wanted[url_of(follow)] = (min(every, seconds(follow.every)), max(ended, default=None))
    return wanted


def observed(follow: Follow, upgrade: Upgrade, members: list[Member], snapshot: Snapshot) -> Following:
    """With what the list says now. Nothing is chosen here, and a list that is of no use changes nothing."""
    source = source_of(follow)
    was = upgrade.status.follow or Following(source)
    if was.source != source:
        was = Following(source, was.chosen)
    listing, floor = snapshot.listings.get(url_of(follow)), _floor(was, members)
    if listing is None or floor is None:
        return _with_next(was, follow, upgrade, snapshot.now)
    offered, problem = _offered(follow, listing, floor)
    if problem:
        return _with_next(replace(was, problem=problem[:_LONGEST_PROBLEM]), follow, upgrade, snapshot.now)
    # With other files it is another release, whose soak begins anew.
    seen = {each.release: each.seen for each in was.candidates}
    newer = [each for each in offered if Version.parse(each.version) > floor][-MOST_CANDIDATES:]
    candidates = tuple(Candidate(each, seen.get(each, listing.at)) for each in newer)
    now = replace(was, candidates=candidates, checked=listing.at, problem="")
    return _with_next(now, follow, upgrade, snapshot.now)


def chosen(
    follow: Follow, was: Following, upgrade: Upgrade, members: list[Member], snapshot: Snapshot, asked: bool
) -> Following:
    """For an Upgrade that may start a run. `asked`: a person has retried it, or changed what it follows."""
    listing, floor = snapshot.listings.get(url_of(follow)), _floor(was, members)
    if listing is None or floor is None or was.problem:
        return was
    soak, failed = timedelta(seconds=seconds(follow.soak)), _failed(upgrade)
    # By the time of the reading, so that a release which was withdrawn in its soak's last hour is not taken.
    ripe = [
        e.release for e in was.candidates if e.seen + soak <= listing.at and e.release.version not in failed
    ]
    release = ripe[-1] if ripe else was.chosen
    if not ripe and (asked or release is None):
        # What runs already needs no soak. Its files may have moved, or have been built again.
        listed = (each for each in _offered(follow, listing, floor)[0] if each.version == str(floor))
        everywhere = {each.version for each in members} <= {floor, None} and _wanted(
            follow, floor
        ) == floor.minor
        release = next(listed, release or (Release(str(floor)) if everywhere else None))
    later = tuple(each for each in was.candidates if _is_after(each.release, release))
    return _with_next(replace(was, chosen=release, candidates=later), follow, upgrade, snapshot.now)


def _is_after(one: Release, other: Release | None) -> bool:
    return other is None or Version.parse(one.version) > Version.parse(other.version)


def _floor(following: Following, members: list[Member]) -> Version | None:
    """Nothing older is ever chosen. A worker could claim any version, so the oldest speaks for them all."""
    chosen = Version.of(following.chosen.version) if following.chosen else None
    controllers = max((each.version for each in members if each.controller and each.version), default=None)
    workers = min((each.version for each in members if not each.controller and each.version), default=None)
    return max(filter(None, (chosen, controllers or workers)), default=None)


def _wanted(follow: Follow, floor: Version) -> Minor:
    return Minor.of(follow.minor or "") or floor.minor


def _offered(follow: Follow, listing: Listing, floor: Version) -> tuple[list[Release], str]:
    """The final releases of the minor, oldest first, or else why the list is of no use."""
    minor = _wanted(follow, floor)
    if listing.problem:
        return [], listing.problem
    if minor < floor.minor:
        return [], f"spec.follow.minor is {minor}, and the cluster is on {floor}. It never goes down."
    listed = sorted(listing.releases, key=lambda each: Version.parse(each.version))
    offered = [e for e in listed if (its := Version.parse(e.version)).minor == minor and its.final]
    if not offered:
        newest = f": its newest is {listed[-1].version}" if listed else ""
        return [], f"it names no final release of {minor}{newest}"
    if Version.parse(offered[-1].version) < floor:
        return [], f"it is stale: its newest release of {minor} is {offered[-1].version}, below {floor}"
    return [each if follow.bundles else replace(each, bundles=()) for each in offered], ""


def _failed(upgrade: Upgrade) -> set[str]:
    return {each.version for each in upgrade.status.failed}


def _with_next(following: Following, follow: Follow, upgrade: Upgrade, now: datetime) -> Following:
    """The newest whose soak is over, or else the newest of those whose soak ends first."""
    soak, failed = timedelta(seconds=seconds(follow.soak)), _failed(upgrade)
    usable = (each for each in reversed(following.candidates) if each.release.version not in failed)
    first = min(usable, key=lambda each: max(each.seen + soak, now), default=None)
    return replace(following, next=first.release.version if first else "", due=first and first.seen + soak)


def unchosen(follow: Follow, following: Following) -> Wait | None:
    """What the Upgrade waits for, while it has no release of the minor that it is to follow."""
    chosen = Version.of(following.chosen.version) if following.chosen else None
    unread = not (following.checked or following.problem)
    if chosen and _wanted(follow, chosen) == chosen.minor and not unread:
        return None
    if following.problem:
        remedy = "Fix that, or correct spec.follow. The list is read again within a minute."
        return Wait(Code.SOURCE, f"the list of releases cannot be used: {following.problem}", remedy)
    if following.due:
        remedy = "None needed. To have it sooner, shorten spec.follow.soak."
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
    """For the message of an Upgrade at rest. `held` says what keeps a release from being chosen."""
    if following.problem:
        return f"the list of releases cannot be used: {following.problem}"
    return following.next and _next(following) + (held and f", {held}")
