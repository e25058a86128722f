"""Follows a run until it ends, for `agentctl watch` and for the commands that start one.

This module only reads, so the run continues if the command is interrupted. It polls, because an API server that is
cut off could serve a stale watch, and an open watch would delay an API server that is shutting down.
"""

import argparse
import time
from collections.abc import Sequence
from typing import TextIO

from agent.api.errors import AgentError, BadInput
from agent.api.host import Host
from agent.api.meta import API_VERSION, Json, to_json
from agent.api.requests import ALL_HOSTS
from agent.api.run import Trigger
from agent.api.units import spoken
from agent.api.upgrade import Phase, Upgrade
from agent.api.upgradekinds import UPGRADE
from agent.api.validation import checked
from agent.api.waits import Code
from agent.cli.cluster.access import START_AN_AGENT, Connection, connect, coordinator_problem, is_outage
from agent.cli.cluster.judgement import (
    is_valid,
    run_is_due,
    upgrade_state,
    with_stale_marked_unknown,
)
from agent.cli.cluster.outcome import outcome
from agent.cli.cluster.progress import Progress, progress, progress_stream
from agent.cli.cluster.runview import Outage, RunView
from agent.cli.cluster.timeleft import time_left
from agent.cli.output import FAILED, about_upgrade, json_about, note, now, say_objects, say_prose
from agent.rollout.forecast.configdiff import k0sctl_changes
from agent.rollout.intent.goal import asked_for, inputs_hash

POLL = 0.5
API_PATIENCE = 30 * 60.0
# Seconds without a coordinator acting before a notice is printed, and before the command gives up on an
# Upgrade that no coordinator has picked up.
COORDINATOR_NOTICE = 15.0
COORDINATOR_PATIENCE = 120.0
# After a run halts, how many seconds to wait for the hosts that are still restarting.
SETTLING = 60.0
# For how many seconds a controller's restart explains an API that is down.
USUAL_OUTAGE = 120.0

# The runs that these start change nothing that k0sctl.yaml holds.
_UPKEEP = (Trigger.TIME, Trigger.CERTIFICATES, Trigger.REBOOT_SIGNAL)

_GOES_ON = "To follow it again, run `agentctl watch`.\nTo stop it, run `agentctl pause` or `agentctl abort`."

# How long to wait for the API at first. This is long enough for a single controller to fail at the default
# `healthTimeout` and to roll back.
FIRST_PATIENCE = 10 * 60.0


def watch(args: argparse.Namespace) -> int:
    """Run `agentctl watch`: follow the runs in progress, or report how the last run ended."""
    with connect(args) as cluster:
        hosts, upgrades = _first_look(cluster, args.upgrade)
        if not upgrades:
            raise AgentError("there is no Upgrade to watch", "Start one with `agentctl upgrade VERSION`.")
        current = _current(upgrades)
        for other in (upgrade_state(each, hosts) for each in upgrades if each not in current):
            if not other.ready:
                note(f"warning: Upgrade {other.upgrade.name} is {other.title}, and is not watched.")
        return _attach(cluster, current, args.json)


def _first_look(cluster: Connection, name: str | None) -> tuple[list[Host], list[Upgrade]]:
    """Read the Hosts and Upgrades, waiting for the API in case the run itself has just taken it down.

    Once the API has been seen down, other API errors are retried too, because a server that is starting may
    refuse any request.
    """
    deadline, away = time.monotonic() + FIRST_PATIENCE, False
    while True:
        try:
            return cluster.hosts(), cluster.upgrades(name)
        except AgentError as error:
            if isinstance(error, BadInput) or not (is_outage(error) or away) or time.monotonic() >= deadline:
                raise
            if not away:
                note(f"waiting up to {spoken(FIRST_PATIENCE)} for the API: {error.cause}")
            away = True
        time.sleep(POLL)


def _current(upgrades: Sequence[Upgrade]) -> list[Upgrade]:
    """Return the Upgrades to watch: the unfinished ones, with those that have an active run first.

    If all have ended, return the one that changed last.
    """
    phases = {each.name: upgrade_state(each, ()).phase for each in upgrades}
    going = [each for each in upgrades if phases[each.name] not in (Phase.COMPLETE, Phase.HALTED)]
    going.sort(key=lambda each: each.status.run is None or each.status.run.ended is not None)
    return going or [max(upgrades, key=_last_change)]


def _last_change(upgrade: Upgrade) -> float:
    """Return when the Upgrade last started a run, ended one or failed, as a Unix time. 0 means never."""
    run = upgrade.status.run
    # An Upgrade whose spec was refused has no run, so only its Failed condition says when it ended.
    failed = (c for c in upgrade.status.conditions if (c.type, c.status) == ("Failed", "True"))
    times = [*(each.last_transition_time for each in failed), *([run.ended or run.started] if run else [])]
    return max((each.timestamp() for each in times), default=0)


def follow(
    cluster: Connection,
    written: Sequence[Upgrade],
    as_json: bool,
    after_run: int = 0,
    rollback_of: str | None = None,
) -> int:
    """Follow the Upgrades that a command has just written, and return the exit status.

    Runs numbered `after_run` or lower are ignored. If a rollback was requested, `rollback_of` is the host's name or
    ALL_HOSTS. A completed rollback then counts as success, although it leaves the Upgrade Halted.
    """
    views = _to_their_ends(cluster, written, as_json, after_run, attached=False)
    return 0 if all(_succeeded(view, rollback_of) for view in views) else FAILED


def _attach(cluster: Connection, upgrades: Sequence[Upgrade], as_json: bool) -> int:
    """Follow each Upgrade until it is Complete or Halted, even through pauses and edits. Return the exit status."""
    views = _to_their_ends(cluster, upgrades, as_json, after_run=0, attached=True)
    return 0 if all(view.state.ready for view in views) else FAILED


def _to_their_ends(
    cluster: Connection, upgrades: Sequence[Upgrade], as_json: bool, after_run: int, attached: bool
) -> list[RunView]:
    """Show the progress and then the result of each Upgrade in turn, and return the last reading of each.

    `attached` is set for `agentctl watch`, which goes on through pauses and edits. Runs numbered `after_run` or
    lower are ignored.
    """
    ends = []
    for upgrade in upgrades:
        with about_upgrade(upgrade.name):
            try:
                with progress(as_json) as shown:
                    view = _Follower(cluster, upgrade, after_run, shown, attached).to_the_end()
            except KeyboardInterrupt:
                raise KeyboardInterrupt(f"stopped following, and the run goes on.\n{_GOES_ON}") from None
            _say_result(view, progress_stream(as_json))
        ends.append(view)
    if as_json:
        say_objects([json_about(view.upgrade.name, upgrade_json(view.upgrade)) for view in ends])
    return ends


def _succeeded(view: RunView, rollback_of: str | None) -> bool:
    """Whether the command that followed this run should exit with status 0.

    `rollback_of` is the host, or ALL_HOSTS, whose rollback was asked for, and that rollback must have completed.
    Otherwise the Upgrade must be Ready, paused, or only waiting until a new release is due.
    """
    run = view.upgrade.status.run
    if rollback_of:
        meant = run is not None and (
            bool(run.back_to or run.config_undo) if rollback_of == ALL_HOSTS else run.hosts == (rollback_of,)
        )
        return run is not None and meant and (run.rollback, run.result) == (True, "Complete")
    state = view.state
    return state.ready or (state.attended and (state.phase is Phase.PAUSED or _soaking(view.upgrade)))


def _may_wait_for_days(view: RunView) -> bool:
    """Whether the run has done what it can until a pause ends, or until the list of releases offers one."""
    status = view.upgrade.status
    if status.phase is Phase.PAUSED:
        return status.run is not None and status.run.ready is not None and not view.in_flight
    unusable = (
        status.follow and status.follow.unusable and Code.SOURCE in (wait.code for wait in status.waits)
    )
    return status.phase is Phase.PENDING and (bool(unusable) or _soaking(view.upgrade))


def _soaking(upgrade: Upgrade) -> bool:
    """Whether the Upgrade only waits for a new release to be old enough, or to be proven by another cluster."""
    found, codes = upgrade.status.follow, [wait.code for wait in upgrade.status.waits]
    awaited = found and not found.unusable and (found.due or (found.proof and found.proof.withheld))
    return bool(awaited) and codes == [Code.NOT_YET]


def _inputs(upgrade: Upgrade) -> str:
    """Hash the spec fields that start a run, including the followed release. Return "" for an invalid spec."""
    return inputs_hash(asked_for(upgrade)) if is_valid(upgrade) else ""


def _as_written(upgrade: Upgrade) -> str:
    """Hash the spec fields that start a run, to detect edits. Return "" for an invalid spec.

    The release chosen by `spec.follow` is left out, because choosing a new release is not an edit.
    """
    return inputs_hash(checked(upgrade.spec)) if is_valid(upgrade) else ""


def upgrade_json(upgrade: Upgrade) -> Json:
    """Return the complete Upgrade as JSON data, with its apiVersion and kind."""
    return {"apiVersion": API_VERSION, "kind": UPGRADE.name, **to_json(upgrade)}


def status_describes_run(upgrade: Upgrade, inputs: str, after_run: int) -> bool:
    """Return whether the Upgrade's status describes the run to follow, which has these inputs.

    Just after a write, the status still describes the previous run.
    """
    status, run = upgrade.status, upgrade.status.run
    if status.phase is None or not upgrade.observed or run_is_due(upgrade):
        return False
    # An Upgrade may have no run of its own if it waits for another Upgrade (Pending) or was refused (Halted).
    if status.phase is Phase.PENDING:
        return True
    if after_run and (run is None or run.id <= after_run):
        return False
    return status.phase is Phase.HALTED or (run is not None and run.inputs == inputs)


def _say_result(view: RunView, stream: TextIO) -> None:
    """Print any warnings and then the result, which goes last so that it stays on the screen."""
    found = outcome(view.state, view.hosts, view.slots)
    say_prose(*(f"warning: {each}" for each in view.state.warnings), colour="yellow", stream=stream)
    say_prose(*_k0sctl_advice(view), stream=stream)
    say_prose(found.headline, colour=found.colour, stream=stream)
    say_prose(*found.details, stream=stream)


def _k0sctl_advice(view: RunView) -> list[str]:
    """After a successful run, list the edits to k0sctl.yaml that keep k0sctl's next apply in line with it."""
    status = view.upgrade.status
    if not (view.state.ready and status.run) or status.run.trigger in _UPKEEP:
        return []
    changed = set(status.run.covered) - {*status.skipped, *status.absent}
    changes = [f"  - {change}" for change in k0sctl_changes(asked_for(view.upgrade), view.hosts, changed)]
    return changes and ["If k0sctl manages this cluster, edit k0sctl.yaml before its next apply:", *changes]


class _Follower:
    def __init__(
        self, cluster: Connection, written: Upgrade, after_run: int, shown: Progress, attached: bool
    ) -> None:
        self._cluster = cluster
        self._written = written
        self._inputs, self._edit = _inputs(written), _as_written(written)
        self._attached = attached
        self._after_run = after_run
        self._shown = shown
        self._told: set[str] = set()
        self._last_view: RunView | None = None
        # When each timed condition began: "away" (the API cannot be read), "unseen" (no coordinator has
        # picked up the Upgrade), "no coordinator" (it was picked up, but there is no coordinator now) and "halted".
        self._began: dict[str, float] = {}

    def to_the_end(self) -> RunView:
        while True:
            started = time.monotonic()
            view = self._look()
            if view and self._ended(view):
                return view
            # Poll less often in a cluster whose Hosts are slow to list.
            time.sleep(min(max(POLL, 2 * (time.monotonic() - started)), 10 * POLL))

    def _look(self) -> RunView | None:
        """Read the Upgrade, the Hosts and the Lease, or return None while the API is down.

        Raise an error if the Upgrade was deleted. An edit by someone else is an error too, except for `agentctl
        watch`.
        """
        name = self._written.name
        try:
            upgrade = self._cluster.client.get(UPGRADE, name)
            # An API server that has just started may answer 404 for the whole kind. Listing tells that apart
            # from a deleted Upgrade.
            upgrade = upgrade or next((u for u in self._cluster.upgrades() if u.name == name), None)
            hosts, lease = self._cluster.hosts(), self._cluster.lease()
            hosts = with_stale_marked_unknown(self._cluster, hosts, lease)
        except AgentError as error:
            self._note_outage(error)
            return None
        self._lasted("away", False)
        if upgrade is None or upgrade.metadata.uid != self._written.metadata.uid:
            raise AgentError(
                f"Upgrade {name} was deleted",
                "Hosts that are already restarting will finish, and no other will begin.",
            )
        self._inputs = _inputs(upgrade)
        if (edit := _as_written(upgrade)) != self._edit:
            if not self._attached:
                remedy = "`agentctl watch` follows it as it is now."
                raise AgentError(f"Upgrade {name} was changed by someone else", remedy)
            self._edit = edit
            self._shown.tell(f"Upgrade {name} has been changed")
        run = upgrade.status.run
        followed = run is not None and run.inputs == self._inputs and run.id > self._after_run
        self._last_view = RunView(upgrade, hosts, lease, now(), run if followed else None)
        return self._last_view

    def _note_outage(self, error: AgentError) -> None:
        """Show that the API cannot be read, and raise an error if that has lasted too long."""
        # No coordinator can act while the API is down, so restart the timers that wait for one.
        self._began.pop("unseen", None)
        self._began.pop("no coordinator", None)
        if (away := self._lasted("away", True)) >= API_PATIENCE:
            raise AgentError(
                f"the cluster could not be read for {spoken(API_PATIENCE)}: {error.cause}",
                "Run `agentctl status` on a controller.",
            ) from error
        usual = self._last_view if away < USUAL_OUTAGE else None
        self._shown.show_outage(Outage(error.cause, usual.restarting_controller if usual else None))

    def _ended(self, view: RunView) -> bool:
        """Show the run's progress, and return whether there is nothing more to follow."""
        upgrade, status = view.upgrade, view.upgrade.status
        seen = status_describes_run(upgrade, self._inputs, self._after_run)
        self._check_coordinator(view, seen)
        if not seen:
            return False
        estimable = view.run and view.state.attended
        self._shown.show_run(view, time_left(upgrade, view.hosts, view.at) if estimable else None)
        if status.phase is Phase.HALTED:
            return self._has_settled(view)
        self._lasted("halted", False)
        return status.phase is Phase.COMPLETE or (not self._attached and _may_wait_for_days(view))

    def _has_settled(self, view: RunView) -> bool:
        """Whether the hosts of a halted run have finished their turns, or have had enough time to do so."""
        run = view.upgrade.status.run
        if self._attached and run and run.ended and (now() - run.ended).total_seconds() >= SETTLING:
            return True
        return not view.in_flight or self._lasted("halted", True) >= SETTLING

    def _check_coordinator(self, view: RunView, seen: bool) -> None:
        """Warn, and later give up, if no coordinator picks the Upgrade up or the coordinator has gone.

        `seen` says whether the status describes the run that is followed.
        """
        problem = coordinator_problem(view.lease)
        unseen = self._lasted("unseen", not seen)
        detail = f": {problem}" if problem else ""
        cause = f"no coordinator has picked Upgrade {view.upgrade.name} up{detail}"
        if not seen and unseen >= COORDINATOR_PATIENCE:
            raise AgentError(cause, f"It is stored, and starts when one does. {START_AN_AGENT}")
        if not seen and unseen >= COORDINATOR_NOTICE:
            self._once("unseen", f"{cause}. {START_AN_AGENT}")
        no_coordinator = self._lasted("no coordinator", seen and bool(problem))
        if no_coordinator >= API_PATIENCE:
            raise AgentError(f"nothing has moved for {spoken(API_PATIENCE)}: {problem}", START_AN_AGENT)
        if no_coordinator > COORDINATOR_NOTICE:
            self._once("no coordinator", f"{problem}. {START_AN_AGENT}")

    def _lasted(self, condition: str, holds: bool) -> float:
        """Return for how many seconds the condition has held. If it does not hold, reset its timer."""
        if not holds:
            self._began.pop(condition, None)
            return 0
        return time.monotonic() - self._began.setdefault(condition, time.monotonic())

    def _once(self, key: str, text: str) -> None:
        """Print the text, unless a notice with this key has been printed already."""
        if key not in self._told:
            self._told.add(key)
            self._shown.tell(text)
