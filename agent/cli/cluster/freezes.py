"""Reads Freezes, describes them, and waits until the coordinator has acknowledged one."""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC

from agent.api.errors import AgentError
from agent.api.freeze import PAUSE_LABEL, Freeze
from agent.api.meta import Json
from agent.api.units import some, spoken
from agent.api.upgradekinds import FREEZE
from agent.cli.cluster.access import Connection, coordinator_problem, despite_outage
from agent.cli.output import Row, note, now, suggested
from agent.kube.client import ApiError, ignoring

POLL = 0.25
# Seconds to wait for an acknowledgement. This is long enough for another controller to take over the Lease.
PATIENCE = 60.0

_WITHOUT_FREEZES = "To hold a run meanwhile, set `paused: true` in its Upgrade."


def stored_freezes(cluster: Connection) -> list[Freeze]:
    """List the cluster's Freezes. A cluster with older agents has no Freeze CRD, which gives an empty list."""
    with ignoring(404):
        return sorted(cluster.client.list(FREEZE), key=lambda each: each.name)
    return []


def not_ended(freezes: Iterable[Freeze]) -> list[Freeze]:
    return [each for each in freezes if not each.spec.has_ended(now())]


def in_force(freezes: Iterable[Freeze], upgrade: str | None = None) -> list[Freeze]:
    """Return the Freezes that are in force now. If `upgrade` is given, return only those that cover it."""
    active = (each for each in freezes if each.spec.in_force(now()))
    return [each for each in active if upgrade is None or each.spec.covers(upgrade)]


def is_pause(freeze: Freeze) -> bool:
    """Whether `agentctl pause` created the Freeze, so that `agentctl resume` may delete it."""
    return freeze.metadata.labels.get(PAUSE_LABEL) == "true"


def what_it_holds(freeze: Freeze) -> str:
    """Return a sentence that says which Upgrades the Freeze keeps from restarting hosts."""
    names, start = freeze.spec.upgrades, freeze.spec.start
    held = f"Upgrade {some(names)}" if names else "every Upgrade"
    if start and start > now():
        return f"It will hold {held} from {start.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}."
    return f"It holds {held}."


def how_to_end(freeze: Freeze) -> str:
    if not is_pause(freeze):
        delete = suggested("kubectl", "delete", "freeze", freeze.name)
        return f"To end it, remove it where it is declared, or run {delete}."
    only = ("--upgrade", freeze.spec.upgrades[0]) if freeze.spec.upgrades else ()
    return f"To end it, run {suggested('agentctl', 'resume', *only)}."


def freeze_rows(freezes: Iterable[Freeze] | None) -> list[Row]:
    """Return the labelled lines that describe the Freezes. None means that the user may not list them."""
    if freezes is None:
        return [("Freeze", "unknown, since this user may not list Freezes")]
    rows: list[Row] = []
    for each in freezes:
        rows += [("Freeze", each.described), ("", what_it_holds(each))]
        rows += [("  warning", "" if each.acknowledged else "no coordinator has acknowledged it yet")]
        rows += [("  remedy", how_to_end(each))]
    return rows


def freezes_json(freezes: Iterable[Freeze] | None) -> list[Json] | None:
    return None if freezes is None else list(map(freeze_json, freezes))


def freeze_json(freeze: Freeze) -> Json:
    return {
        "name": freeze.name,
        "inForce": freeze.spec.in_force(now()),
        "acknowledged": freeze.acknowledged,
        "author": freeze.author,
        "reason": freeze.spec.reason,
        "from": freeze.spec.start,
        "until": freeze.spec.until,
        "upgrades": freeze.spec.upgrades,
        "pause": is_pause(freeze),
        "remedy": how_to_end(freeze),
    }


def warn_of_freezes(cluster: Connection, upgrades: Sequence[str]) -> None:
    """Warn about each Freeze that is holding one of these Upgrades.

    A failure to read the Freezes is ignored, because the run's status also names any Freeze that holds it.
    """
    with suppress(AgentError):
        freezes = stored_freezes(cluster)
        for name in upgrades:
            for each in in_force(freezes, name):
                note(f"warning: Upgrade {name} restarts no host during {each.described}", how_to_end(each))


def create_freeze(cluster: Connection, body: Json) -> Freeze:
    try:
        return cluster.client.create(FREEZE, body)
    except ApiError as error:
        if error.status != 404:
            raise
        remedy = f"Update k0s-agent on the controllers. {_WITHOUT_FREEZES}"
        raise AgentError("this cluster's agents are too old to know Freezes", remedy) from error


def until_acknowledged(cluster: Connection, written: Freeze) -> Freeze:
    """Wait until the coordinator has acknowledged the Freeze, and return the Freeze as then stored.

    Before that, a coordinator that has not read the Freeze may still take a host down.
    """
    deadline, freeze = time.monotonic() + PATIENCE, written
    while not freeze.acknowledged:
        if time.monotonic() >= deadline:
            cause = coordinator_problem(cluster.lease()) or "the coordinator may be too old to know Freezes"
            raise AgentError(
                f"Freeze {written.name} was not acknowledged in {spoken(PATIENCE)}, so hosts may still "
                f"restart: {cause}",
                f"The Freeze is stored, and takes effect once a coordinator has read it. {_WITHOUT_FREEZES}",
            )
        time.sleep(POLL)
        with despite_outage():
            freeze = _read_again(cluster, written)
    return freeze


def _read_again(cluster: Connection, written: Freeze) -> Freeze:
    found = cluster.client.get(FREEZE, written.name)
    if found is None or found.metadata.uid != written.metadata.uid:
        raise AgentError(f"Freeze {written.name} was deleted by someone else")
    return found
