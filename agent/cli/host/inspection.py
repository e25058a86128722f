"""`agentctl inspect`: shows the k0s installation as the agent detects it."""

import argparse
import shlex

from agent.api.errors import BadInput
from agent.api.meta import Json
from agent.cli.output import answer, labelled, note
from agent.k0s.install import Install, find_install


def inspect(args: argparse.Namespace) -> int:
    if not args.root.is_dir():
        raise BadInput(f"--root {args.root} is not a directory")
    install = find_install(args.root)
    note(*(f"warning: {warning}" for warning in install.warnings))
    rows = [
        ("Host", install.name),
        ("Service", f"{install.service} ({install.init})"),
        ("Role", install.role),
        ("Binary", install.binary),
        ("Arguments", shlex.join(install.shown_args)),
        ("Data", install.data_dir),
        ("Config", install.config_file or ""),
        ("Hostname", install.hostname),
        ("Node", install.node_name or ""),
    ]
    answer(args.json, install_json(install), *labelled(rows))
    return 0


def install_json(install: Install) -> Json:
    return {
        "init": install.init,
        "service": install.service,
        "role": install.role,
        "binary": install.binary,
        "args": install.shown_args,
        "dataDir": install.data_dir,
        "configFile": install.config_file,
        "nodeName": install.node_name,
        "hostname": install.hostname,
        "name": install.name,
        "warnings": install.warnings,
    }
