"""`agentctl restart` and `agentctl reboot`.

Each creates a new Upgrade, which inherits nothing from an earlier Upgrade of the same name.
"""

import argparse
import dataclasses
import time
from datetime import datetime, timedelta
from functools import partial

from agent.api.errors import AgentError
from agent.api.formats import NAME
from agent.api.kinds import UPGRADE
from agent.api.meta import Metadata
from agent.api.rules import enforce
from agent.api.upgrade import Reboot, Restart, Upgrade, UpgradeSpec
from agent.api.validation import checked
from agent.cli.cluster import apply
from agent.cli.cluster.access import Connection, connect, phase_of, retry_on_conflict
from agent.cli.cluster.requester import confirm_runs, server_time
from agent.cli.cluster.steer import has_active_or_due_run
from agent.cli.output import note, now, say
from agent.kube.client import ignoring
from agent.rollout.cluster.snapshot import Cluster


def restart_or_reboot(args: argparse.Namespace) -> int:
    enforce(NAME, args.name, "--name")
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
        written = retry_on_conflict(partial(_replace, cluster, wanted, args))
        return apply.follow_unless_no_wait(cluster, [written], args)


def _wanted(args: argparse.Namespace, at: datetime) -> Upgrade:
    after = f"{at:%Y-%m-%dT%H:%M:%SZ}"
    spec = (
        UpgradeSpec(reboot=Reboot(after)) if args.command == "reboot" else UpgradeSpec(restart=Restart(after))
    )
    return Upgrade(Metadata(args.name), checked(apply.with_scope(spec, args)))


def _next_second(cluster: Connection) -> datetime:
    """Wait for the next second on the API server's clock, and return that time as the time of the request.

    If this machine's clock were used and were slow, a host that started a moment ago would be skipped. The
    next second is used because start times have one-second precision, and a host that started in the current
    second started before the request.
    """
    present = server_time(cluster.client)
    time.sleep(1)
    return present + timedelta(seconds=1)


def _without(name: str, snapshot: Cluster) -> Cluster:
    others = {key: each for key, each in snapshot.upgrades.items() if key != name}
    return dataclasses.replace(snapshot, upgrades=others)


def _replaceable(cluster: Connection, name: str) -> Upgrade | None:
    """Return the existing Upgrade with this name, or None.

    Raise an error if replacing it would remove a standing policy or drop an unfinished run.
    """
    stored = cluster.client.get(UPGRADE, name)
    if stored is None:
        return None
    if policy := _standing_fields(stored.spec):
        raise AgentError(
            f"Upgrade {name} holds a standing policy ({', '.join(policy)}), which this command would remove",
            "Give this command an Upgrade of its own, with --name NAME.",
        )
    if has_active_or_due_run(stored):
        raise AgentError(
            f"Upgrade {name} has a run that has not ended ({phase_of(stored)}), whose hosts would be dropped",
            "Follow it with `agentctl watch`, end it with `agentctl abort`, or give another --name.",
        )
    return stored


def _standing_fields(spec: UpgradeSpec) -> list[str]:
    """Return the names of the spec's fields that stay in effect after a run has ended."""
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


def _replace(cluster: Connection, wanted: Upgrade, args: argparse.Namespace) -> Upgrade:
    """Delete any Upgrade with this name, and create the new one.

    Editing the old Upgrade would keep its status and annotations, which hold the hosts skipped in its last
    run.
    """
    if earlier := _replaceable(cluster, wanted.name):
        with ignoring(404):
            cluster.client.delete(UPGRADE, earlier.name, version=earlier.metadata.resource_version)
    written = apply.create(cluster, wanted, args)
    (note if args.json else say)(f"Upgrade {written.name} {'replaced' if earlier else 'created'}.")
    return written
