"""What a person asks of a run. Requests live in annotations, so that re-applying a manifest undoes none."""

from typing import Any

import msgspec
from msgspec.structs import replace

from agent.api.meta import GROUP, Data
from agent.api.upgrade import Run, Upgrade

# On an Upgrade: `Requests` as JSON.
REQUESTS_ANNOTATION = f"{GROUP}/requests"
# On a Host, since a slot can outlive its Upgrade: the id of the slot that a person gave up.
RELEASED_ANNOTATION = f"{GROUP}/released"
# On an Upgrade, by agentctl's own word: who last changed its spec, and who last asked for a retry or a rollback.
EDITOR_ANNOTATION = f"{GROUP}/edited-by"
REQUESTER_ANNOTATION = f"{GROUP}/requested-by"
# In place of a host's name in a rollback.
ALL_HOSTS = "*"


class SeenSpec(Data):
    """The spec at the time of a request. It tells an edit that came after it from one that came before."""

    inputs: str
    version: str
    retry: str


class Requests(Data, omit_defaults=True):
    run: int
    # As k0s-agent 0.2.0 stored a pause. The coordinator turns it into a Freeze.
    pause: bool = False
    abort: bool = False
    retry: bool = False
    skip: tuple[str, ...] = ()
    # The host to take back to its kept binary, or ALL_HOSTS.
    rollback: str = ""
    # If absent, the spec that the run began with.
    seen: SeenSpec | None = None


def stored_requests(upgrade: Upgrade) -> str:
    """The annotation, or else the status's copy of it."""
    return upgrade.metadata.annotations.get(REQUESTS_ANNOTATION, upgrade.status.requests)


def requests_for(upgrade: Upgrade) -> Requests:
    """The requests that name the Upgrade's current run, or else those that it took over from the last."""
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
    """Who asked for the retry or the rollback of the current run, by agentctl's own word."""
    run, _, who = upgrade.metadata.annotations.get(REQUESTER_ANNOTATION, "").partition(" ")
    return who[:200] if run == str(requests_for(upgrade).run) else "unknown"


def still_in_force(upgrade: Upgrade, inputs: str) -> Requests:
    """The requests, less those that a later edit has ended. `inputs` is the hash of the spec as it is now."""
    requests, spec = requests_for(upgrade), upgrade.spec
    now = SeenSpec(inputs, upgrade.target.removeprefix("v"), spec.retry or "")
    then = requests.seen or _at_start(upgrade.status.run) or now
    if requests.seen is None:
        requests = _cleared(requests)
    edited = now.inputs != then.inputs
    if edited and now.version not in ("", then.version):
        requests = replace(requests, skip=())
    if edited:
        requests = replace(requests, rollback="")
    if edited or now.retry != then.retry:
        requests = replace(requests, abort=False)
    return replace(requests, seen=now)


def asked(upgrade: Upgrade, inputs: str, **changes: Any) -> Requests:
    """What to store when a person changes those fields of the requests now."""
    requests = _with(still_in_force(upgrade, inputs), **changes)
    plain = requests.seen == _at_start(upgrade.status.run) and requests == _cleared(requests)
    return replace(requests, seen=None) if plain else requests


def _at_start(run: Run | None) -> SeenSpec | None:
    return SeenSpec(run.inputs, (run.asked or run.version).removeprefix("v"), run.retry) if run else None


def _cleared(requests: Requests) -> Requests:
    """A stored annotation may still hold earlier requests beside the request that ended them."""
    return _with(requests, retry=requests.retry, rollback=requests.rollback, abort=requests.abort)


def _with(requests: Requests, **changes: Any) -> Requests:
    if changes.get("retry"):
        requests = replace(requests, abort=False, skip=(), rollback="")
    if host := changes.get("rollback"):
        skip = tuple(name for name in requests.skip if name != host)
        requests = replace(requests, abort=False, skip=skip)
    return replace(requests, **changes)
