"""`k0s-agent`: the daemon, the coordinator alone, and their installation."""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path

from agent import __version__, paths
from agent.api.errors import AgentError
from agent.cli.output import FAILED, guarded, say


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    return guarded("k0s-agent", lambda: args.act(args))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="k0s-agent",
        description="The daemon that upgrades k0s on this host. Use agentctl to look at it and to steer it.",
    )
    parser.add_argument("--version", action="version", version=f"k0s-agent {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, example: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, epilog=f"example: {example}")

    run = command("run", "run the daemon in the foreground", "k0s-agent run")
    coordinator = command(
        "coordinator",
        "run the coordinator alone, for a hosted control plane",
        "k0s-agent coordinator --kubeconfig admin.conf",
    )
    coordinator.add_argument(
        "--kubeconfig", type=Path, metavar="FILE", required=True, help="a cluster admin's"
    )
    for each in (run, coordinator):
        each.add_argument("--config", type=Path, metavar="FILE", help=f"default: {paths.CONFIG_FILE}, if any")
        each.set_defaults(act=_serve)

    install = command("install", "install the service, enable it and (re)start it", "sudo k0s-agent install")
    install.add_argument("--root", type=Path, metavar="DIR", help="only write the service file, under DIR")
    install.add_argument("--init", choices=("systemd", "openrc"), help="default: the one that runs")
    install.set_defaults(act=_install)

    crds = command("crds", "print the CustomResourceDefinitions", "k0s-agent crds | kubectl apply -f -")
    crds.set_defaults(act=_print_crds)
    return parser


def _serve(args: argparse.Namespace) -> int:
    from agent.config import load_config
    from agent.daemon import run, run_coordinator
    from agent.supervision import start_logging

    config = load_config(args.config)
    start_logging()
    try:
        if args.command == "coordinator":
            return run_coordinator(args.kubeconfig, config)
        return run(config)
    except AgentError:
        raise
    except Exception:
        # Nobody is there to run it again for a traceback.
        logging.getLogger(__name__).exception("k0s-agent crashed")
        return FAILED


def _install(args: argparse.Namespace) -> int:
    from agent.cli.installer import install

    say(install(args.root, args.init))
    return 0


def _print_crds(args: argparse.Namespace) -> int:
    from agent.api.schema import crds
    from agent.cli.manifests import dump_yaml

    print("---\n".join(dump_yaml(crd) for crd in crds()), end="", flush=True)
    return 0
