"""Asks the coordinator to take a followed release with no soak, or to let one run ignore the windows.

The request is an annotation, and the answer is in the status. So the spec stays as Git has it.
"""

import secrets
import time
from contextlib import suppress
from functools import partial

import msgspec

from agent.api.errors import AgentError
from agent.api.requests import EXPEDITE_ANNOTATION, Expedite, unanswered_expedite
from agent.api.units import spoken
from agent.api.upgrade import Upgrade
from agent.api.upgradekinds import UPGRADE
from agent.cli.cluster.access import (
    START_AN_AGENT,
    Connection,
    coordinator_problem,
    despite_outage,
    retry_on_conflict,
)
from agent.cli.cluster.requester import asker, server_time

POLL = 0.25
# Seconds to wait for the answer. A list of releases that could not be read is tried again within a minute.
PATIENCE = 120.0


def expedite(cluster: Connection, upgrade: Upgrade, release: str | None, now: bool) -> Upgrade:
    """Ask the coordinator to install `release` without its usual delay or, with `now`, outside the windows.

    Return the Upgrade with the coordinator's answer, or raise an error if the coordinator refuses.
    """
    at, generation = server_time(cluster.client), upgrade.metadata.generation
    wanted = Expedite(secrets.token_hex(6), at, asker(cluster.client), generation, release, now)
    request = retry_on_conflict(partial(_store, cluster, upgrade, wanted))
    try:
        answered = _until_answered(cluster, upgrade, request)
    finally:
        # If this write fails, the request is void a few minutes later.
        with suppress(AgentError):
            retry_on_conflict(partial(_remove, cluster, upgrade, request))
    if answered.status.expedited and (refusal := answered.status.expedited.refusal):
        raise AgentError(f"Upgrade {upgrade.name} refuses: {refusal}")
    return answered


def _store(cluster: Connection, upgrade: Upgrade, wanted: Expedite) -> Expedite:
    """Put the request in the Upgrade's annotation, and return it. If an equal request is waiting, return that one."""
    current = cluster.read_again(upgrade)
    if (earlier := unanswered_expedite(current, wanted.at)) is None:
        _annotate(cluster, current, msgspec.json.encode(wanted).decode())
        return wanted
    # Two contexts of one kubeconfig may name the same cluster.
    if (earlier.generation, earlier.release, earlier.now) == (wanted.generation, wanted.release, wanted.now):
        return earlier
    raise AgentError(
        f"another request, by {earlier.asked_by}, is waiting for the coordinator's answer", "Try again."
    )


def _until_answered(cluster: Connection, upgrade: Upgrade, request: Expedite) -> Upgrade:
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        with despite_outage():
            current = cluster.read_again(upgrade)
            if current.status.expedited and current.status.expedited.id == request.id:
                return current
        time.sleep(POLL)
    problem = coordinator_problem(cluster.lease())
    raise AgentError(
        f"no answer came in {spoken(PATIENCE)}, so Upgrade {upgrade.name} still waits for its soak and its "
        f"windows: {problem or 'the coordinator may be too old to know this request'}",
        START_AN_AGENT if problem else "Update k0s-agent on the controllers.",
    )


def _remove(cluster: Connection, upgrade: Upgrade, request: Expedite) -> None:
    """Remove the request's annotation, unless another request has replaced it."""
    current = cluster.read_again(upgrade)
    if request.id in current.metadata.annotations.get(EXPEDITE_ANNOTATION, ""):
        _annotate(cluster, current, None)


def _annotate(cluster: Connection, current: Upgrade, text: str | None) -> None:
    metadata = {
        "resourceVersion": current.metadata.resource_version,
        "annotations": {EXPEDITE_ANNOTATION: text},
    }
    cluster.client.patch(UPGRADE, current.name, {"metadata": metadata})
