"""The `k0s-agent` command: runs the daemon, coordinator or Cluster API extension, and installs the service."""

import argparse
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from agent import __version__
from agent.api.errors import AgentError
from agent.cli import completion
from agent.cli.helptext import K0S_AGENT, describe
from agent.cli.output import FAILED, run_with_error_handling, say
from agent.runtime import paths


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse(argv)
    return run_with_error_handling("k0s-agent", lambda: args.act(args))


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse the command line. The parser is local to this function, so that the daemon does not keep it in memory."""
    completion.answer_shell(parser := build_parser())
    return parser.parse_args(argv)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="k0s-agent",
        description="The daemon that upgrades k0s on this host. Use agentctl to start upgrades and to follow them.",
        epilog="example: sudo k0s-agent install",
    )
    parser.add_argument("--version", action="version", version=f"k0s-agent {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, example: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name,
            help=summary,
            description=describe(summary, K0S_AGENT[name]),
            epilog=f"example: {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    run = command("run", "run the daemon in the foreground", "k0s-agent run")
    coordinator = command(
        "coordinator",
        "run the coordinator alone, for a hosted control plane",
        "k0s-agent coordinator --kubeconfig admin.conf",
    )
    extension = command(
        "cluster-api",
        "serve Cluster API's hooks for in-place updates",
        "k0s-agent cluster-api --listen :9443 --cert-dir /etc/tls",
    )
    extension.add_argument(
        "--listen",
        required=True,
        metavar="HOST:PORT",
        help="the address to serve HTTPS on; :PORT means every address",
    )
    extension.add_argument(
        "--cert-dir",
        required=True,
        type=Path,
        metavar="DIR",
        help="the folder that holds tls.crt and tls.key; renewing them needs no restart",
    )
    extension.set_defaults(act=_serve_hooks)
    for each in (coordinator, extension):
        each.add_argument(
            "--kubeconfig",
            type=Path,
            metavar="FILE",
            help="the kubeconfig to use (default: the service account of the pod that this runs in)",
        )
    for each in (run, coordinator):
        each.add_argument(
            "--config",
            type=Path,
            metavar="FILE",
            help=f"the agent's config file (default: {paths.CONFIG_FILE}, if it exists)",
        )
        each.set_defaults(act=_serve)

    install = command(
        "install", "install the agent's service, enable it and start it", "sudo k0s-agent install"
    )
    install.add_argument(
        "--root", type=Path, metavar="DIR", help="only write the service file, under DIR, as for a disk image"
    )
    install.add_argument(
        "--init",
        choices=("systemd", "openrc"),
        help="the init system to write the service file for (default: the one that is running)",
    )
    install.set_defaults(act=_install)

    uninstall = command(
        "uninstall",
        "stop and remove the agent's service",
        "sudo k0s-agent uninstall --purge",
    )
    uninstall.add_argument(
        "--purge", action="store_true", help="also remove the agent's journal, backups and config"
    )
    uninstall.add_argument(
        "--force", action="store_true", help="uninstall even though this host has not finished its turn"
    )
    uninstall.set_defaults(act=_uninstall)

    slot = command("slot", "print a line if a run is draining or restarting this host", "sudo k0s-agent slot")
    slot.set_defaults(act=_print_slot)

    crds = command("crds", "print the CustomResourceDefinitions", "k0s-agent crds | kubectl apply -f -")
    crds.set_defaults(act=_print_crds)

    complete = command("completion", "print a shell's completion script", "k0s-agent completion bash")
    completion.add_arguments(complete, parser)
    complete.set_defaults(act=completion.print_script, json=False)
    return parser


def _serve(args: argparse.Namespace) -> int:
    """Run the daemon, or the coordinator alone, in the foreground until it is stopped."""
    # httpcore loads anyio if that is installed, which takes 0.6 MiB. Only the Cluster API extension needs it.
    sys.modules.setdefault("anyio", None)  # type: ignore[arg-type]
    from agent.runtime.configloader import load_config
    from agent.runtime.daemon import run, run_coordinator, run_without_config
    from agent.runtime.supervision import start_logging

    start_logging()
    try:
        if args.command == "coordinator":
            return run_coordinator(args.kubeconfig, load_config(args.config))
        try:
            config = load_config(args.config)
        except AgentError as fault:
            return run_without_config(fault)
        return run(config)
    except AgentError:
        raise
    except Exception:
        # A daemon's crash cannot be repeated with K0S_AGENT_TRACEBACK set, so the traceback is always logged.
        logging.getLogger(__name__).exception("k0s-agent crashed")
        return FAILED


def _serve_hooks(args: argparse.Namespace) -> int:
    from agent.clusterapi.server import serve
    from agent.runtime.supervision import start_logging

    start_logging()
    return serve(args.listen, args.cert_dir, args.kubeconfig)


def _install(args: argparse.Namespace) -> int:
    from agent.cli.service.installer import install

    say(install(args.root, args.init))
    return 0


def _uninstall(args: argparse.Namespace) -> int:
    from agent.cli.service.installer import uninstall

    say(uninstall(args.purge, args.force))
    return 0


def _print_slot(args: argparse.Namespace) -> int:
    """Print a line if an upgrade may be restarting k0s on this host, so that a script can wait for that to end."""
    from agent.cli.service.installer import held_slot

    if evidence := held_slot():
        say(evidence)
    return 0


def _print_crds(args: argparse.Namespace) -> int:
    from agent.api.schema import crds
    from agent.runtime.documents import dump_yaml

    print("---\n".join(dump_yaml(crd) for crd in crds()), end="", flush=True)
    return 0
