"""`agentctl upgrade`, `restart` and `reboot`, which turn their flags into an Upgrade."""

import argparse
import dataclasses
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cache, partial

import msgspec
from msgspec.structs import replace

from agent.api.errors import AgentError, BadInput
from agent.api.formats import NAME, RELEASES, plain_arch
from agent.api.host import Host
from agent.api.kinds import MANAGED_UPGRADE
from agent.api.meta import Metadata
from agent.api.requests import EXPEDITE_ANNOTATION, Expedite
from agent.api.rules import enforce
from agent.api.units import some
from agent.api.upgrade import Binary, HostSelection, Phase, RebootSpec, RestartSpec, Upgrade, UpgradeSpec
from agent.api.upgradekinds import UPGRADE
from agent.api.validation import checked, checked_upgrade
from agent.cli.cluster.access import (
    DEFAULT_NAME,
    Connection,
    connect,
    phase_of,
    retry_on_conflict,
    warn_if_no_coordinator,
)
from agent.cli.cluster.apply import (
    Change,
    Written,
    changed,
    create,
    follow_unless_no_wait,
    follow_written,
    still_halted,
    write_change,
)
from agent.cli.cluster.expedite import expedite
from agent.cli.cluster.fleet import ClusterOutcome, on_every_context
from agent.cli.cluster.forecast import dry_run, forecast_json, forecasts_for, in_brief
from agent.cli.cluster.freezes import warn_of_freezes
from agent.cli.cluster.judgement import is_valid
from agent.cli.cluster.requester import confirm_on, confirm_runs, effects_of, record, server_time, will_ask
from agent.cli.cluster.steer import has_active_or_due_run
from agent.cli.output import current_scope, note, now, say, set_scope
from agent.host.downloads.releaselist import read_releases
from agent.k0s.settings import this_arch
from agent.k0s.version import RELEASE_LIST, Version, is_abbreviated, is_older, newest_named, official_source
from agent.kube.client import ignoring
from agent.rollout.cluster.snapshot import Cluster
from agent.runtime.configloader import load_config

# The field managers with which Flux, Argo CD and Fleet apply a manifest from Git.
_GITOPS = (
    "kustomize-controller",
    "helm-controller",
    "argocd-controller",
    "argocd-application-controller",
    "fleetagent",
)
# The flags that edit the spec, by their names in the parsed arguments.
_EDITING = ("url", "sha256", "hosts", "all_hosts", "max_unavailable", "probation", "allow_missing_images")


@dataclass(frozen=True)
class Wish:
    """What `agentctl upgrade` asks of one cluster."""

    stored: Upgrade
    # The edit of the spec, if one is needed.
    change: Change | None
    # The release to ask of an Upgrade that follows a list.
    release: str | None
    now: bool

    @property
    def wanted(self) -> Upgrade:
        """The Upgrade as the command would leave it."""
        return (
            self.change[1](self.stored.spec)
            if self.change
            else Upgrade(Metadata(self.stored.name), self.stored.spec)
        )

    def for_a_forecast(self) -> Upgrade:
        """Return the wanted Upgrade for a dry run, with the annotation that would ask to start its run sooner."""
        wanted = self.wanted
        if not (self.release or self.now):
            return wanted
        generation = self.stored.metadata.generation + (wanted.spec != self.stored.spec)
        request = Expedite(
            "forecast", now().replace(microsecond=0), "agentctl", generation, self.release, self.now
        )
        annotations = {EXPEDITE_ANNOTATION: msgspec.json.encode(request).decode()}
        return Upgrade(Metadata(wanted.name, annotations=annotations), wanted.spec)


def upgrade(args: argparse.Namespace) -> int:
    refuse_bad_flags(args)
    if args.all_contexts:
        return _on_every_context(args)
    with connect(args) as cluster:
        wish = wish_of(cluster, args)
        if args.dry_run:
            return dry_run(cluster, [wish.for_a_forecast()], args.json)
        if will_ask(args) and (effects := _effects(cluster, wish)):
            confirm_on(cluster, *effects)
        written = _carry_out(cluster, wish, args)
        (note if args.json else say)(written.message)
        return follow_written(cluster, [written], args)


def refuse_bad_flags(args: argparse.Namespace) -> None:
    """Check what can be checked without a cluster."""
    if args.name is not None:
        enforce(NAME, args.name, "--name")
    has_binary = args.url is not None or args.sha256 is not None
    if args.arch and not has_binary:
        raise BadInput(
            "--arch needs --url or --sha256", "Leave it out: each host gets the binary for its architecture."
        )
    if not is_abbreviated(args.version):
        # No checksum is required yet, since the stored Upgrade may have one.
        checked(with_flags(UpgradeSpec(), args.version, args), need_checksums=False)
    elif has_binary:
        raise BadInput(
            "--url and --sha256 are for one release", "Write its version in full, such as v1.34.3+k0s.0."
        )


def wish_of(cluster: Connection, args: argparse.Namespace) -> Wish:
    """Work out what `agentctl upgrade` must do in this cluster: edit the Upgrade's spec, or only ask to start sooner.

    An Upgrade that follows a release list chooses its own version, so its spec is never edited.
    """
    hosts, stored = cluster.hosts(), upgrade_meant(cluster, args.name, any_version=args.now)
    if stored.spec.follow:
        if flags := [name for name in _EDITING if getattr(args, name, None) not in (None, False)]:
            raise BadInput(
                f"Upgrade {stored.name} follows a list, and --{flags[0].replace('_', '-')} would edit its spec",
                "Leave that flag out, or change the manifest.",
            )
        checked_upgrade(stored)
        return Wish(stored, None, args.version, args.now)
    version = _newest_release(args.version, hosts) if is_abbreviated(args.version) else args.version
    wish = Wish(stored, (stored.name, partial(_upgraded, stored.name, version, args, hosts)), None, args.now)
    if args.now and is_valid(stored) and wish.wanted.spec == checked(stored.spec):
        # Even a write of the same values in another spelling would differ from Git.
        return Wish(stored, None, None, now=True)
    if args.now:
        _refuse_if_in_git(cluster, stored.name, version)
    return wish


def upgrade_meant(cluster: Connection, name: str | None, any_version: bool) -> Upgrade:
    """Return the Upgrade that the command is about, or an empty one if that has yet to be created.

    Without a name or an Upgrade of the default name, it is the one that follows a list or, with `any_version`,
    that sets a version. A second Upgrade beside that one would take its hosts, and have none of its gates.
    """
    stored = {each.name: each for each in cluster.upgrades()}
    if name is None and DEFAULT_NAME not in stored:
        names = [
            each.name for each in stored.values() if each.spec.follow or (any_version and each.spec.version)
        ]
        if len(names) > 1:
            raise BadInput(
                f"more than one Upgrade could be meant: {', '.join(names)}", "Choose with --name NAME."
            )
        name = next(iter(names), None)
    name = name or DEFAULT_NAME
    set_scope(current_scope()._replace(upgrade=name))
    return stored.get(name) or Upgrade(Metadata(name))


def _newest_release(abbreviated: str, hosts: Sequence[Host]) -> str:
    """Expand a version such as 1.34 to k0s's newest such release. Refuse it if that would downgrade a host."""
    in_full = "Write the version in full, such as v1.34.3+k0s.0."
    try:
        listed = _official_versions()
    except AgentError as error:
        raise AgentError(
            f"cannot look {abbreviated} up in k0s's list of releases: {error.cause}", in_full
        ) from error
    if (version := newest_named(abbreviated, listed)) is None:
        raise BadInput(f"k0s's list names no final release {abbreviated}", in_full)
    if ahead := [host.name for host in hosts if is_older(str(version), host.status.version)]:
        raise BadInput(
            f"the newest {abbreviated} is {version}, which is below the version on {some(ahead)}", in_full
        )
    return str(version)


@cache
def _official_versions() -> list[Version]:
    return [Version.parse(each.version) for each in read_releases(RELEASE_LIST, load_config(None))]


def _refuse_if_in_git(cluster: Connection, name: str, version: str) -> None:
    """Refuse to edit a spec that a GitOps tool would restore, since that would take the hosts back."""
    stored = cluster.client.get(MANAGED_UPGRADE, name)
    owners = (
        each.manager
        for each in (stored.metadata.managed_fields if stored else ())
        if "f:spec" in each.fields_v1
    )
    if tool := next((each for each in owners if each in _GITOPS), None):
        raise AgentError(
            f"Upgrade {name} is applied by {tool}, which would undo this edit and take the hosts back",
            f"Commit version {version}, and run this again with no flag that edits the spec. "
            "An Upgrade with spec.follow needs no commit.",
        )


def _effects(cluster: Connection, wish: Wish) -> list[str]:
    """Return the sentences for the confirmation prompt, which say which hosts the command would restart."""
    if wish.change is None:
        spec = replace(wish.stored.spec, follow=None, version=wish.release or wish.stored.spec.version)
        effects = effects_of(cluster, [Upgrade(wish.stored.metadata, spec)])
    else:
        effects = effects_of(cluster, [wish.wanted] if wish.now else changed(cluster, [wish.change]))
    return [*effects, "The run ignores the windows."] if effects and wish.now else effects


def _carry_out(cluster: Connection, wish: Wish, args: argparse.Namespace) -> Written:
    """Write the edit of the spec, if any, and then ask the coordinator to start sooner, if the command says so."""
    written = write_change(cluster, wish.change, args) if wish.change else None
    if written and (written.halted or not wish.now):
        return written
    answered = expedite(cluster, written.upgrade if written else wish.stored, wish.release, wish.now)
    granted = answered.status.expedited
    if granted is None or granted.run is None:
        message = f"Upgrade {answered.name} has already ended its run to {answered.target}."
        return Written(answered, message, halted=answered.status.phase is Phase.HALTED)
    timing = (
        ", and ignores the windows"
        if granted.now
        else ", within its windows"
        if answered.spec.windows
        else ""
    )
    message = f"Run {granted.run} of Upgrade {answered.name} goes to {answered.target}{timing}."
    record(cluster.client, answered, "upgrade", message)
    return Written(answered, message, halted=False)


def _on_every_context(args: argparse.Namespace) -> int:
    if args.dry_run:
        return on_every_context(args, partial(_forecast_in_brief, args))
    return on_every_context(
        args, partial(_start, args), lambda cluster: _effects(cluster, wish_of(cluster, args))
    )


def _start(args: argparse.Namespace, cluster: Connection) -> ClusterOutcome:
    """Start the upgrade in one cluster of `--all-contexts`, without following its run."""
    written = _carry_out(cluster, wish_of(cluster, args), args)
    stored = written.upgrade
    if written.halted:
        raise AgentError(*still_halted(stored))
    warn_of_freezes(cluster, [stored.name])
    warn_if_no_coordinator(cluster)
    message = (
        written.message
        if stored.target in written.message
        else f"{written.message} Its version is {stored.target}."
    )
    return ClusterOutcome(message, {"upgrade": stored.name, "version": stored.target, "message": message})


def _forecast_in_brief(args: argparse.Namespace, cluster: Connection) -> ClusterOutcome:
    (found,) = forecasts_for(cluster, [wish_of(cluster, args).for_a_forecast()])
    return ClusterOutcome(in_brief(found), forecast_json(found), ok=not found.plan.blockers)


def _upgraded(
    name: str, version: str, args: argparse.Namespace, hosts: Sequence[Host], before: UpgradeSpec
) -> Upgrade:
    """Return the Upgrade with the new version and the command's flags applied to its stored spec, `before`.

    Refuse if that would drop custom binaries or bundles, unless no host has anything to download.
    """
    if before.follow:
        raise AgentError(f"Upgrade {name} was changed meanwhile, and follows a list now", "Run this again.")
    spec = checked(with_flags(before, version, args))
    # A host needs no download if it runs the version already, or has kept that binary for a rollback.
    has_it = [
        host.status.version == spec.version or host.status.kept_of(spec.version or "") for host in hosts
    ]
    if (lost := _lost_sources(before, spec)) and not (hosts and all(has_it)):
        raise BadInput(
            f"Upgrade {name} has its own {' and '.join(lost)} for {before.version}, "
            f"and would have none for {spec.version}",
            "Give the new binary with --url and --sha256. For bundles, for several architectures, or to go "
            "over to the official release, use `agentctl apply -f FILE`.",
        )
    return Upgrade(metadata=Metadata(name=name), spec=spec)


def _lost_sources(before: UpgradeSpec, after: UpgradeSpec) -> list[str]:
    """Name the custom binaries and the bundles that the old spec has and the new spec lacks.

    Without them, the official release would replace a custom build, and an air-gapped cluster would stall.
    """
    own = {plain_arch(each.arch) for each in before.binaries if not each.url.startswith(f"{RELEASES}/")}
    lost = [f"{arch} binary" for arch in sorted(own - {each.arch for each in after.binaries})]
    return [*lost, "bundles"] if before.bundles and not after.bundles else lost


def with_flags(spec: UpgradeSpec, version: str, args: argparse.Namespace) -> UpgradeSpec:
    """Return the spec with the flags of `agentctl upgrade` applied, and its other fields unchanged.

    Binaries, bundles and `allowMissingImages` belong to one version, so a change of version clears them.
    """
    version = checked(UpgradeSpec(version=version)).version or ""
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
    if getattr(args, "max_unavailable", None) is not None:
        spec = replace(spec, workers=replace(spec.workers, max_unavailable=args.max_unavailable))
    if getattr(args, "allow_missing_images", None) is not None:
        spec = replace(spec, allow_missing_images=args.allow_missing_images)
    return spec if getattr(args, "probation", None) is None else replace(spec, probation=args.probation)


def restart_or_reboot(args: argparse.Namespace) -> int:
    """Run `agentctl restart` or `reboot`, with a new Upgrade that inherits nothing from an earlier one of its name."""
    enforce(NAME, args.name, "--name")
    draft = _one_off(args, now())
    with connect(args) as cluster:
        # Listing the Hosts gives the client the other API servers, and a clear error if the CRDs are missing.
        cluster.hosts()
        _replaceable(cluster, args.name)
        if args.dry_run:
            return dry_run(cluster, [draft], args.json, partial(without_upgrade, args.name))
        confirm_runs(cluster, args, lambda: [draft])
        wanted = _one_off(args, _next_second(cluster))
        written = retry_on_conflict(partial(_replace, cluster, wanted, args))
        return follow_unless_no_wait(cluster, [written], args)


def _one_off(args: argparse.Namespace, at: datetime) -> Upgrade:
    """Return an Upgrade that restarts k0s, or reboots, on each selected host that last did so before `at`."""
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


def without_upgrade(name: str, snapshot: Cluster) -> Cluster:
    """Return the snapshot without the named Upgrade, to forecast a command that would replace that Upgrade."""
    others = {key: each for key, each in snapshot.upgrades.items() if key != name}
    return dataclasses.replace(snapshot, upgrades=others)


def _replaceable(cluster: Connection, name: str) -> Upgrade | None:
    """Return the existing Upgrade with this name, or None.

    Raise an error if replacing it would drop an unfinished run, or a setting that outlasts runs, such as a version.
    """
    stored = cluster.client.get(UPGRADE, name)
    if stored is None:
        return None
    if policy := _lasting_fields(stored.spec):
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


def _lasting_fields(spec: UpgradeSpec) -> list[str]:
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
