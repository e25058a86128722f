"""`agentctl watch`: follow the run that is under way, or tell how the last one ended."""

import argparse
from collections.abc import Sequence

from agent.api.errors import AgentError
from agent.api.upgrade import Phase, Upgrade
from agent.cli.cluster.access import connect
from agent.cli.cluster.follow import attach
from agent.cli.cluster.judgement import standing_of
from agent.cli.output import note


def watch(args: argparse.Namespace) -> int:
    with connect(args) as cluster:
        hosts, upgrades = cluster.hosts(), cluster.upgrades(args.upgrade)
        if not upgrades:
            raise AgentError("there is no Upgrade to watch", "Start one with `agentctl upgrade VERSION`.")
        current = _current(upgrades)
        for other in (standing_of(each, hosts, "") for each in upgrades if each not in current):
            if not other.ready:
                note(f"warning: Upgrade {other.upgrade.name} is {other.title}, and is not watched.")
        return attach(cluster, current, args.json)


def _current(upgrades: Sequence[Upgrade]) -> list[Upgrade]:
    """Those that have not ended, the one that goes now first. If all have, the one that changed last."""
    phases = {each.name: standing_of(each, (), "").phase for each in upgrades}
    going = [each for each in upgrades if phases[each.name] not in (Phase.COMPLETE, Phase.HALTED)]
    going.sort(key=lambda each: each.status.run is None or each.status.run.ended is not None)
    return going or [max(upgrades, key=_last_change)]


def _last_change(upgrade: Upgrade) -> float:
    run = upgrade.status.run
    # A spec that is refused outright has no run, and only its condition says when it failed.
    failed = (c for c in upgrade.status.conditions if (c.type, c.status) == ("Failed", "True"))
    times = [*(each.last_transition_time for each in failed), *([run.ended or run.started] if run else [])]
    return max((each.timestamp() for each in times), default=0)
