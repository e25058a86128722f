"""`agentctl rollback`: hosts back to a binary that they have kept, through the cluster or on the host itself."""

import argparse
import time

from agent.api.errors import AgentError, BadInput
from agent.api.host import Host, State
from agent.api.requests import ALL_HOSTS, requests_for
from agent.api.units import some, spoken
from agent.api.upgrade import Upgrade
from agent.cli.cluster.progress import Lines, progress_stream
from agent.cli.host import status
from agent.cli.output import FAILED, confirm, labelled, note, now, say, say_json

POLL = 0.5
# The daemon's own deadlines end a rollback. This only covers a daemon that has gone and stays away.
DAEMON_PATIENCE = 120.0


def rollback(args: argparse.Namespace) -> int:
    if args.local + getattr(args, "all", False) + (args.host is not None) != 1:
        raise BadInput(
            "give either HOST or --local, or --all for every host", "See `agentctl rollback --help`."
        )
    if args.local and (args.upgrade or args.kubeconfig or getattr(args, "context", "")):
        raise BadInput(
            "--local asks only this host's daemon, so it takes no --upgrade, --kubeconfig or --context"
        )
    if args.local:
        return _here(args)
    return _through_the_cluster(args) if args.host is not None else _all(args)


def _all(args: argparse.Namespace) -> int:
    from agent.cli.cluster import steer
    from agent.cli.cluster.access import connect
    from agent.cli.cluster.follow import follow
    from agent.cli.cluster.survey import survey
    from agent.rollout.forecast.preview import refused_return
    from agent.rollout.intent.goal import Goal
    from agent.rollout.intent.lastgood import way_back_for_all

    with connect(args) as cluster:
        snapshot, _ = survey(cluster, workloads=False)
        upgrade = steer.the_one(
            [each for each in cluster.upgrades(args.upgrade) if each.status.run and each.target],
            args.upgrade,
            "sets a version",
            "To go back without one, run `agentctl upgrade` with the version to go back to.",
        )
        if refusal := refused_return(upgrade, ALL_HOSTS, snapshot):
            raise AgentError(refusal)
        versions = way_back_for_all(Goal.of(upgrade, snapshot), snapshot)
        if not args.yes:
            hosts = {
                version: [name for name in versions if versions[name] == version]
                for version in versions.values()
            }
            kept = (snapshot.members[name].status.kept_of(version) for name, version in versions.items())
            confirm(
                *(f"Back to {version}: {some(names, 20)}." for version, names in hosts.items()),
                *dict.fromkeys(f"Going back, {each.caveat}." for each in kept if each and each.caveat),
                "Each is drained and restarted in turn, workers first, whatever windows and gates say.",
                question="Roll them back now?",
                otherwise="nothing was rolled back",
            )
        stored = steer.request(cluster, upgrade, rollback=ALL_HOSTS)
        effect = "will be followed by one that takes every host back to its last good version."
        if args.no_wait:
            return steer.done(cluster, args, upgrade, effect)
        steer.announce(cluster, args, upgrade, effect)
        return follow(cluster, [stored], args.json, after_run=requests_for(upgrade).run, back=ALL_HOSTS)


def _through_the_cluster(args: argparse.Namespace) -> int:
    # Late, since --local is for a host in trouble, which may be slow and short of memory.
    from agent.cli.cluster import steer
    from agent.cli.cluster.access import connect, named
    from agent.cli.cluster.follow import follow
    from agent.cli.cluster.survey import survey
    from agent.rollout.forecast.preview import refused_return

    with connect(args) as cluster:
        snapshot, _ = survey(cluster, workloads=False)
        host = named(list(snapshot.hosts.values()), args.host, "Host")
        upgrade = steer.the_one(
            _that_brought(host, cluster.upgrades(args.upgrade)),
            args.upgrade,
            "sets a version",
            "To go back without one, apply an Upgrade for that host with the version that it has kept.",
        )
        if refusal := refused_return(upgrade, host.name, snapshot):
            raise AgentError(refusal)
        stored = steer.request(cluster, upgrade, rollback=host.name)
        kept = host.status.kept.version if host.status.kept else "its kept binary"
        effect = f"will be followed by one that takes {host.name} back to {kept}."
        if args.no_wait:
            return steer.done(cluster, args, upgrade, effect, host=host.name)
        steer.announce(cluster, args, upgrade, effect)
        return follow(cluster, [stored], args.json, after_run=requests_for(upgrade).run, back=host.name)


def _that_brought(host: Host, upgrades: list[Upgrade]) -> list[Upgrade]:
    """The Upgrades that ask for what the host runs, or else all that ask for a version."""
    versioned = [each for each in upgrades if each.status.run and each.target]
    running = host.status.version.removeprefix("v")
    return [each for each in versioned if each.target.removeprefix("v") == running] or versioned


def _here(args: argparse.Namespace) -> int:
    from agent.host.local.client import roll_back

    if not args.yes:
        kept = status.look().kept
        confirm(
            "This restarts k0s here at once, with no drain, and whatever other hosts are down.",
            *([f"Going back to {kept.version}, {kept.caveat}."] if kept and kept.caveat else []),
            "While the cluster's API answers, `agentctl rollback HOST` is safer: it drains first.",
            question="Roll this host back?",
            otherwise="nothing was rolled back",
        )
    (note if args.json else say)(roll_back())
    try:
        summary = status.look() if args.no_wait else _to_the_end(Lines(progress_stream(args.json)))
    except KeyboardInterrupt:
        raise KeyboardInterrupt("stopped following. The rollback goes on: see `agentctl status`.") from None
    ok = args.no_wait or summary.phase is State.ROLLED_BACK
    if args.json:
        say_json({"request": "rollback", **status.as_json(summary), "ok": ok})
    elif not args.no_wait:
        say(*labelled(status.screen(summary, now())))
    return 0 if ok else FAILED


def _to_the_end(shown: Lines) -> status.Summary:
    heard = time.monotonic()
    while True:
        summary = status.look()
        if summary.daemon == "up":
            heard = time.monotonic()
            if summary.phase is not State.ROLLING_BACK:
                return summary
            shown.show(summary.wait.reason if summary.wait else summary.message, ())
        elif time.monotonic() - heard >= DAEMON_PATIENCE:
            raise AgentError(
                f"k0s-agent has not answered for {spoken(DAEMON_PATIENCE)}: {summary.daemon_problem}",
                f"The rollback is in its journal, and goes on when it starts. {summary.daemon_remedy}",
            )
        time.sleep(POLL)
