"""`agentctl validate` and `agentctl import`, which read a file and print manifests without a cluster."""

import argparse
import sys

from agent.api.errors import BadInput
from agent.api.meta import Json
from agent.cli.files.autopilot import upgrade_for_plan
from agent.cli.files.manifests import (
    dump_yaml,
    freeze_manifest,
    is_plan,
    is_update_config,
    load_manifests,
    load_objects,
    manifest,
)
from agent.cli.files.updateconfig import upgrade_for_config
from agent.cli.output import note, say_objects


def validate(args: argparse.Namespace) -> int:
    upgrades, freezes = load_manifests(args.file)
    _print([*map(freeze_manifest, freezes), *map(manifest, upgrades)], args.json)
    return 0


def import_(args: argparse.Namespace) -> int:
    source, objects = load_objects(args.file)
    configs = list(filter(is_update_config, objects))
    if configs and any(map(is_plan, objects)):
        note("warning: the UpdateConfig beside the Plan is left out. Import it from a file of its own.")
        configs = []
    if len(configs) > 1:
        raise BadInput(f"{source} holds {len(configs)} UpdateConfigs", "Import them one at a time.")
    upgrade, warnings = (
        upgrade_for_config(source, configs[0]) if configs else upgrade_for_plan(source, objects)
    )
    note(*(f"warning: {warning}" for warning in warnings))
    _print([manifest(upgrade)], args.json)
    return 0


def _print(manifests: list[Json], as_json: bool) -> None:
    if as_json:
        say_objects(manifests)
    else:
        # YAML is UTF-8, whatever the locale.
        sys.stdout.buffer.write("---\n".join(map(_document, manifests)).encode())
        sys.stdout.flush()


def _document(manifest: Json) -> str:
    """Return the manifest as YAML, with unprintable characters escaped so that a terminal cannot obey them.

    The YAML writer leaves some of them unescaped, but only inside double quotes, where escapes are valid.
    """
    return "".join(
        each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in dump_yaml(manifest)
    )
