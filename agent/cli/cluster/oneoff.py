"""`agentctl restart` and `reboot`: each makes a new Upgrade, which inherits nothing from the last of its name."""

import argparse
import dataclasses
import time
from datetime import datetime, timedelta
from functools import partial

from agent.api.constraints import NAME
from agent.api.errors import AgentError, BadInput
from agent.api.kinds import UPGRADE
from agent.api.meta import Metadata
from agent.api.upgrade import Reboot, Restart, Upgrade, UpgradeSpec
from agent.api.validation import checked, text_fault
from agent.cli.cluster import start
from agent.cli.cluster.access import Cluster, connect, phase_of, until_stored
from agent.cli.cluster.consent import confirm_runs
from agent.cli.cluster.events import server_time
from agent.cli.cluster.steer import to_be_steered
from agent.cli.output import note, now, say
from agent.kube.client import ignoring
from agent.rollout.cluster.snapshot import Snapshot


def restart_or_reboot(args: argparse.Namespace) -> int:
    if fault := text_fault(NAME, args.name, "--name"):
        raise BadInput(fault)
    draft = _wanted(args, now())
    with connect(args) as cluster:
        # Listing the Hosts gives the client the other API servers, and a clear error if the CRDs are missing.
        cluster.hosts()
        _replaceable(cluster, args.name)
        if args.dry_run:
            from agent.cli.cluster.forecast import dry_run

            return dry_run(cluster, [draft], args.json, partial(_without, args.name))
        confirm_runs(cluster, args, lambda: [draft])
        wanted = _wanted(args, _next_second(cluster))
        written = until_stored(partial(_replace, cluster, wanted, args))
        return start.see_through(cluster, [written], args)


def _wanted(args: argparse.Namespace, at: datetime) -> Upgrade:
    after = f"{at:%Y-%m-%dT%H:%M:%SZ}"
    spec = (
        UpgradeSpec(reboot=Reboot(after)) if args.command == "reboot" else UpgradeSpec(restart=Restart(after))
    )
    return Upgrade(Metadata(args.name), checked(start.with_scope(spec, args)))


def _next_second(cluster: Cluster) -> datetime:
    """By the API server's clock. With a slow clock here, a host that started a moment ago would be passed over.

    A start is known only to the second, and one in this very second came before the request.
    """
    present = server_time(cluster.client)
    time.sleep(1)
    return present + timedelta(seconds=1)


def _without(name: str, snapshot: Snapshot) -> Snapshot:
    others = {key: each for key, each in snapshot.upgrades.items() if key != name}
    return dataclasses.replace(snapshot, upgrades=others)


def _replaceable(cluster: Cluster, name: str) -> Upgrade | None:
    """The Upgrade of that name, if there is one. Raises if to replace it would lose something."""
    stored = cluster.client.get(UPGRADE, name)
    if stored is None:
        return None
    if policy := _standing_fields(stored.spec):
        raise AgentError(
            f"Upgrade {name} holds a standing policy ({', '.join(policy)}), which this command would remove",
            "Give this command an Upgrade of its own, with --name NAME.",
        )
    if to_be_steered(stored):
        raise AgentError(
            f"Upgrade {name} has a run that has not ended ({phase_of(stored)}), whose hosts would be dropped",
            "Follow it with `agentctl watch`, end it with `agentctl abort`, or give another --name.",
        )
    return stored


def _standing_fields(spec: UpgradeSpec) -> list[str]:
    """The fields that go on asking for something after a run has ended."""
    values = {
        "version": spec.version,
        "follow": spec.follow,
        "converge": spec.converge,
        "config": spec.config,
        "directories": spec.directories,
        "bundles": spec.bundles,
        "restart.certificatesExpireWithin": spec.restart and spec.restart.certificates_expire_within,
        "reboot.whenNeeded": spec.reboot and spec.reboot.when_needed,
    }
    return [name for name, value in values.items() if value]


def _replace(cluster: Cluster, wanted: Upgrade, args: argparse.Namespace) -> Upgrade:
    """An edit would keep the status and the annotations, with the last run's skips in them."""
    if earlier := _replaceable(cluster, wanted.name):
        with ignoring(404):
            cluster.client.delete(UPGRADE, earlier.name, version=earlier.metadata.resource_version)
    written = start.create(cluster, wanted, args)
    (note if args.json else say)(f"Upgrade {written.name} {'replaced' if earlier else 'created'}.")
    return written
