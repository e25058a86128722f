"""`agentctl status --cluster --all-contexts`: one line for each cluster of the kubeconfig."""

import argparse
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from agent.api.errors import AgentError, BadInput
from agent.api.meta import Data, Json
from agent.api.units import some
from agent.cli.cluster.access import Connection, find_kubeconfigs
from agent.cli.cluster.freezes import freezes_json, in_force, what_it_holds
from agent.cli.cluster.judgement import judged
from agent.cli.output import FAILED, Scope, completed, current_scope, say, say_json, table
from agent.kube.kubeconfig import context_names

_AT_ONCE = 32


class ClusterSummary(Data):
    context: str
    # Why the cluster could not be read. If this is set, only `context` and `remedy` are meaningful.
    error: str = ""
    ok: bool = False
    troubles: tuple[str, ...] = ()
    hosts: int = 0
    # How many hosts run each version of k0s, and of the agent.
    versions: dict[str, int] = {}
    agents: dict[str, int] = {}
    # Each Upgrade's phase, by the Upgrade's name.
    upgrades: dict[str, str] = {}
    # The Freezes that have not ended, or None if they could not be read.
    freezes: list[Json] | None = None
    # A sentence for each Freeze that is in force.
    frozen: tuple[str, ...] = ()
    # The command to run next, or None if nothing is wrong.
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
        _say(found, unread)
    return 0 if ok else FAILED


def _say(found: list[ClusterSummary], unread: list[str]) -> None:
    say(*table([("CONTEXT", "HOSTS", "K0S", "AGENTS", "UPGRADES", "STATUS"), *map(_cells, found)]))
    if unread:
        say("", f"Not read: {some(unread, len(unread))}", colour="red")
    say(*(f"{each.context}: {text}" for each in found for text in each.frozen), colour="yellow")
    say(*(f"{each.context}: {each.remedy}" for each in found if each.remedy))


def _glance(files: list[Path], scope: Scope, context: str) -> ClusterSummary:
    for_cluster = partial(completed, scope=scope._replace(context=context))
    remedy = for_cluster("See `agentctl status --cluster`.")
    try:
        cluster = Connection(*files, context=context)
        with cluster.client:
            found = judged(cluster)
    except AgentError as error:
        return ClusterSummary(context, for_cluster(error.cause), remedy=remedy)
    freezes = freezes_json(found.freezes)
    return ClusterSummary(
        context,
        ok=not found.troubles,
        troubles=tuple(map(for_cluster, found.troubles)),
        remedy=remedy if found.troubles else None,
        freezes=freezes and [each | {"remedy": for_cluster(each["remedy"])} for each in freezes],
        frozen=tuple(f"{each.described}. {what_it_holds(each)}" for each in in_force(found.freezes or ())),
        hosts=len(found.rows),
        versions=Counter(row.version or "unknown" for row in found.rows),
        agents=Counter(row.agent or "none" for row in found.rows),
        upgrades={each.upgrade.name: each.title for each in found.upgrades},
    )


def _cells(each: ClusterSummary) -> tuple[str, ...]:
    if each.error:
        return each.context, "-", "-", "-", "-", f"not read: {each.error}"
    upgrades = some(f"{name}: {title}" for name, title in each.upgrades.items())
    cells = (str(each.hosts), _tally(each.versions), _tally(each.agents), upgrades)
    status = ("frozen; " if each.frozen else "") + (some(each.troubles) or "nothing is wrong")
    return each.context, *(cell or "-" for cell in cells), status


def _tally(counts: dict[str, int]) -> str:
    return some(
        counts if len(counts) == 1 else (f"{name} ({count})" for name, count in sorted(counts.items()))
    )
