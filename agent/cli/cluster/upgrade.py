"""`agentctl upgrade`, `restart` and `reboot`, which turn their flags into an Upgrade."""

import argparse
import dataclasses
import time
from collections.abc import Sequence
from datetime import datetime, timedelta
from functools import partial

from msgspec.structs import replace

from agent.api.errors import AgentError, BadInput
from agent.api.formats import NAME, plain_arch
from agent.api.host import Host
from agent.api.kinds import UPGRADE
from agent.api.meta import Metadata
from agent.api.rules import enforce
from agent.api.specrules import RELEASES
from agent.api.upgrade import Binary, HostSelection, RebootSpec, RestartSpec, Upgrade, UpgradeSpec
from agent.api.validation import checked
from agent.cli.cluster.access import Connection, connect, phase_of, retry_on_conflict
from agent.cli.cluster.apply import changed, create, follow_unless_no_wait, write_and_follow
from agent.cli.cluster.requester import confirm_runs, server_time
from agent.cli.cluster.steer import has_active_or_due_run
from agent.cli.output import note, now, say
from agent.k0s.settings import this_arch
from agent.k0s.version import official_source
from agent.kube.client import ignoring
from agent.rollout.cluster.snapshot import Cluster


def upgrade(args: argparse.Namespace) -> int:
    enforce(NAME, args.name, "--name")
    if args.arch and args.url is None and args.sha256 is None:
        raise BadInput("--arch only says what --url and --sha256 are for", "Each host gets its own binary.")
    # Reject bad flags before contacting the cluster. No checksum is required yet, since the stored Upgrade
    # may have one.
    checked(with_flags(UpgradeSpec(), args), need_checksums=False)

    with connect(args) as cluster:
        changes = [(args.name, partial(_upgraded, args, cluster.hosts()))]
        if args.dry_run:
            from agent.cli.cluster.forecast import dry_run

            stored = cluster.client.get(UPGRADE, args.name) or Upgrade()
            return dry_run(cluster, [change(stored.spec) for _, change in changes], args.json)
        confirm_runs(cluster, args, partial(changed, cluster, changes))
        return write_and_follow(cluster, changes, args)


def _upgraded(args: argparse.Namespace, hosts: Sequence[Host], before: UpgradeSpec) -> Upgrade:
    if before.follow:
        raise BadInput(
            f"Upgrade {args.name} chooses its version by spec.follow",
            "To pin one, replace `follow` with `version` in its manifest. "
            "To go back, run `agentctl rollback --all`.",
        )
    spec = checked(with_flags(before, args))
    # A host needs no download if it runs the version already, or has kept that binary for a rollback.
    has_it = [
        host.status.version == spec.version or host.status.kept_of(spec.version or "") for host in hosts
    ]
    if (lost := _lost_sources(before, spec)) and not (hosts and all(has_it)):
        raise BadInput(
            f"Upgrade {args.name} has its own {' and '.join(lost)} for {before.version}, "
            f"and would have none for {spec.version}",
            "Give the new binary with --url and --sha256. For bundles, for several architectures, or to go "
            "over to the official release, use `agentctl apply -f FILE`.",
        )
    return Upgrade(metadata=Metadata(name=args.name), spec=spec)


def _lost_sources(before: UpgradeSpec, after: UpgradeSpec) -> list[str]:
    """Name the custom binaries and the bundles that the old spec has and the new spec lacks.

    Without them, the official release would replace a custom build, and an air-gapped cluster would stall.
    """
    own = {plain_arch(each.arch) for each in before.binaries if not each.url.startswith(f"{RELEASES}/")}
    lost = [f"{arch} binary" for arch in sorted(own - {each.arch for each in after.binaries})]
    return [*lost, "bundles"] if before.bundles and not after.bundles else lost


def with_flags(spec: UpgradeSpec, args: argparse.Namespace) -> UpgradeSpec:
    """Return the spec with the flags of `agentctl upgrade` applied, and its other fields unchanged.

    Binaries, bundles and `allowMissingImages` belong to one version, so a change of version clears them.
    """
    version = checked(UpgradeSpec(version=args.version)).version or ""
    if (spec.version or "").removeprefix("v") != version.removeprefix("v"):
        spec = replace(spec, binaries=(), bundles=(), allow_missing_images=None)
    spec = replace(spec, version=version)
    if args.url is not None or args.sha256 is not None:
        spec = replace(spec, binaries=_with_given_binary(spec.binaries, version, args))
    return with_scope(spec, args)


def _with_given_binary(
    binaries: tuple[Binary, ...], version: str, args: argparse.Namespace
) -> tuple[Binary, ...]:
    """Apply --url and --sha256 to the entry for this version and architecture, or add such an entry."""
    arch = plain_arch(args.arch or this_arch())
    given = {key: value for key in ("url", "sha256") if (value := getattr(args, key)) is not None}
    for at, each in enumerate(binaries):
        if plain_arch(each.arch) == arch and each.version in (None, "", version, version[1:]):
            return (*binaries[:at], replace(each, **given), *binaries[at + 1 :])
    return (*binaries, replace(Binary(arch, official_source(version, arch).url), **given))


def with_scope(spec: UpgradeSpec, args: argparse.Namespace) -> UpgradeSpec:
    """Return the spec with the flags for hosts, availability, probation and missing images applied."""
    if args.hosts is not None:
        names = (name.strip() for listed in args.hosts for name in listed.split(","))
        spec = replace(spec, hosts=HostSelection(names=tuple(filter(None, names))))
    if getattr(args, "all_hosts", False):
        spec = replace(spec, hosts=None)
    if args.max_unavailable is not None:
        spec = replace(spec, workers=replace(spec.workers, max_unavailable=args.max_unavailable))
    if getattr(args, "allow_missing_images", None) is not None:
        spec = replace(spec, allow_missing_images=args.allow_missing_images)
    return spec if args.probation is None else replace(spec, probation=args.probation)


def restart_or_reboot(args: argparse.Namespace) -> int:
    """Create a new Upgrade, which inherits nothing from an earlier Upgrade of the same name."""
    enforce(NAME, args.name, "--name")
    draft = _one_off(args, now())
    with connect(args) as cluster:
        # Listing the Hosts gives the client the other API servers, and a clear error if the CRDs are missing.
        cluster.hosts()
        _replaceable(cluster, args.name)
        if args.dry_run:
            from agent.cli.cluster.forecast import dry_run

            return dry_run(cluster, [draft], args.json, partial(_without, args.name))
        confirm_runs(cluster, args, lambda: [draft])
        wanted = _one_off(args, _next_second(cluster))
        written = retry_on_conflict(partial(_replace, cluster, wanted, args))
        return follow_unless_no_wait(cluster, [written], args)


def _one_off(args: argparse.Namespace, at: datetime) -> Upgrade:
    after = f"{at:%Y-%m-%dT%H:%M:%SZ}"
    spec = (
        UpgradeSpec(reboot=RebootSpec(after))
        if args.command == "reboot"
        else UpgradeSpec(restart=RestartSpec(after))
    )
    return Upgrade(Metadata(args.name), checked(with_scope(spec, args)))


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
    written = create(cluster, wanted, args)
    (note if args.json else say)(f"Upgrade {written.name} {'replaced' if earlier else 'created'}.")
    return written
