"""`agentctl apply`, and the code that commands share to write an Upgrade and follow its run."""

import argparse
import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import fields

from agent.api.configpatch import merged
from agent.api.freeze import Freeze
from agent.api.masking import is_plain_http
from agent.api.meta import API_VERSION, Data, Json, Metadata, merge_patch, to_json
from agent.api.requests import EDITOR_ANNOTATION, REQUESTER_ANNOTATION
from agent.api.units import some
from agent.api.upgrade import Phase, Upgrade, UpgradeSpec
from agent.api.upgradekinds import FREEZE, UPGRADE
from agent.api.validation import LAST_APPLIED_ANNOTATION, faults_as_applied, refuse_empty_hosts
from agent.cli.cluster import freezes
from agent.cli.cluster.access import (
    Connection,
    connect,
    phase_of,
    retry_on_conflict,
    warn_if_no_coordinator,
)
from agent.cli.cluster.follow import follow, upgrade_json
from agent.cli.cluster.freezes import warn_of_freezes
from agent.cli.cluster.judgement import run_is_due
from agent.cli.cluster.outcome import next_steps
from agent.cli.cluster.requester import asker, confirm_runs
from agent.cli.cluster.steer import has_active_or_due_run
from agent.cli.manifests import freeze_manifest, load_manifests
from agent.cli.output import FAILED, answer, current_scope, for_upgrade, note, say, say_objects, set_scope
from agent.rollout.cluster.snapshot import Cluster
from agent.rollout.intent.goal import asked_for, inputs_hash

# An Upgrade's name, and a function from its current spec to the Upgrade that should be stored.
Change = tuple[str, Callable[[UpgradeSpec], Upgrade]]


def apply(args: argparse.Namespace) -> int:
    """Run `agentctl apply`: write a file's Freezes and then its Upgrades, and follow the runs."""
    upgrades, wanted = load_manifests(args.file)
    changes = [(each.name, partial(_ignoring_stored, each)) for each in upgrades]
    if len(upgrades) == 1:
        set_scope(current_scope()._replace(upgrade=upgrades[0].name))
    with connect(args) as cluster:
        cluster.hosts()
        if args.dry_run:
            return _dry_run(cluster, upgrades, wanted, args.json)
        confirm_runs(cluster, args, lambda: [*changed(cluster, changes), *_freed(cluster, wanted)])
        written = [retry_on_conflict(partial(_write_freeze, cluster, each, args.json)) for each in wanted]
        # Wait for the coordinator to acknowledge the Freezes before writing any Upgrade, even with --no-wait.
        # Otherwise a run could take a host down before the coordinator has read the Freeze that should hold
        # it.
        if changes or not args.no_wait:
            written = [freezes.until_acknowledged(cluster, each) for each in written]
        if changes:
            return write_and_follow(cluster, changes, args)
    if args.json:
        say_objects([{"apiVersion": API_VERSION, "kind": FREEZE.name, **to_json(each)} for each in written])
    return 0


def _ignoring_stored(wanted: Upgrade, _: UpgradeSpec) -> Upgrade:
    """Return the file's Upgrade whatever spec is stored, since `apply` replaces a spec and does not edit it."""
    return wanted


def _freed(cluster: Connection, wanted: Sequence[Freeze]) -> list[Upgrade]:
    """Return the Upgrades with unfinished runs that the file's changes to existing Freezes would stop holding."""
    if not wanted:
        return []
    names = {each.name for each in wanted}
    replaced = [each for each in freezes.stored_freezes(cluster) if each.name in names]
    return [
        each
        for each in filter(has_active_or_due_run, cluster.upgrades())
        if freezes.in_force(replaced, each.name) and not freezes.in_force(wanted, each.name)
    ]


def _write_freeze(cluster: Connection, wanted: Freeze, as_json: bool) -> Freeze:
    """Create or update a Freeze from a manifest, record who changed its spec, and print what was done."""
    before = cluster.client.get(FREEZE, wanted.name)
    body = freeze_manifest(wanted)
    if before is None or before.spec != wanted.spec:
        body["metadata"].setdefault("annotations", {})[REQUESTER_ANNOTATION] = asker(cluster.client)
    if before is None:
        written, verb = freezes.create_freeze(cluster, body), "created"
    else:
        metadata = body["metadata"] | {"resourceVersion": before.metadata.resource_version}
        spec = merge_patch(freeze_manifest(before)["spec"], body["spec"])
        written = cluster.client.patch(FREEZE, wanted.name, {"metadata": metadata, "spec": spec})
        verb = "unchanged" if before.spec == wanted.spec else "changed"
    (note if as_json else say)(f"Freeze {written.name} {verb}.")
    return written


def _dry_run(
    cluster: Connection, upgrades: Sequence[Upgrade], wanted: Sequence[Freeze], as_json: bool
) -> int:
    """Print a forecast for the file's Upgrades or, if it has only Freezes, what those would hold."""
    from agent.cli.cluster.forecast import dry_run

    if upgrades:
        return dry_run(cluster, upgrades, as_json, partial(_with_freezes, wanted))
    lines = (f"Freeze {each.name} is valid. {freezes.what_it_holds(each)}" for each in wanted)
    answer(as_json, {"freezes": list(map(freezes.freeze_json, wanted))}, *lines, "Nothing was changed.")
    return 0


def _with_freezes(wanted: Sequence[Freeze], snapshot: Cluster) -> Cluster:
    return dataclasses.replace(snapshot, freezes=snapshot.freezes | {each.name: each for each in wanted})


class Written(NamedTuple):
    upgrade: Upgrade
    # A sentence that says what the write did.
    message: str
    # Whether the Upgrade was Halted before, and the write starts no new run.
    halted: bool


def write_and_follow(cluster: Connection, changes: Sequence[Change], args: argparse.Namespace) -> int:
    written = []
    for change in changes:
        written.append(write_change(cluster, change, args))
        (note if args.json else say)(written[-1].message)
    return follow_written(cluster, written, args)


def write_change(cluster: Connection, change: Change, args: argparse.Namespace) -> Written:
    """Create or update one Upgrade, and warn of a choice of hosts or a list of releases that may surprise."""
    before, after = retry_on_conflict(partial(_write, cluster, *change, args))
    if args.command != "apply" and args.hosts is None and after.spec.hosts:
        chosen = some(after.spec.hosts.names or ()) or "a selector"
        note(
            f"warning: {after.name} keeps its earlier choice of hosts ({chosen}). To drop that, give --all-hosts."
        )
    if after.spec.follow and is_plain_http(after.spec.follow.url):
        note(
            f"warning: {after.name} follows a list over plain http, which a host accepts only if its config has "
            "trustedKeys, or names the list in allowedUrls. agentctl cannot see those configs. If a host has "
            "neither, the first new release halts the run."
        )
    verb = "created" if before is None else "unchanged" if before.spec == after.spec else "changed"
    return Written(
        after, f"Upgrade {after.name} {verb}.", before is not None and _halted_already(before, after)
    )


def follow_written(cluster: Connection, written: Sequence[Written], args: argparse.Namespace) -> int:
    """Follow the runs of the Upgrades just written. If one stays Halted, say why and fail without following any."""
    upgrades = [each.upgrade for each in written]
    if not (halted := [each.upgrade for each in written if each.halted]):
        return follow_unless_no_wait(cluster, upgrades, args)
    for each in halted:
        note(*still_halted(each))
    _end_without_following(cluster, upgrades, args.json)
    return FAILED


def still_halted(upgrade: Upgrade) -> tuple[str, str]:
    """Return why the Upgrade is Halted, and what to do about that."""
    message = for_upgrade(upgrade.name, upgrade.status.message)
    return f"Upgrade {upgrade.name} is already Halted with this spec: {message}", " ".join(
        next_steps(upgrade)
    )


def follow_unless_no_wait(cluster: Connection, written: Sequence[Upgrade], args: argparse.Namespace) -> int:
    """Follow the runs to their end, unless --no-wait was given."""
    warn_of_freezes(cluster, [each.name for each in written])
    if not args.no_wait:
        return follow(cluster, written, args.json)
    _end_without_following(cluster, written, args.json)
    return 0


def _end_without_following(cluster: Connection, written: Sequence[Upgrade], as_json: bool) -> None:
    """Warn if no coordinator is there to act on the written Upgrades, and print them if JSON was asked for."""
    warn_if_no_coordinator(cluster)
    if as_json:
        say_objects([upgrade_json(each) for each in written])


def changed(cluster: Connection, changes: Sequence[Change]) -> list[Upgrade]:
    """Return the Upgrades that these changes would create or modify, in their new form.

    An Upgrade whose last applied manifest has an empty key under `spec.hosts` counts too, since the write unblocks
    it.
    """
    stored = {each.name: each for each in cluster.upgrades()}
    pairs = ((stored.get(name, Upgrade()), change) for name, change in changes)
    return [
        wanted
        for before, change in pairs
        if (wanted := change(before.spec)).spec != before.spec or faults_as_applied(before)
    ]


def _write(
    cluster: Connection, name: str, change: Callable[[UpgradeSpec], Upgrade], args: argparse.Namespace
) -> tuple[Upgrade | None, Upgrade]:
    """Apply `change` to the stored Upgrade with a compare-and-swap, and return the Upgrade before and after.

    If there is no such Upgrade, it is created, and the first value is None.
    """
    before = cluster.client.get(UPGRADE, name)
    wanted = change(before.spec if before else UpgradeSpec())
    if before is None:
        return None, create(cluster, wanted, args)
    body = _body(wanted.spec, args, before.metadata, wanted.metadata)
    patch = merge_patch(_written_part(before.spec, before.metadata), body)
    if faults_as_applied(before):
        # The manifest that kubectl last applied has an empty key in `spec.hosts`. Only a command that says
        # which hosts it means may override that, by removing kubectl's annotation.
        if not (args.command == "apply" or args.hosts or args.all_hosts):
            refuse_empty_hosts(before)
        patch.setdefault("metadata", {}).setdefault("annotations", {})[LAST_APPLIED_ANNOTATION] = None
    if not patch:
        return before, before
    metadata = patch.setdefault("metadata", {})
    if "spec" in patch:
        metadata.setdefault("annotations", {})[EDITOR_ANNOTATION] = asker(cluster.client)
    metadata["resourceVersion"] = before.metadata.resource_version
    return before, cluster.client.patch(UPGRADE, name, patch)


def create(cluster: Connection, wanted: Upgrade, args: argparse.Namespace) -> Upgrade:
    """Create the Upgrade, with an annotation that records who did so."""
    signed = {"metadata": {"name": wanted.name, "annotations": {EDITOR_ANNOTATION: asker(cluster.client)}}}
    return cluster.client.create(UPGRADE, merged(_body(wanted.spec, args, wanted.metadata), signed))


def _body(spec: UpgradeSpec, args: argparse.Namespace, *layers: Metadata) -> Json:
    """Return the JSON to write: the spec's non-default fields, those set by flags, and the labels and annotations."""
    return merged(_written_part(spec, *layers), {"spec": _flagged(spec, args)})


def _written_part(spec: UpgradeSpec, *layers: Metadata) -> Json:
    """Return the part of an Upgrade that agentctl writes: the spec without defaults, labels and annotations.

    The layers' labels and annotations are merged and never removed, because they also hold requests (such as
    skips) and other tools' data.
    """
    labels = {key: value for layer in layers for key, value in layer.labels.items()}
    annotations = {key: value for layer in layers for key, value in layer.annotations.items()}
    return {"metadata": {"labels": labels, "annotations": annotations}, "spec": _without_defaults(spec)}


def _without_defaults(value: Any) -> Any:
    """Convert a value to JSON data, leaving out the fields that have their default value.

    The field manager that writes a field owns it. If agentctl owned a defaulted field, a different value
    applied from Git would conflict with it.
    """
    if isinstance(value, Data):
        parts = ((field, getattr(value, field.name)) for field in fields(value))
        return {
            field.encode_name: _without_defaults(part)
            for field, part in parts
            if part != (field.default_factory() if callable(field.default_factory) else field.default)
        }
    return [_without_defaults(each) for each in value] if isinstance(value, tuple) else value


def _flagged(spec: UpgradeSpec, args: argparse.Namespace) -> Json:
    """Return the spec fields that were set by a flag, which are stored even if they equal the default."""
    given: Json = {}
    if getattr(args, "probation", None) is not None:
        given["probation"] = spec.probation
    if getattr(args, "max_unavailable", None) is not None:
        given["workers"] = {"maxUnavailable": spec.workers.max_unavailable}
    return given


def _halted_already(before: Upgrade, after: Upgrade) -> bool:
    """Return whether the Upgrade was Halted before this write, and the write starts no new run."""
    run = before.status.run
    same_run = run is not None and run.ended is not None and run.inputs == inputs_hash(asked_for(after))
    if faults_as_applied(before):
        return False
    retried = (before.spec.retry or "") != (after.spec.retry or "") or run_is_due(before)
    return phase_of(before) is Phase.HALTED and (before.spec == after.spec or same_run) and not retried
