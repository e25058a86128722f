"""A user's requests for a run: abort, retry, skip and rollback, and the request to start one sooner.

Requests are stored in annotations, so that re-applying a manifest does not undo them.
"""

from datetime import datetime, timedelta
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from agent.api.meta import GROUP, Data
from agent.api.run import Run
from agent.api.upgrade import Upgrade

# On an Upgrade: `Requests` as JSON.
REQUESTS_ANNOTATION = f"{GROUP}/requests"
# The id of the slot that a user gave up with `agentctl release`. It is on the Host, because a slot can
# outlive its Upgrade.
RELEASED_ANNOTATION = f"{GROUP}/released"
# On an Upgrade: who last changed its spec, and who last asked for a retry or a rollback. agentctl writes
# these names, and nothing verifies them.
EDITOR_ANNOTATION = f"{GROUP}/edited-by"
REQUESTER_ANNOTATION = f"{GROUP}/requested-by"
# On an Upgrade: `Expedite` as JSON.
EXPEDITE_ANNOTATION = f"{GROUP}/expedite"
# An `Expedite` that no coordinator has answered by then is void, so that it cannot start a run days later.
EXPEDITE_LASTS = timedelta(minutes=5)
# Stands for every host in `Requests.rollback`.
ALL_HOSTS = "*"


class SeenSpec(Data):
    """The spec as it was when a request was made. It shows whether an edit came before or after the request."""

    inputs: str
    version: str
    retry: str


class Requests(Data, omit_defaults=True):
    run: int
    # k0s-agent 0.2.0 stored a pause here. The coordinator converts it into a Freeze.
    pause: bool = False
    abort: bool = False
    retry: bool = False
    skip: tuple[str, ...] = ()
    # The host to roll back to its previous binary, or ALL_HOSTS.
    rollback: str = ""
    # None means the spec that the run began with.
    seen: SeenSpec | None = None


class Expedite(Data, omit_defaults=True):
    """A request to upgrade sooner than the spec would. The coordinator answers it once, in `status.expedited`."""

    id: str
    at: Annotated[datetime, msgspec.Meta(tz=True)]
    asked_by: str
    # The generation of the spec that the person saw.
    generation: int
    # Under spec.follow, the release to take with no soak. It may be abbreviated, as 1.36 is.
    release: str | None = None
    # Whether the run is to ignore the windows.
    now: bool = False


def unanswered_expedite(upgrade: Upgrade, now: datetime) -> Expedite | None:
    """Return the Upgrade's request to start sooner, if it is recent and the coordinator has not answered it."""
    try:
        request = msgspec.json.decode(upgrade.metadata.annotations[EXPEDITE_ANNOTATION], type=Expedite)
    except (KeyError, msgspec.DecodeError, RecursionError):
        return None
    answer = upgrade.status.expedited
    answered = answer is not None and answer.id == request.id
    return None if answered or abs(now - request.at) > EXPEDITE_LASTS else request


def stored_requests(upgrade: Upgrade) -> str:
    """Return the requests annotation, or the status's copy if the annotation is gone."""
    return upgrade.metadata.annotations.get(REQUESTS_ANNOTATION, upgrade.status.requests)


def requests_for(upgrade: Upgrade) -> Requests:
    """Return the requests for the Upgrade's current run.

    If no readable requests name that run, return those that the run inherited from the previous run.
    """
    run = upgrade.status.run
    inherited = Requests(run.id, pause=run.paused, skip=run.skip) if run else Requests(0)
    if not (text := stored_requests(upgrade)):
        return inherited
    try:
        found = msgspec.json.decode(text, type=Requests)
    except (msgspec.DecodeError, RecursionError):
        return inherited
    return found if found.run == inherited.run else inherited


def requester(upgrade: Upgrade) -> str:
    """Return who asked for the retry or the rollback of the current run, as agentctl recorded it."""
    run, _, who = upgrade.metadata.annotations.get(REQUESTER_ANNOTATION, "").partition(" ")
    return who[:200] if run == str(requests_for(upgrade).run) else "unknown"


def still_in_force(upgrade: Upgrade, inputs: str) -> Requests:
    """Return the user's requests, without those that a later edit of the spec has cancelled.

    An edit cancels a rollback and an abort, and a new version also cancels the skips. `inputs` is the hash of the
    current spec's fields whose change starts a run.
    """
    requests, spec = requests_for(upgrade), upgrade.spec
    now = SeenSpec(inputs, upgrade.target.removeprefix("v"), spec.retry or "")
    then = requests.seen or _spec_at_start(upgrade.status.run) or now
    if requests.seen is None:
        requests = _without_cancelled(requests)
    edited = now.inputs != then.inputs
    if edited and now.version not in ("", then.version):
        requests = replace(requests, skip=())
    if edited:
        requests = replace(requests, rollback="")
    if edited or now.retry != then.retry:
        requests = replace(requests, abort=False)
    return replace(requests, seen=now)


def asked(upgrade: Upgrade, inputs: str, **changes: Any) -> Requests:
    """Return the requests to store when a user makes these changes to them now, such as `abort=True`.

    `inputs` is as for `still_in_force`. The record of the spec that the user saw is left out if it is the spec that
    the run began with, which is the default.
    """
    requests = _with_changes(still_in_force(upgrade, inputs), **changes)
    plain = requests.seen == _spec_at_start(upgrade.status.run) and requests == _without_cancelled(requests)
    return replace(requests, seen=None) if plain else requests


def _spec_at_start(run: Run | None) -> SeenSpec | None:
    """Return what the Upgrade's spec said when the run began, to tell whether the spec was edited since."""
    return SeenSpec(run.inputs, (run.asked or run.version).removeprefix("v"), run.retry) if run else None


def _without_cancelled(requests: Requests) -> Requests:
    """Drop the requests that a retry or a rollback has cancelled, since a stored annotation may still hold both."""
    return _with_changes(requests, retry=requests.retry, rollback=requests.rollback, abort=requests.abort)


def _with_changes(requests: Requests, **changes: Any) -> Requests:
    """Apply the changes. A retry cancels an abort, the skips and a rollback.

    A rollback cancels an abort, and the skip of the host that it names.
    """
    if changes.get("retry"):
        requests = replace(requests, abort=False, skip=(), rollback="")
    if host := changes.get("rollback"):
        skip = tuple(name for name in requests.skip if name != host)
        requests = replace(requests, abort=False, skip=skip)
    return replace(requests, **changes)
