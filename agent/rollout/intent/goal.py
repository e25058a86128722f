"""An Upgrade as the coordinator reads it: its spec checked, its hosts looked up, and its release chosen."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import msgspec
from msgspec.structs import replace

from agent.api.errors import BadInput
from agent.api.host import DirectorySet, HostStatus, State, WantedConfig
from agent.api.meta import PREPARED_LABEL_PREFIX, digest, to_json
from agent.api.records import KnownFailure
from agent.api.requests import Expedite, Requests, requests_for, still_in_force, unanswered_expedite
from agent.api.run import Plan, Run, RunPhase, Trigger
from agent.api.upgrade import Expedited, Failure, Follow, Following, Phase, Upgrade, UpgradeSpec
from agent.api.upgradekinds import refuse_unknown_fields
from agent.api.validation import checked, refuse_empty_hosts
from agent.api.waits import Wait
from agent.k0s.version import Version
from agent.rollout.cluster.selection import Selection, select_in
from agent.rollout.cluster.snapshot import Cluster, Member
from agent.rollout.intent import follow
from agent.rollout.intent.decisions import Decider, in_key_order
from agent.rollout.intent.failures import failure_among, run_key, runs_of
from agent.rollout.intent.proof import Proof
from agent.rollout.intent.schedule import Schedule


def inputs_hash(spec: UpgradeSpec) -> str:
    """Hash the fields whose change starts a new run. Other fields, such as timeouts, apply to the run under way."""
    # Hash these two as text, because an empty value means something in a label or a config.
    hosts = spec.hosts and repr(in_key_order(to_json(spec.hosts)))
    config = spec.config and (repr(in_key_order(spec.config.change)), spec.config.force)
    later = ({name: each} for name in ("restart", "reboot") if (each := getattr(spec, name)))
    source = [follow.source_of(spec.follow)] if spec.follow else []
    return digest(
        spec.version, spec.binaries, hosts, spec.directories, config, *spec.bundles, *later, *source
    )


def asked_for(upgrade: Upgrade) -> UpgradeSpec:
    """Return the Upgrade's validated spec, with the followed release filled in. Raises BadInput."""
    return follow.with_release(checked(upgrade.spec), upgrade.status.follow)


@lru_cache(maxsize=512)
def _checked(encoded: bytes) -> tuple[UpgradeSpec, str]:
    """Return the validated spec and its inputs hash.

    Cached, since a spec is read on every pass and seldom changes.
    """
    spec = checked(msgspec.json.decode(encoded, type=UpgradeSpec))
    return spec, inputs_hash(spec)


@dataclass(frozen=True)
class Goal:
    """What one Upgrade asks for now."""

    # With `spec.follow`, the chosen release is filled in as the version in both `upgrade` and `spec`.
    upgrade: Upgrade
    spec: UpgradeSpec
    # Why the spec cannot be used. None if it can.
    invalid: str | None
    inputs: str
    requests: Requests
    selection: Selection
    # The failed releases of the whole cluster.
    known_failures: tuple[KnownFailure, ...] = ()
    following: Following | None = None
    # Why the followed release has just changed, if no edit or retry caused that.
    release_news: str | None = None
    # What must prove the chosen release before its first restart. None if it needs no proof.
    proof: Proof | None = None
    # By host, the Upgrade that decides its version.
    deciders: Mapping[str, Decider] = field(default_factory=dict)
    # The plan of the run that is due to start, if a trigger has made one.
    plan: Plan | None = None
    # The answer to the last request to skip a soak or the windows, as the status should hold it.
    expedited: Expedited | None = None

    @classmethod
    def of(cls, upgrade: Upgrade, snapshot: Cluster, failures: tuple[KnownFailure, ...] = ()) -> "Goal":
        """Build the goal from this Upgrade alone. `triggers.table.intent_of` adds the deciders and the plan."""
        requests = requests_for(upgrade)
        try:
            refuse_unknown_fields(upgrade)
            refuse_empty_hosts(upgrade)
            spec, inputs = _checked(msgspec.json.encode(upgrade.spec))
            _refuse_own_label(upgrade.name, spec)
        except BadInput as error:
            return cls(upgrade, upgrade.spec, str(error), "", requests, Selection(()), failures)
        goal = cls(upgrade, spec, None, inputs, requests, select_in(spec, snapshot), failures)
        goal = dataclasses.replace(goal, expedited=upgrade.status.expedited)
        if spec.follow:
            goal = _with_follow_state(goal, spec.follow, snapshot)
        elif request := unanswered_expedite(upgrade, snapshot.now):
            goal = _with_expedite_answer(goal, request, _expedite_refusal(goal, request))
        return _without_outdated_expedite(goal)

    @property
    def name(self) -> str:
        return self.upgrade.name

    @property
    def last_run(self) -> Run | None:
        """The run in the status, whether or not it is for the present spec."""
        return self.upgrade.status.run

    @property
    def run(self) -> Run | None:
        """The run that belongs to the spec as it is now. None if a new run is due, or the spec is invalid."""
        run = self.last_run
        current = run and run.inputs == self.inputs and run.phase is not RunPhase.SUPERSEDED
        return run if current and self.plan is None else None

    @property
    def unfinished(self) -> bool:
        return self.run is not None and self.run.ended is None

    @cached_property
    def failures(self) -> tuple[Failure, ...]:
        """The releases that have failed in this cluster, and that nobody has asked to retry since."""
        return tuple(each.failure for each in self.known_failures if not each.retried)

    @property
    def failure_after_completion(self) -> Failure | None:
        """A failure of the spec's release or config in one of this Upgrade's own runs.

        It halts even a run that is Complete, since k0s can crash after the last host is done.
        """
        keys = {run_key(self.upgrade, run) for run in runs_of(self.upgrade)} if self.failures else set()
        own = (each for each in self.failures if each.key in keys)
        return failure_among(self.spec, [self.spec.version or ""], own)

    @property
    def awaited(self) -> dict[str, str]:
        """The `restart.after` and `reboot.after` times that the last run, if Complete, did not cover."""
        run = self.last_run
        complete = run and run.phase is RunPhase.COMPLETE and not run.rollback and not self.invalid
        return times_outstanding(self.spec, run) if run and complete else {}

    @property
    def is_expedited(self) -> bool:
        """Whether a person has asked for the present run, or the one that is due, with `agentctl upgrade`."""
        answer, last = self.expedited, self.last_run
        number = self.run.id if self.run else last.id + 1 if last else 1
        return answer is not None and (answer.run, answer.inputs) == (number, self.inputs)

    def schedule(self, snapshot: Cluster) -> Schedule:
        """Return when hosts may restart. A request to upgrade now lifts the maintenance windows for one run."""
        at_once = self.expedited is not None and self.expedited.now and self.is_expedited
        return Schedule(self.upgrade, () if at_once else self.spec.windows, snapshot)

    def decides(self, host: str) -> bool:
        """Whether this Upgrade may change the host's version. Of several that select a host, the last changed wins."""
        decider = self.deciders.get(host)
        return decider is None or decider.uid == self.upgrade.metadata.uid

    @property
    def release_wait(self) -> Wait | None:
        """The wait to report until the release list offers a version of the followed minor."""
        if self.spec.follow is None or self.following is None:
            return None
        return follow.release_wait(self.spec.follow, self.following)

    @property
    def lacks_release(self) -> bool:
        """Whether no forward run can start, because the followed list has yet to supply a release."""
        found = self.following
        return found is not None and not (found.chosen and (found.checked or found.problem))

    @property
    def retry(self) -> bool:
        """Whether a retry is asked for, with agentctl or in the spec."""
        run = self.last_run
        return self.requests.retry or (run is not None and run.retry != (self.spec.retry or ""))

    @cached_property
    def inherited_requests(self) -> Requests:
        """The requests made with agentctl, such as skips and an abort, that still apply to a new run."""
        return still_in_force(self.upgrade, self.inputs)

    @property
    def rollback(self) -> str | None:
        """The host that a person has asked to roll back, ALL_HOSTS, or None. A later edit ends the request."""
        run, seen = self.last_run, self.requests.seen
        stands = run is not None and (seen or run).inputs == self.inputs
        return self.requests.rollback if stands and self.requests.rollback else None

    @cached_property
    def directories(self) -> DirectorySet | None:
        """`spec.directories` in the form that goes into a Host's spec, with a hash that the host reports back."""
        wanted = self.spec.directories
        return DirectorySet(self.name, digest(wanted), wanted) if wanted else None

    @cached_property
    def wanted_config(self) -> WantedConfig | None:
        """`spec.config` in the form that goes into a controller's Host, which compares its k0s.yaml with it."""
        if self.invalid or self.spec.config is None:
            return None
        change = self.spec.config.change
        return WantedConfig(self.name, digest(repr(in_key_order(change))), change)


def times_asked(spec: UpgradeSpec) -> dict[str, str]:
    """Return `restart.after` and `reboot.after`, where set, under the keys "restart" and "reboot"."""
    parts = {"restart": spec.restart, "reboot": spec.reboot}
    return {name: part.after for name, part in parts.items() if part and part.after}


def times_outstanding(spec: UpgradeSpec, run: Plan) -> dict[str, str]:
    """Return the spec's restart and reboot times that had not yet come when the run started."""
    done = {"restart": run.restart_after, "reboot": run.reboot_after}
    return {name: after for name, after in times_asked(spec).items() if after != done[name]}


def rolled_back_locally(goal: Goal, snapshot: Cluster) -> list[Member]:
    """Return the hosts that `agentctl rollback --local` has taken below this Complete Upgrade's version."""
    run, target = goal.last_run, Version.of(goal.spec.version or "")
    if run is None or target is None:
        return []
    members = (snapshot.members.get(name) for name in run.covered if name not in goal.upgrade.status.skipped)
    back = (each for each in members if each and _was_rolled_back_by_hand(each.status))
    below = (each for each in back if each.version and each.version < target and goal.decides(each.name))
    return [each for each in below if not _overruled_while_absent(each, run)]


def _overruled_while_absent(member: Member, run: Run) -> bool:
    """Whether a person asked for this run after the host's local rollback, and the run went on without the host.

    Such a host still reports its rollback when it returns, though it is only behind.
    """
    earlier = any(turn.ended < run.started for turn in member.status.turns[-1:])
    return earlier and member.name in run.absent and run.trigger in (Trigger.EDIT, Trigger.RETRY)


def _was_rolled_back_by_hand(status: HostStatus) -> bool:
    """Whether the host's rollback was a local one, since a failed turn also leaves the phase RolledBack.

    An agent older than 0.2.0 reports no turns, so its rollbacks all count as local.
    """
    return status.phase is State.ROLLED_BACK and all(turn.local for turn in status.turns[-1:])


def _with_follow_state(goal: Goal, wanted: Follow, snapshot: Cluster) -> Goal:
    """Return the goal with the release that `spec.follow` picks now, and the `provenBy` check if that needs one."""
    members = [snapshot.members[name] for name in goal.selection.hosts] or list(snapshot.members.values())
    stored = goal.upgrade.status.follow
    follower = follow.Follower(
        wanted, members, goal.known_failures, snapshot, stored.proof if stored else None
    )
    goal = _with_requested_or_due_release(goal, follower, snapshot)
    needs_proof = goal.following is not None and follower.needs_proof(goal.following)
    return dataclasses.replace(goal, proof=follower.proof) if needs_proof else goal


def _with_requested_or_due_release(goal: Goal, follower: follow.Follower, snapshot: Cluster) -> Goal:
    """Pick the release for `spec.follow`: one that a person has asked for with agentctl, or else one that is due."""
    seen = follower.observed(goal.upgrade)
    request = unanswered_expedite(goal.upgrade, snapshot.now)
    if request and follower.has_read_since(request.at):
        goal, seen = _with_requested_release(goal, request, follower, seen)
    present = _with_release(goal, seen)
    # Until its run starts, the release that a person named is not replaced by a newer one whose soak is over.
    if present.is_expedited and present.run is None and follower.without_withdrawn(seen) == seen:
        return present
    return _with_due_release(goal, follower, seen, snapshot)


def _with_due_release(goal: Goal, follower: follow.Follower, seen: Following, snapshot: Cluster) -> Goal:
    """Drop a release that was withdrawn, and pick one that has been on offer for as long as `follow.soak` asks.

    No new release is picked while a run is under way or halted, unless a person has just edited or retried the
    Upgrade. A pause keeps the release that is already picked.
    """
    present, last = _with_release(goal, seen), goal.last_run
    if last is None:
        return _with_release(goal, follower.chosen(follower.without_withdrawn(seen), asked=True))
    if present.rollback or present.inherited_requests.abort:
        return present
    asked, withdrawal = _person_asks_anew(present, last), follower.withdrawal(seen)
    if asked or _has_yet_to_restart(present, last, snapshot):
        seen = follower.without_withdrawn(seen)
    if seen.chosen is None or _may_choose_again(present, asked, snapshot):
        seen = follower.chosen(seen, asked)
    moved = _with_release(goal, seen)
    if asked or moved.inputs == present.inputs:
        return moved
    soaked = f"{moved.spec.version} has soaked for {follower.follow.soak}"
    return dataclasses.replace(moved, release_news=soaked if last.ended else withdrawal or soaked)


def _person_asks_anew(goal: Goal, last: Run) -> bool:
    """Whether a person has edited or retried the Upgrade since its last run."""
    # A run whose release was withdrawn, with none to take its place, has ended as Superseded.
    edited = last.inputs != goal.inputs and last.phase is not RunPhase.SUPERSEDED
    return edited or bool(last.ended and goal.retry)


def _may_choose_again(goal: Goal, asked: bool, snapshot: Cluster) -> bool:
    """Whether `spec.follow` may pick a newer release now. `asked` says that a person has just edited or retried."""
    return not goal.schedule(snapshot).pause and (asked or _is_cleanly_complete(goal, snapshot))


def _with_release(goal: Goal, following: Following) -> Goal:
    """Return the goal as if its spec named the release that `spec.follow` has picked."""
    spec = follow.with_release(goal.spec, following)
    named = replace(goal.upgrade, spec=replace(goal.upgrade.spec, version=spec.version))
    return dataclasses.replace(goal, upgrade=named, spec=spec, inputs=inputs_hash(spec), following=following)


def _with_requested_release(
    goal: Goal, request: Expedite, follower: follow.Follower, seen: Following
) -> tuple[Goal, Following]:
    """Answer `agentctl upgrade` on an Upgrade with `spec.follow`, and pick the named release unless that is refused."""
    present = _with_release(goal, seen)
    refusal = _expedite_refusal(present, request)
    if request.release and refusal is None:
        try:
            seen = follower.taken(seen, request.release, halted=goal.upgrade.status.phase is Phase.HALTED)
        except BadInput as error:
            refusal = str(error)
    answer = _with_expedite_answer(_with_release(goal, seen), request, refusal).expedited
    return dataclasses.replace(goal, expedited=answer), seen


def _expedite_refusal(goal: Goal, request: Expedite) -> str | None:
    """Return why a person's request to upgrade without the usual wait is refused, or None if it is granted."""
    if request.generation != goal.upgrade.metadata.generation:
        return "its spec was changed meanwhile. Run the command again."
    last = goal.last_run
    if goal.rollback or (last and last.rollback and not last.ended):
        return "a rollback is under way, and goes first. Follow it with `agentctl watch`."
    return None


def _with_expedite_answer(goal: Goal, request: Expedite, refusal: str | None) -> Goal:
    """Return the goal with the answer to a person's request to skip the soak time or the maintenance windows.

    A granted request applies to one run only: the unfinished one that installs the version, or else the next one.
    """
    if refusal:
        # A refused request takes nothing away from an earlier one that was granted.
        answer = replace(
            goal.expedited or Expedited(request.id, request.asked_by), id=request.id, refusal=refusal
        )
        return dataclasses.replace(goal, expedited=answer)
    run, last, number = goal.run, goal.last_run, None
    if run is None or (run.ended and goal.retry):
        number = last.id + 1 if last else 1
    elif not run.ended and run.work.release:
        number = run.id
    still_now = goal.expedited is not None and goal.expedited.now and goal.is_expedited
    answer = Expedited(
        request.id, request.asked_by, run=number, inputs=goal.inputs, now=request.now or still_now
    )
    return dataclasses.replace(goal, expedited=answer)


def _without_outdated_expedite(goal: Goal) -> Goal:
    """Cancel a granted request to skip the soak time or the windows, once the spec has been edited.

    Otherwise the request would apply again when a later edit restores the spec.
    """
    answer = goal.expedited
    if answer is None or answer.inputs in (None, goal.inputs):
        return goal
    return dataclasses.replace(goal, expedited=replace(answer, run=None, inputs=None, now=False))


def _is_cleanly_complete(goal: Goal, snapshot: Cluster) -> bool:
    """Whether the last run went forward and is Complete, and no host has failed or been rolled back since."""
    run = goal.last_run
    if run is None or run.phase is not RunPhase.COMPLETE or run.rollback:
        return False
    return not (goal.failure_after_completion or rolled_back_locally(goal, snapshot))


def _has_yet_to_restart(goal: Goal, run: Run, snapshot: Cluster) -> bool:
    """Whether the run is to install a release and has restarted no host yet.

    A restart order that is still open on a Host counts as a restart, since the host may have accepted it unseen.
    """
    if run.ended or run.halt or run.begun or not run.work.release:
        return False
    key = run_key(goal.upgrade, run)
    ordered = (host for host in snapshot.hosts.values() if host.spec.order.run == key)
    return not any(
        not host.spec.order.closed or host.status.journal >= host.spec.order.id for host in ordered
    )


def _refuse_own_label(name: str, spec: UpgradeSpec) -> None:
    """Refuse a selector on the label that this Upgrade sets.

    Setting the label would change the selection, which would take the label off again, for ever.
    """
    selector, label = spec.hosts.selector if spec.hosts else None, PREPARED_LABEL_PREFIX + name
    if selector and label in (*selector.match_labels, *(each.key for each in selector.match_expressions)):
        raise BadInput(
            f"spec.hosts.selector uses {label}, which this Upgrade itself sets", "Select by another label."
        )
