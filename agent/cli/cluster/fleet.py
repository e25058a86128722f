"""`agentctl status --cluster --all-contexts`: one line for each cluster of the kubeconfig."""

import argparse
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from agent.api.errors import AgentError, BadInput
from agent.api.meta import Data
from agent.api.units import some
from agent.cli.cluster.access import Cluster, find_kubeconfigs
from agent.cli.cluster.reading import judged
from agent.cli.output import FAILED, say, say_json, table
from agent.cli.suggestions import Scope, completed, current_scope
from agent.kube.kubeconfig import context_names

_AT_ONCE = 32


class Glance(Data):
    context: str
    # Why it could not be read. Then nothing else is known.
    error: str = ""
    ok: bool = False
    troubles: tuple[str, ...] = ()
    hosts: int = 0
    # How many hosts run each version of k0s, and of the agent.
    versions: dict[str, int] = {}
    agents: dict[str, int] = {}
    # By name, each Upgrade's phase.
    upgrades: dict[str, str] = {}
    # What to run next. None if nothing is wrong.
    remedy: str | None = None


def fleet(args: argparse.Namespace) -> int:
    if args.context:
        raise BadInput("--all-contexts reads every context, so it takes no --context")
    files = find_kubeconfigs(args.kubeconfig)
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        found = list(pool.map(partial(_glance, files, current_scope()), context_names(*files)))
    unread, ok = [each.context for each in found if each.error], all(each.ok for each in found)
    if args.json:
        say_json({"ok": ok, "unreachable": unread, "clusters": found})
    else:
        say(*table([("CONTEXT", "HOSTS", "K0S", "AGENTS", "UPGRADES", "STATUS"), *map(_cells, found)]))
        if unread:
            say("", f"Not read: {some(unread, len(unread))}", colour="red")
        say(*(f"{each.context}: {each.remedy}" for each in found if each.remedy))
    return 0 if ok else FAILED


def _glance(files: list[Path], scope: Scope, context: str) -> Glance:
    for_cluster = partial(completed, scope=scope._replace(context=context))
    remedy = for_cluster("See `agentctl status --cluster`.")
    try:
        cluster = Cluster(*files, context=context)
        with cluster.client:
            found = judged(cluster)
    except AgentError as error:
        return Glance(context, for_cluster(error.cause), remedy=remedy)
    return Glance(
        context,
        ok=not found.troubles,
        troubles=tuple(map(for_cluster, found.troubles)),
        remedy=remedy if found.troubles else None,
        hosts=len(found.rows),
        versions=Counter(row.version or "unknown" for row in found.rows),
        agents=Counter(row.agent or "none" for row in found.rows),
        upgrades={each.upgrade.name: each.title for each in found.upgrades},
    )


def _cells(each: Glance) -> tuple[str, ...]:
    if each.error:
        return each.context, "-", "-", "-", "-", f"not read: {each.error}"
    upgrades = some(f"{name}: {title}" for name, title in each.upgrades.items())
    cells = (str(each.hosts), _tally(each.versions), _tally(each.agents), upgrades)
    return each.context, *(cell or "-" for cell in cells), some(each.troubles) or "nothing is wrong"


def _tally(counts: dict[str, int]) -> str:
    return some(
        counts if len(counts) == 1 else (f"{name} ({count})" for name, count in sorted(counts.items()))
    )
