"""`agentctl purge`: remove the agent's objects from a cluster whose agents are gone."""

import argparse
import sys

from agent.api.errors import AgentError, BadInput
from agent.api.units import some
from agent.cli.cluster.access import connect
from agent.cli.output import confirm, note, say, say_json
from agent.coordinator import purge as purging
from agent.kube.client import Client


def purge(args: argparse.Namespace) -> int:
    if not args.yes and not sys.stdin.isatty():
        raise BadInput("purging cannot be undone, and there is no terminal to ask on", "Give --yes.")
    with connect(args) as cluster:
        _refuse_if_in_use(cluster.client, args.force)
        if not args.yes:
            _confirm(cluster.described)
        purged = purging.purge(cluster.client)
    if args.json:
        say_json(purged)
        return 0
    if purged.uncordoned:
        say(f"Uncordoned {some(purged.uncordoned)}.")
    if purged.kept:
        say(
            f"Kept {some(purged.kept)} in kube-system, and the Role to read them: kubelets need them to start.",
            "Bring every host to one minor version, then purge again.",
        )
    say(f"k0s-agent's {'other ' if purged.kept else ''}objects are gone from the cluster.")
    return 0


def _refuse_if_in_use(client: Client, force: bool) -> None:
    if not force and (holders := purging.slot_holders(client)):
        raise AgentError(
            f"a slot is held by {some(holders)}, where k0s may be restarting",
            "Let the run finish, or `agentctl abort` it. If the agents are gone already, give --force.",
        )
    note("Watching the Lease for a coordinator...")
    if holder := purging.live_coordinator(client):
        raise AgentError(
            f"{holder} is coordinating, and would make the objects again",
            "Remove the agents first, with `k0s-agent uninstall` on every host.",
        )


def _confirm(cluster: str) -> None:
    confirm(
        f"Cluster: {cluster}",
        "This deletes every Upgrade and Freeze, the history, the CRDs, the namespace k0s-agent and the agent's Roles,",
        "and takes its labels, annotations and cordons off the Nodes.",
        "A DaemonSet that selects Nodes by a prepared.k0s-agent.dev label will lose its pods.",
        question="Go on?",
        otherwise="nothing was removed",
    )
