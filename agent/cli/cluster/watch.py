"""`agentctl watch`: follows the run in progress, or reports how the last run ended."""

import argparse
import time
from collections.abc import Sequence

from agent.api.errors import AgentError, BadInput
from agent.api.host import Host
from agent.api.units import spoken
from agent.api.upgrade import Phase, Upgrade
from agent.cli.cluster.access import Connection, connect
from agent.cli.cluster.follow import POLL, attach
from agent.cli.cluster.judgement import standing_of
from agent.cli.output import note
from agent.kube.client import ApiError, Unreachable

# How long to wait for the API at first. This is long enough for a single controller to fail at the default
# `healthTimeout` and to roll back.
FIRST_PATIENCE = 10 * 60.0


def watch(args: argparse.Namespace) -> int:
    with connect(args) as cluster:
        hosts, upgrades = _first_look(cluster, args.upgrade)
        if not upgrades:
            raise AgentError("there is no Upgrade to watch", "Start one with `agentctl upgrade VERSION`.")
        current = _current(upgrades)
        for other in (standing_of(each, hosts, "") for each in upgrades if each not in current):
            if not other.ready:
                note(f"warning: Upgrade {other.upgrade.name} is {other.title}, and is not watched.")
        return attach(cluster, current, args.json)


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
            down = isinstance(error, Unreachable) or (isinstance(error, ApiError) and error.status >= 500)
            if isinstance(error, BadInput) or not (down or away) or time.monotonic() >= deadline:
                raise
            if not away:
                note(f"waiting up to {spoken(FIRST_PATIENCE)} for the API: {error.cause}")
            away = True
        time.sleep(POLL)


def _current(upgrades: Sequence[Upgrade]) -> list[Upgrade]:
    """Return the Upgrades to watch: the unfinished ones, with those that have an active run first.

    If all have ended, return the one that changed last.
    """
    phases = {each.name: standing_of(each, (), "").phase for each in upgrades}
    going = [each for each in upgrades if phases[each.name] not in (Phase.COMPLETE, Phase.HALTED)]
    going.sort(key=lambda each: each.status.run is None or each.status.run.ended is not None)
    return going or [max(upgrades, key=_last_change)]


def _last_change(upgrade: Upgrade) -> float:
    run = upgrade.status.run
    # An Upgrade whose spec was refused has no run, so only its Failed condition says when it ended.
    failed = (c for c in upgrade.status.conditions if (c.type, c.status) == ("Failed", "True"))
    times = [*(each.last_transition_time for each in failed), *([run.ended or run.started] if run else [])]
    return max((each.timestamp() for each in times), default=0)
