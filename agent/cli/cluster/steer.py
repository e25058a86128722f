"""`agentctl pause`, `resume`, `abort`, `retry`, `skip` and `release`: requests that name the current run."""

import argparse
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from agent.api.errors import AgentError, BadInput
from agent.api.kinds import HOST, UPGRADE
from agent.api.meta import NAMESPACE
from agent.api.requests import RELEASED_ANNOTATION, REQUESTS_ANNOTATION, Requests, requests_for
from agent.api.slots import Slot
from agent.api.units import some
from agent.api.upgrade import Phase, Upgrade
from agent.api.validation import checked
from agent.cli.cluster.access import Cluster, connect, named, phase_of, until_stored, warn_if_unheard
from agent.cli.cluster.events import record
from agent.cli.cluster.follow import follow
from agent.cli.output import answer, confirm, note, suggested

_LOOK = "See `agentctl status --cluster`."


def pause(args: argparse.Namespace) -> int:
    with connect(args) as cluster:
        upgrade = _under_way(cluster, args.upgrade)
        request(cluster, upgrade, lambda requests: replace(requests, pause=True))
        return done(cluster, args, upgrade, "will pause. Hosts in flight finish; `agentctl resume` goes on.")


def resume(args: argparse.Namespace) -> int:
    with connect(args) as cluster:
        upgrade = _under_way(cluster, args.upgrade)
        if upgrade.spec.paused:
            raise AgentError(
                f"Upgrade {upgrade.name} is paused by its spec",
                "Set `paused: false` in its manifest, and apply that.",
            )
        request(cluster, upgrade, lambda requests: replace(requests, pause=False))
        return done(
            cluster, args, upgrade, "will go on." if requests_for(upgrade).pause else "was not paused."
        )


def abort(args: argparse.Namespace) -> int:
    with connect(args) as cluster:
        upgrade = _under_way(cluster, args.upgrade)
        request(cluster, upgrade, lambda requests: replace(requests, abort=True))
        return done(cluster, args, upgrade, "will halt. Hosts in flight finish, and none is rolled back.")


def retry(args: argparse.Namespace) -> int:
    with connect(args) as cluster:
        ended = [each for each in cluster.upgrades(args.upgrade) if each.status.run and not _unfinished(each)]
        halted = [each for each in ended if phase_of(each) is Phase.HALTED]
        upgrade = the_one(halted or ended, args.upgrade, "has ended")
        # No retry can mend a spec that is not valid.
        checked(upgrade.spec)
        run = requests_for(upgrade).run
        stored = request(cluster, upgrade, lambda requests: replace(requests, retry=True), may_lapse=True)
        effect = "will be followed by a new one."
        if args.no_wait:
            return done(cluster, args, upgrade, effect)
        announce(cluster, args, upgrade, effect)
        return follow(cluster, [stored], args.json, after_run=run)


def skip(args: argparse.Namespace) -> int:
    with connect(args) as cluster:
        host = named(cluster.hosts(), args.host, "Host").name
        upgrade = _under_way(
            cluster, args.upgrade, "A skip is for one run: `agentctl retry --no-wait` first."
        )
        _skip(cluster, upgrade, host)
        if any(slot.host == host for slot in cluster.slots()):
            remedy = suggested("agentctl", "release", host)
            note(f"warning: {host} holds a slot. If it is off for good, run {remedy}.")
        return done(cluster, args, upgrade, f"will go on without {host}.", host=host)


def release(args: argparse.Namespace) -> int:
    with connect(args) as cluster:
        host = named(cluster.hosts(), args.host, "Host").name
        slot = _slot_of(cluster, host, args.upgrade)
        if not args.yes:
            confirm(
                f"Releasing {host} lets another host go down. If {host} is only cut off, and still restarting k0s,",
                "more hosts may be down than the budget allows, and etcd may lose its quorum.",
                question="Is it off, or beyond repair?",
                otherwise="nothing was released",
            )
        # Skip the host before freeing its slot, or it would be given the next one.
        upgrade = next((each for each in cluster.upgrades() if each.name == slot.upgrade), None)
        if upgrade and _unfinished(upgrade):
            _skip(cluster, upgrade, host)
        # The id makes this safe to repeat, and harmless to any later slot.
        annotations = {RELEASED_ANNOTATION: str(slot.id)}
        stored = cluster.client.patch(HOST, host, {"metadata": {"annotations": annotations}}, NAMESPACE)
        message = f"Slot {slot.id} of {host} will be freed."
        record(cluster.client, upgrade or stored, "release", message)
        warn_if_unheard(cluster)
    result = {
        "request": "release",
        "upgrade": slot.upgrade,
        "host": host,
        "slot": slot.id,
        "message": message,
    }
    answer(args.json, result, message)
    return 0


def _slot_of(cluster: Cluster, host: str, upgrade: str | None) -> Slot:
    slots = [slot for slot in cluster.slots() if upgrade in (None, slot.upgrade)]
    for slot in slots:
        if slot.host == host:
            return slot
    holders = some(slot.host for slot in slots)
    remedy = f"Slots are held by {holders}." if slots else "There is nothing to release."
    raise AgentError(f"{host} holds no slot" + (f" of Upgrade {upgrade}" if upgrade else ""), remedy)


def _unfinished(upgrade: Upgrade) -> bool:
    return upgrade.status.run is not None and upgrade.status.run.ended is None


def _under_way(cluster: Cluster, name: str | None, remedy: str = _LOOK) -> Upgrade:
    return the_one(
        [each for each in cluster.upgrades(name) if _unfinished(each)], name, "is under way", remedy
    )


def the_one(candidates: list[Upgrade], name: str | None, state: str, remedy: str = _LOOK) -> Upgrade:
    if len(candidates) > 1:
        names = some(each.name for each in candidates)
        raise BadInput(
            f"more than one Upgrade has a run that {state}: {names}", "Choose with --upgrade NAME."
        )
    if not candidates:
        subject = f"Upgrade {name} has no current run" if name else "no Upgrade has a current run"
        raise AgentError(f"{subject} that {state}", remedy)
    return candidates[0]


def _skip(cluster: Cluster, upgrade: Upgrade, host: str) -> None:
    request(cluster, upgrade, lambda requests: replace(requests, skip=tuple(sorted({*requests.skip, host}))))


def request(
    cluster: Cluster, upgrade: Upgrade, change: Callable[[Requests], Requests], may_lapse: bool = False
) -> Upgrade:
    """Change the requests of the run that the person was looking at, and of no later one."""

    def write() -> Upgrade:
        current = cluster.client.get(UPGRADE, upgrade.name)
        if current is None or current.metadata.uid != upgrade.metadata.uid:
            raise AgentError(f"Upgrade {upgrade.name} was deleted")
        requests = requests_for(current)
        if requests.run != requests_for(upgrade).run:
            if may_lapse:
                return current
            raise AgentError(f"Upgrade {upgrade.name} has begun another run", "See `agentctl why`.")
        metadata = {
            "resourceVersion": current.metadata.resource_version,
            "annotations": {REQUESTS_ANNOTATION: msgspec.json.encode(change(requests)).decode()},
        }
        return cluster.client.patch(UPGRADE, upgrade.name, {"metadata": metadata})

    return until_stored(write)


def announce(cluster: Cluster, args: argparse.Namespace, upgrade: Upgrade, effect: str) -> str:
    """Record a stored request as an Event, and give the Event's sentence."""
    message = f"Run {requests_for(upgrade).run} of Upgrade {upgrade.name} {effect}"
    record(cluster.client, upgrade, args.command, message)
    return message


def done(cluster: Cluster, args: argparse.Namespace, upgrade: Upgrade, effect: str, **more: str) -> int:
    message, run = announce(cluster, args, upgrade, effect), requests_for(upgrade).run
    warn_if_unheard(cluster)
    result = {"request": args.command, "upgrade": upgrade.name, "run": run, **more, "message": message}
    answer(args.json, result, message)
    return 0
