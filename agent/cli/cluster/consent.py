"""Asks for confirmation, on a terminal, before a command restarts hosts."""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from agent.api.units import some
from agent.api.upgrade import Upgrade, UpgradeSpec
from agent.cli.cluster.access import Connection
from agent.cli.cluster.survey import survey
from agent.cli.output import confirm
from agent.rollout.cluster.selection import select
from agent.rollout.cluster.snapshot import Cluster

MOST_HOSTS_NAMED = 50


def will_ask(args: argparse.Namespace) -> bool:
    return not args.yes and sys.stdin.isatty()


def confirm_on(cluster: Connection, *effects: str) -> None:
    confirm(f"Cluster: {cluster.described}", *effects, question="Go on?", otherwise="nothing was changed")


def confirm_runs(
    cluster: Connection, args: argparse.Namespace, read: Callable[[], Sequence[Upgrade]]
) -> None:
    """Ask for confirmation if any Upgrade that `read` returns would restart a host.

    `read` is called only on a terminal, and only without --yes.
    """
    if will_ask(args) and (upgrades := read()):
        snapshot, _ = survey(cluster, workloads=False)
        if effects := [effect for upgrade in upgrades for effect in _effects(upgrade, snapshot)]:
            confirm_on(cluster, *effects)


def _effects(upgrade: Upgrade, snapshot: Cluster) -> Iterator[str]:
    spec = upgrade.spec
    if spec.paused or not (work := _work(spec)):
        return
    hosts = select(spec, snapshot.members.values()).hosts
    if not _work(replace(spec, version=None)):
        hosts = tuple(name for name in hosts if snapshot.members[name].status.version != spec.version)
    if hosts:
        count = f"{len(hosts)} host{'' if len(hosts) == 1 else 's'}"
        yield f"Upgrade {upgrade.name} will {' and '.join(work)} {count}: {some(hosts, MOST_HOSTS_NAMED)}."


def _work(spec: UpgradeSpec) -> list[str]:
    """Describe the spec's disruptive work, as phrases that a list of hosts can follow.

    Directories and bundles are left out, because they restart nothing.
    """
    phrases = (
        (spec.version, f"install {spec.version} on"),
        (spec.follow, "install the releases that it follows on"),
        (spec.config, "change the config of"),
        (spec.restart or spec.version or spec.follow or spec.config, "restart k0s on"),
        (spec.reboot, "reboot"),
    )
    return [phrase for asked, phrase in phrases if asked]
