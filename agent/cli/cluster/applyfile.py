"""`agentctl apply`: writes the Freezes of a file, and then its Upgrades."""

import argparse
import dataclasses
from collections.abc import Sequence
from functools import partial

from agent.api.freeze import Freeze
from agent.api.kinds import FREEZE
from agent.api.meta import API_VERSION, merge_patch, to_json
from agent.api.requests import REQUESTER_ANNOTATION
from agent.api.upgrade import Upgrade, UpgradeSpec
from agent.cli.cluster import freezes, start
from agent.cli.cluster.access import Connection, connect, retry_on_conflict
from agent.cli.cluster.consent import confirm_runs
from agent.cli.cluster.events import asker
from agent.cli.cluster.steer import has_active_or_due_run
from agent.cli.files.manifests import freeze_manifest, load_manifests
from agent.cli.output import answer, note, say, say_objects
from agent.cli.suggestions import current_scope, set_scope
from agent.rollout.cluster.snapshot import Cluster


def apply(args: argparse.Namespace) -> int:
    upgrades, wanted = load_manifests(args.file)
    changes = [(each.name, partial(_replaced, each)) for each in upgrades]
    if len(upgrades) == 1:
        set_scope(current_scope()._replace(upgrade=upgrades[0].name))
    with connect(args) as cluster:
        cluster.hosts()
        if args.dry_run:
            return _dry_run(cluster, upgrades, wanted, args.json)
        confirm_runs(cluster, args, lambda: [*start.changed(cluster, changes), *_freed(cluster, wanted)])
        written = [retry_on_conflict(partial(_write, cluster, each, args.json)) for each in wanted]
        # Wait for the coordinator to acknowledge the Freezes before writing any Upgrade, even with --no-wait.
        # Otherwise a run could take a host down before the coordinator has read the Freeze that should hold
        # it.
        if changes or not args.no_wait:
            written = [freezes.until_acknowledged(cluster, each) for each in written]
        if changes:
            return start.write_and_follow(cluster, changes, args)
    if args.json:
        say_objects([{"apiVersion": API_VERSION, "kind": FREEZE.name, **to_json(each)} for each in written])
    return 0


def _replaced(wanted: Upgrade, _: UpgradeSpec) -> Upgrade:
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


def _write(cluster: Connection, wanted: Freeze, as_json: bool) -> Freeze:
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
    from agent.cli.cluster.forecast import dry_run

    if upgrades:
        return dry_run(cluster, upgrades, as_json, partial(_with_freezes, wanted))
    lines = (f"Freeze {each.name} is valid. {freezes.what_it_holds(each)}" for each in wanted)
    answer(as_json, {"freezes": list(map(freezes.freeze_json, wanted))}, *lines, "Nothing was changed.")
    return 0


def _with_freezes(wanted: Sequence[Freeze], snapshot: Cluster) -> Cluster:
    return dataclasses.replace(snapshot, freezes=snapshot.freezes | {each.name: each for each in wanted})
