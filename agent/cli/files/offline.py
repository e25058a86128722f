"""`agentctl validate` and `agentctl import`: files in, manifests out, and no cluster."""

import argparse

from agent.api.meta import Json
from agent.cli.files.autopilot import import_plan
from agent.cli.files.manifests import dump_yaml, load_upgrades, manifest
from agent.cli.output import json_text, note, say_objects


def validate(args: argparse.Namespace) -> int:
    _print([manifest(upgrade) for upgrade in load_upgrades(args.file)], args.json)
    return 0


def import_(args: argparse.Namespace) -> int:
    upgrade, warnings = import_plan(args.file)
    note(*(f"warning: {warning}" for warning in warnings))
    _print([manifest(upgrade)], args.json)
    return 0


def _print(manifests: list[Json], as_json: bool) -> None:
    if as_json:
        say_objects(manifests)
    else:
        print("---\n".join(map(_document, manifests)), end="", flush=True)


def _document(manifest: Json) -> str:
    text = dump_yaml(manifest)
    # YAML leaves a bidi override as it is. JSON is YAML too, and can escape it.
    return text if text.replace("\n", "").replace("\t", "").isprintable() else json_text(manifest) + "\n"
