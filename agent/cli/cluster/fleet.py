"""`--all-contexts`: reads or acts on every cluster of the kubeconfig, and prints a line for each."""

import argparse
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from agent.api.errors import AgentError, BadInput
from agent.api.meta import Data, Json
from agent.api.units import some
from agent.cli.cluster.access import Connection, connect, find_kubeconfigs
from agent.cli.cluster.freezes import freezes_json, in_force, what_it_holds
from agent.cli.cluster.judgement import judged
from agent.cli.cluster.requester import will_ask
from agent.cli.output import (
    FAILED,
    Scope,
    completed,
    confirm,
    current_scope,
    json_in_scope,
    note,
    say,
    say_json,
    set_scope,
    table,
)
from agent.kube.kubeconfig import context_names
from agent.runtime.loop import in_background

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


class ClusterOutcome(NamedTuple):
    """What a command did in one cluster."""

    line: str
    data: Json
    ok: bool = True


def on_every_context(
    args: argparse.Namespace,
    act: Callable[[Connection], ClusterOutcome],
    effects: Callable[[Connection], list[str]] | None = None,
) -> int:
    """Act on all clusters at once, and return a failing exit status if that fails in any of them.

    `effects` says which hosts would restart. On a terminal, the person confirms those of all clusters together.
    """
    contexts = _contexts(args)
    outcomes = _confirmed(args, contexts, effects) if effects and will_ask(args) else {}
    width = max(map(len, contexts))
    acting = _in_each(args, [each for each in contexts if each not in outcomes], act)
    for context, outcome in chain(tuple(outcomes.items()), acting):
        outcomes[context] = outcome
        if not args.json:
            say(f"{context:<{width}}  {outcome.line}", colour=None if outcome.ok else "red")
    failed = [each for each in contexts if not outcomes[each].ok]
    if args.json:
        clusters = [{"context": each, "ok": outcomes[each].ok, **outcomes[each].data} for each in contexts]
        say_json({"ok": not failed, "failed": failed, "clusters": clusters})
    elif failed:
        note(f"Failed in {len(failed)} of {len(contexts)} clusters: {some(failed, len(failed))}")
    return FAILED if failed else 0


def _contexts(args: argparse.Namespace) -> list[str]:
    if args.context:
        raise BadInput("--all-contexts means every context, so it takes no --context")
    if not (contexts := context_names(*find_kubeconfigs(args.kubeconfig))):
        raise BadInput("the kubeconfig has no context")
    return list(contexts)


def _confirmed(
    args: argparse.Namespace, contexts: list[str], effects: Callable[[Connection], list[str]]
) -> dict[str, ClusterOutcome]:
    """Show which hosts would restart in each cluster, and ask the user to confirm.

    Return the failures of the clusters that could not be read. The user has not seen their effects, so they must be
    left alone.
    """
    found = dict(_in_each(args, contexts, lambda cluster: ClusterOutcome(" ".join(effects(cluster)), {})))
    if any(each.ok and each.line for each in found.values()):
        rows = ((each, found[each].line or "no host restarts") for each in contexts)
        confirm(*table(list(rows)), question="Go on?", otherwise="nothing was changed")
    return {context: each for context, each in found.items() if not each.ok}


def _in_each(
    args: argparse.Namespace, contexts: list[str], act: Callable[[Connection], ClusterOutcome]
) -> Iterator[tuple[str, ClusterOutcome]]:
    """Yield each cluster's outcome as soon as it is known, so that a cluster that is down delays no other."""
    waiting = {in_background(partial(_in_one, args, current_scope(), each, act)): each for each in contexts}
    try:
        for answer in as_completed(tuple(waiting)):
            yield waiting.pop(answer), answer.result()
    except KeyboardInterrupt:
        unknown = some(waiting.values(), len(waiting))
        raise KeyboardInterrupt(
            f"interrupted. These clusters may or may not have the request: {unknown}"
        ) from None


def _in_one(
    args: argparse.Namespace, scope: Scope, context: str, act: Callable[[Connection], ClusterOutcome]
) -> ClusterOutcome:
    """Act on the cluster of one context. An error becomes a failed Outcome, so that the other clusters go on."""
    set_scope(scope._replace(context=context, one_of_many=True))
    try:
        with connect(argparse.Namespace(kubeconfig=args.kubeconfig, context=context)) as cluster:
            outcome = act(cluster)
    except AgentError as error:
        outcome = ClusterOutcome(f"failed: {error}", {"error": error.cause, "remedy": error.remedy}, ok=False)
    return ClusterOutcome(completed(outcome.line), json_in_scope(outcome.data), outcome.ok)


def fleet(args: argparse.Namespace) -> int:
    """Run `agentctl status --all-contexts`, which prints one row for each cluster of the kubeconfig."""
    contexts, files = _contexts(args), find_kubeconfigs(args.kubeconfig)
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        found = list(pool.map(partial(_summarise, files, current_scope()), contexts))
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


def _summarise(files: list[Path], scope: Scope, context: str) -> ClusterSummary:
    """Read the cluster of one context, and return its health and versions, or why it cannot be read."""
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
    """List versions with the number of hosts that run each. If there is only one version, give no count."""
    return some(
        counts if len(counts) == 1 else (f"{name} ({count})" for name, count in sorted(counts.items()))
    )
