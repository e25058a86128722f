"""`agentctl pause` creates a Freeze, and `agentctl resume` deletes the Freezes that `pause` made."""

import argparse
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial

from agent.api import formats
from agent.api.errors import AgentError, BadInput
from agent.api.freeze import PAUSE_LABEL, REASON, Freeze, FreezeSpec
from agent.api.meta import Json, to_json
from agent.api.requests import REQUESTER_ANNOTATION
from agent.api.rules import enforce
from agent.api.units import moment, seconds, some
from agent.api.upgrade import Phase, Upgrade
from agent.api.upgradekinds import FREEZE
from agent.cli.cluster import freezes
from agent.cli.cluster.access import Connection, connect, message_of, phase_of, warn_if_no_coordinator
from agent.cli.cluster.fleet import ClusterOutcome, on_every_context
from agent.cli.cluster.requester import asker, confirm_runs, effects_of, record, server_time
from agent.cli.cluster.steer import has_active_or_due_run
from agent.cli.output import answer, now
from agent.kube.client import ignoring


def pause(args: argparse.Namespace) -> int:
    until, length = _until(args.until), None if args.duration is None else length_of(args.duration, "--for")
    enforce(REASON, args.reason, "--reason")
    act = partial(_pause, args, until, length)
    if args.all_contexts:
        return on_every_context(args, lambda cluster: _in_one_line(*act(cluster)))
    with connect(args) as cluster:
        result, lines = act(cluster)
        answer(args.json, result, f"Cluster: {cluster.described}", *lines)
    return 0


def _pause(
    args: argparse.Namespace, until: datetime | None, length: timedelta | None, cluster: Connection
) -> tuple[Json, list[str]]:
    """Pause one cluster, and return the result as JSON data and as lines."""
    upgrades = cluster.upgrades(args.upgrade)
    spec = FreezeSpec(
        until=server_time(cluster.client) + length if length else until,
        reason=args.reason,
        upgrades=(upgrades[0].name,) if args.upgrade else None,
    )
    freeze = freezes.until_acknowledged(cluster, _stored_pause(cluster, spec))
    subject = f"Upgrade {upgrades[0].name}" if args.upgrade else "The cluster"
    message = f"{subject} is paused by {freeze.described}"
    _record(cluster, "pause", upgrades or [freeze], message)
    busy = [slot.host for slot in cluster.slots() if spec.covers(slot.upgrade)]
    finishing = f", though {some(busy)} may finish a turn that has begun" if busy else ""
    result = {"request": "pause", "upgrade": args.upgrade, "freeze": freezes.freeze_json(freeze)}
    lines = [message, f"No new turn begins{finishing}.", freezes.how_to_end(freeze)]
    return result | {"inFlight": busy, "message": message}, lines


def _in_one_line(result: Json, lines: list[str]) -> ClusterOutcome:
    return ClusterOutcome(" ".join(f"{line.removesuffix('.')}." for line in lines), result)


def _until(text: str | None) -> datetime | None:
    if text is None:
        return None
    until = moment(enforce(formats.MOMENT, text, "--until"))
    if until <= now():
        raise BadInput(f"--until {text} has passed already")
    return until


def length_of(text: str, flag: str) -> timedelta:
    """Parse the duration that a flag gives, to whole seconds, and refuse one that is shorter than a second."""
    if seconds(enforce(formats.LIFETIME, text, flag)) < 1:
        raise BadInput(f"{flag} must be at least 1s")
    return timedelta(seconds=round(seconds(text)))


def _stored_pause(cluster: Connection, spec: FreezeSpec) -> Freeze:
    """Create a Freeze for this pause, or reuse an identical one, and delete the pauses that have expired.

    Each pause has its own Freeze, so that a short pause never shortens an earlier, longer one.
    """
    earlier = list(filter(freezes.is_pause, freezes.stored_freezes(cluster)))
    if same := next((each for each in earlier if each.spec == spec), None):
        return same
    metadata = {
        "name": f"pause-{secrets.token_hex(3)}",
        "labels": {PAUSE_LABEL: "true"},
        "annotations": {REQUESTER_ANNOTATION: asker(cluster.client)},
    }
    given = {key: value for key, value in to_json(spec).items() if value}
    freeze = freezes.create_freeze(cluster, {"metadata": metadata, "spec": given})
    # A failed cleanup must not fail the pause. Expiry is judged by the API server's clock (the new Freeze's
    # creation time), because this machine's clock may be fast.
    with suppress(AgentError):
        created = freeze.metadata.creation_timestamp
        _delete(cluster, [each for each in earlier if created and each.spec.has_ended(created)])
    return freeze


def resume(args: argparse.Namespace) -> int:
    name = args.upgrade and args.upgrade.lower()
    if args.all_contexts:
        return on_every_context(
            args,
            lambda cluster: _in_one_line(*_resume(cluster, _Resumption.of(cluster, name))),
            lambda cluster: effects_of(cluster, _Resumption.of(cluster, name).going_on()),
        )
    with connect(args) as cluster:
        found = _Resumption.of(cluster, name)
        confirm_runs(cluster, args, found.going_on)
        result, lines = _resume(cluster, found)
    answer(args.json, result, *lines)
    return 0


@dataclass(frozen=True)
class _Resumption:
    """What `resume` would do in one cluster."""

    name: str | None
    # The Freezes to delete, and the Freezes that stay in force.
    pauses: list[Freeze]
    remaining: list[Freeze]
    upgrades: list[Upgrade]

    @classmethod
    def of(cls, cluster: Connection, name: str | None) -> "_Resumption":
        """Work out which Freezes `resume` would delete for the named Upgrade or, with no name, for the cluster."""
        stored = freezes.stored_freezes(cluster)
        pauses = _pauses_meant(freezes.not_ended(filter(freezes.is_pause, stored)), name)
        upgrades = _upgrades_meant(cluster, name, must_exist=not pauses)
        remaining = [each for each in freezes.in_force(stored, name) if each not in pauses]
        if not pauses:
            _refuse_if_held(remaining, upgrades)
        return cls(name, pauses, remaining, upgrades)

    def freed(self) -> list[Upgrade]:
        """Return the Upgrades that the pauses to be deleted are holding now."""
        return [each for each in self.upgrades if freezes.in_force(self.pauses, each.name)]

    def going_on(self) -> list[Upgrade]:
        """Return the freed Upgrades that have a run to go on with, and so may restart hosts."""
        return list(filter(has_active_or_due_run, self.freed()))


def _resume(cluster: Connection, found: _Resumption) -> tuple[Json, list[str]]:
    """Delete the pauses, and return the result as JSON data and as lines."""
    freed, deleted = found.freed(), [each.name for each in found.pauses]
    _delete(cluster, found.pauses)
    message = f"Deleted Freeze {some(deleted)}." if deleted else "Nothing was paused."
    _record(cluster, "resume", freed or found.pauses, message)
    warn_if_no_coordinator(cluster)
    result = {"request": "resume", "upgrade": found.name, "deleted": deleted}
    still = {"stillInForce": list(map(freezes.freeze_json, found.remaining)), "message": message}
    return result | still, [message, *_remaining_holds(found.remaining, found.upgrades)]


def _upgrades_meant(cluster: Connection, name: str | None, must_exist: bool) -> list[Upgrade]:
    """Return the named Upgrade, or all Upgrades if there is no name.

    A missing Upgrade is an error only with `must_exist`, because a pause can outlive the Upgrade that it
    names.
    """
    return [each for each in cluster.upgrades(name if must_exist else None) if name in (None, each.name)]


def _pauses_meant(pauses: Sequence[Freeze], upgrade: str | None) -> list[Freeze]:
    """Return the pauses that `resume` should delete.

    With a name, these are that Upgrade's pauses. Without one, they are the cluster-wide pauses or, if there
    are none, the pauses of the only paused Upgrade.
    """
    scope = (upgrade,) if upgrade else None
    exact = [each for each in pauses if each.spec.upgrades == scope]
    if exact or upgrade:
        return exact
    names = sorted({name for each in pauses for name in each.spec.upgrades or ()})
    if len(names) > 1:
        raise BadInput(f"more than one Upgrade is paused: {', '.join(names)}", "Choose with --upgrade NAME.")
    return list(pauses)


def _refuse_if_held(remaining: Sequence[Freeze], upgrades: Sequence[Upgrade]) -> None:
    """Raise an error if there is no pause to end but something else holds an Upgrade, so that `resume` fails."""
    paused = (
        f"Upgrade {each.name}: {message_of(each)}" for each in upgrades if phase_of(each) is Phase.PAUSED
    )
    if holds := _remaining_holds(remaining, upgrades) or list(paused):
        raise AgentError(
            "there is no such pause to end, but something else is holding a run", "\n".join(holds)
        )


def _remaining_holds(remaining: Sequence[Freeze], upgrades: Sequence[Upgrade]) -> list[str]:
    """Describe what still keeps hosts from restarting after `resume`: other Freezes, and `spec.paused`."""
    lines = []
    for freeze in remaining:
        lines.append(f"Still in force: {freeze.described}")
        lines.append(f"{freezes.what_it_holds(freeze)} {freezes.how_to_end(freeze)}")
    return lines + [
        f"Upgrade {each.name} is paused by its spec. Set `paused: false` in its manifest, and apply that."
        for each in upgrades
        if each.spec.paused
    ]


def _delete(cluster: Connection, pauses: Sequence[Freeze]) -> None:
    for each in pauses:
        with ignoring(404):
            cluster.client.delete(FREEZE, each.name)


def _record(cluster: Connection, request: str, subjects: Sequence[Upgrade | Freeze], message: str) -> None:
    """Create an Event for the request on each of these objects."""
    for subject in subjects:
        record(cluster.client, subject, request, message)
