"""How an Upgrade stands to its run: whether it needs a new one, and which one may go."""

import dataclasses
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, lru_cache

import msgspec
from msgspec.structs import replace

from agent.api.errors import BadInput
from agent.api.host import DirectorySet
from agent.api.meta import PREPARED_LABEL_PREFIX, digest, to_json
from agent.api.requests import Requests, requests_for, still_in_force
from agent.api.upgrade import Follow, Following, Run, Upgrade, UpgradeSpec
from agent.api.validation import checked
from agent.api.waits import Wait
from agent.rollout.cluster.selection import Selection, select
from agent.rollout.cluster.snapshot import Snapshot
from agent.rollout.intent import follow
from agent.rollout.intent import upkeep as wishes


def inputs_hash(spec: UpgradeSpec) -> str:
    """Of the fields whose change starts a run. The others, such as timeouts, apply to the run under way."""
    # These two go in as text, because in a label or a config an empty value means something.
    hosts = spec.hosts and repr(_sorted(to_json(spec.hosts)))
    config = spec.config and (repr(_sorted(spec.config.spec)), spec.config.force)
    later = ({name: each} for name in ("restart", "reboot") if (each := getattr(spec, name)))
    source = [follow.source_of(spec.follow)] if spec.follow else []
    return digest(
        spec.version, spec.binaries, hosts, spec.directories, config, *spec.bundles, *later, *source
    )


def asked_for(upgrade: Upgrade) -> UpgradeSpec:
    """Its spec, checked, with the release that it follows. Raises BadInput."""
    return follow.with_release(checked(upgrade.spec), upgrade.status.follow)


def _sorted(value: object) -> object:
    if isinstance(value, dict):
        return {key: _sorted(value[key]) for key in sorted(value)}
    return [_sorted(item) for item in value] if isinstance(value, list | tuple) else value


@lru_cache(maxsize=512)
def _checked(encoded: bytes) -> tuple[UpgradeSpec, str]:
    """With its inputs' hash. Kept, since a spec is read on every pass and seldom changes."""
    spec = checked(msgspec.json.decode(encoded, type=UpgradeSpec))
    return spec, inputs_hash(spec)


def run_key(upgrade: Upgrade, run: Run) -> str:
    """Tells this run from all others, those of a deleted Upgrade of the same name included."""
    return f"{upgrade.name}/{run.id}/{digest(upgrade.metadata.uid, run.inputs, run.started)[:8]}"


@dataclass(frozen=True)
class Goal:
    """An Upgrade, with its spec checked and its hosts looked up."""

    upgrade: Upgrade
    spec: UpgradeSpec
    # Why the spec cannot be used. Empty if it can.
    invalid: str
    inputs: str
    requests: Requests
    selection: Selection
    # Why a new run is due though nobody has asked for one. Empty if none is.
    due: str = ""
    # If that run is only for some hosts, those.
    stragglers: tuple[str, ...] = ()
    # With `spec.follow`. The release that it has chosen stands in `spec`, and in the spec of `upgrade`.
    following: Following | None = None

    @classmethod
    def of(cls, upgrade: Upgrade, snapshot: Snapshot) -> "Goal":
        try:
            spec, inputs = _checked(msgspec.json.encode(upgrade.spec))
            _refuse_own_label(upgrade.name, spec)
        except BadInput as error:
            return cls(upgrade, upgrade.spec, str(error), "", requests_for(upgrade), Selection((), ""))
        requests, last = requests_for(upgrade), upgrade.status.run
        goal = cls(upgrade, spec, "", inputs, requests, select(spec, snapshot.members.values()))
        if spec.follow:
            goal = _following(goal, spec.follow, snapshot)
        if (
            last
            and last.inputs == goal.inputs
            and last.ended
            and (spec.restart or spec.reboot or spec.converge)
        ):
            members = [snapshot.members[name] for name in goal.selection.hosts if name not in requests.skip]
            paused = spec.paused or requests.pause
            due, stragglers = wishes.next_wish(goal.spec, last, members, paused, snapshot)
            goal = dataclasses.replace(goal, due=due, stragglers=stragglers)
        return goal

    @property
    def unchosen(self) -> Wait | None:
        """What it waits for, while it has no release of the minor that it follows."""
        return (
            follow.unchosen(self.spec.follow, self.following) if self.spec.follow and self.following else None
        )

    @property
    def unable(self) -> Wait | None:
        """That wait, if no run can start meanwhile."""
        found = self.following
        waits = found and not self.rollback and not (found.chosen and (found.checked or found.problem))
        return self.unchosen if waits else None

    @property
    def name(self) -> str:
        return self.upgrade.name

    @cached_property
    def run(self) -> Run | None:
        """The run that belongs to the spec as it is now. None if it needs a new one, or is invalid."""
        run = self.upgrade.status.run
        if run is None or run.inputs != self.inputs or (run.ended and self.retry) or self.rollback:
            return None
        # An abort of what is still to come is answered at once, by a run that halts as it starts.
        return None if self.due or (self.awaited and self.handed_on.abort) else run

    @property
    def awaited(self) -> dict[str, str]:
        """After a Complete run, the times in the spec that it did not cover."""
        run = self.upgrade.status.run
        complete = run and run.result == "Complete" and not run.rollback and not self.invalid
        return wishes.outstanding(self.spec, run) if run and complete else {}

    @property
    def retry(self) -> bool:
        """Whether one is asked for, with agentctl or in the spec."""
        run = self.upgrade.status.run
        return self.requests.retry or (run is not None and run.retry != (self.spec.retry or ""))

    @cached_property
    def handed_on(self) -> Requests:
        """The requests that a new run would take over."""
        return still_in_force(self.upgrade, self.inputs)

    @property
    def rollback(self) -> str:
        """The host that a person wants taken back, for which a new run is due. A later edit ends that."""
        run, seen = self.upgrade.status.run, self.requests.seen
        return self.requests.rollback if run and (seen or run).inputs == self.inputs else ""

    @property
    def unfinished(self) -> bool:
        return self.run is not None and self.run.ended is None

    @property
    def paused(self) -> bool:
        return self.requests.pause or (self.spec.paused and not (self.run and self.run.rollback))

    @cached_property
    def directories(self) -> DirectorySet | None:
        wanted = self.spec.directories
        return DirectorySet(self.name, digest(wanted), wanted) if wanted else None


def _following(goal: Goal, wish: Follow, snapshot: Snapshot) -> Goal:
    """No release is chosen while a run is going, halted or paused, unless a person has just ended that."""
    upgrade, requests, last = goal.upgrade, goal.requests, goal.upgrade.status.run
    members = [snapshot.members[name] for name in goal.selection.hosts] or list(snapshot.members.values())

    def with_release(following: Following) -> Goal:
        spec = follow.with_release(goal.spec, following)
        named = replace(upgrade, spec=replace(upgrade.spec, version=spec.version))
        return dataclasses.replace(
            goal, upgrade=named, spec=spec, inputs=inputs_hash(spec), following=following
        )

    seen = follow.observed(wish, upgrade, members, snapshot)
    present = with_release(seen)
    if seen.chosen is None or last is None:
        return with_release(follow.chosen(wish, seen, upgrade, members, snapshot, asked=True))
    asked = last.inputs != present.inputs or bool(last.ended and present.retry)
    undone = wishes.rolled_back_since(last, upgrade.status.skipped, snapshot)
    at_rest = last.result == "Complete" and not (last.rollback or undone)
    held = present.rollback or present.handed_on.abort or goal.spec.paused or requests.pause
    if held or not (asked or at_rest):
        return present
    moved = with_release(follow.chosen(wish, seen, upgrade, members, snapshot, asked))
    if asked or moved.inputs == present.inputs:
        return moved
    return dataclasses.replace(moved, due=f"{moved.spec.version} has soaked for {wish.soak}")


def _refuse_own_label(name: str, spec: UpgradeSpec) -> None:
    """Setting the label would change the selection, and so take the label off again, for ever."""
    selector, label = spec.hosts.selector if spec.hosts else None, PREPARED_LABEL_PREFIX + name
    if selector and label in (*selector.match_labels, *(each.key for each in selector.match_expressions)):
        raise BadInput(
            f"spec.hosts.selector uses {label}, which this Upgrade itself sets", "Select by another label."
        )


def goals_in_line(snapshot: Snapshot) -> list[Goal]:
    """Unfinished runs first, oldest first; then the rest by age. Every coordinator finds the same order."""

    def place(goal: Goal) -> tuple[bool, float, str]:
        since = goal.run.started if goal.run else goal.upgrade.metadata.creation_timestamp
        return not goal.unfinished, since.timestamp() if since else 0, goal.name

    living = (upgrade for upgrade in snapshot.upgrades.values() if not upgrade.metadata.deletion_timestamp)
    return sorted((Goal.of(upgrade, snapshot) for upgrade in living), key=place)


def next_run(goal: Goal, now: datetime) -> Run:
    """The run to follow the stored one, with the requests that outlive that."""
    last, requests = goal.upgrade.status.run, goal.handed_on
    run = Run(last.id + 1 if last else 1, goal.inputs, now, retry=goal.spec.retry or "")
    return replace(run, paused=requests.pause, skip=requests.skip)


def way_back(goal: Goal, now: datetime, version: str, hosts: tuple[str, ...]) -> Run:
    """A run that takes hosts back. A change of spec.retry that has not had its effect keeps it for later."""
    last, run = goal.upgrade.status.run, next_run(goal, now)
    run = replace(run, version=version, hosts=hosts, rollback=True, asked=goal.spec.version or "")
    return replace(run, retry=last.retry if last else run.retry)
