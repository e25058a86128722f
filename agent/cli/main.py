"""The argument parser and entry point of `agentctl`.

A command's module is imported only when that command runs, so that `agentctl status` starts quickly.
"""

import argparse
import importlib
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from agent import __version__
from agent.api.errors import BadInput
from agent.cli import completion
from agent.cli.output import Scope, run_with_error_handling, set_scope

_EPILOG = """\
examples:
  agentctl status
  agentctl upgrade v1.34.3+k0s.0
  agentctl watch
  agentctl why

exit status: 0 success, 1 a failed check or run, 2 bad input"""


# The flags with which `check --cluster` describes the upgrade to check.
_AS_FOR_UPGRADE = ("name", "url", "sha256", "arch", "hosts")


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise BadInput(message, f"See `{self.prog} --help`.")

    def add_flag(self, *names: str, help: str) -> None:
        self.add_argument(*names, action="store_true", help=help)


class _Commands:
    def __init__(self, program: _Parser) -> None:
        self._parsers = program.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(self, act: str, summary: str, examples: list[str]) -> _Parser:
        """Add a subcommand, named by the first word of its first example.

        `act` names the function that runs the subcommand, as `module:function` under `agent.cli`.
        """
        parser = self._parsers.add_parser(
            examples[0].split()[0],
            help=summary,
            description=textwrap.fill(f"{summary[0].upper()}{summary[1:]}.", 78),
            epilog="examples:\n" + "\n".join(f"  agentctl {example}" for example in examples),
        )
        parser.set_defaults(act=act)
        _add_output(parser)
        if act.startswith("cluster."):
            _add_kubeconfig(parser)
        return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    as_json = _asks_for_json(words)
    set_scope(Scope())
    return run_with_error_handling("agentctl", lambda: _run(words, as_json), as_json)


def _asks_for_json(words: list[str]) -> bool:
    """Look for `-o json` before the full parse, so that errors in other arguments are printed as JSON too."""
    parser = _Parser(add_help=False)
    _add_output(parser)
    try:
        return getattr(parser.parse_known_args(words)[0], "output", "") == "json"
    except BadInput:
        return False


def _run(words: list[str], as_json: bool) -> int:
    completion.answer_shell(parser := build_parser())
    args = parser.parse_args(words, argparse.Namespace(json=as_json, kubeconfig=None, context=""))
    action = _action(args)
    if args.context and not (action.startswith("cluster.") or args.command == "report"):
        # The command would describe this host, and the user would take the output to be about that context.
        instead = "Add --cluster." if args.command in ("status", "check") else ""
        raise BadInput(f"`agentctl {args.command}` asks no cluster, so it takes no --context", instead)
    upgrade = getattr(args, "upgrade", None) or getattr(args, "name", None)
    set_scope(Scope(args.context, args.kubeconfig, upgrade=upgrade))
    module, function = action.split(":")
    status: int = getattr(importlib.import_module(f"agent.cli.{module}"), function)(args)
    return status


def _action(args: argparse.Namespace) -> str:
    """Return the function that runs the command, as `module:function`."""
    if args.command == "status" and args.all_contexts:
        return "cluster.fleet:fleet"
    if args.act == "host.check:check" and any(
        getattr(args, each) for each in (*_AS_FOR_UPGRADE, "timeout", "kubeconfig")
    ):
        raise BadInput("without --cluster, `agentctl check` takes only --version", "Add --cluster.")
    if args.command == "rollback":
        return _rollback_action(args)
    return str(args.act)


def _rollback_action(args: argparse.Namespace) -> str:
    """Return the function for `rollback HOST`, `--all` or `--local`, as `module:function`. Refuse a mixture."""
    if args.local + args.all + (args.host is not None) != 1:
        raise BadInput(
            "give either HOST or --local, or --all for every host", "See `agentctl rollback --help`."
        )
    if not args.local:
        return "cluster.rollback:roll_back_all" if args.all else "cluster.rollback:roll_back_host"
    if args.upgrade or args.kubeconfig or args.context:
        raise BadInput(
            "--local asks only this host's daemon, so it takes no --upgrade, --kubeconfig or --context"
        )
    return "host.rollback:roll_back_here"


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="agentctl", description="Look at k0s upgrades, start them, steer them.", epilog=_EPILOG
    )
    parser.add_argument("--version", action="version", version=f"agentctl {__version__}")
    _add_output(parser)
    _add_kubeconfig(parser)
    commands = _Commands(parser)
    _add_host_commands(commands)
    _add_file_commands(commands)
    _add_run_commands(commands)
    _add_pause_commands(commands)
    _add_steering_commands(commands)
    _add_install_command(commands)
    _add_setup_commands(commands, parser)
    return parser


# The output and kubeconfig flags are accepted before or after the subcommand. They have no default, because
# the subcommand's parser would use it to overwrite a value that was given before the subcommand.
def _add_output(parser: _Parser) -> None:
    parser.add_argument(
        "-o", "--output", choices=("text", "json"), default=argparse.SUPPRESS, help="default: text"
    )


def _add_kubeconfig(parser: _Parser) -> None:
    parser.add_argument(
        "--kubeconfig",
        type=Path,
        metavar="FILE",
        default=argparse.SUPPRESS,
        help="default: $KUBECONFIG, else this controller's admin.conf, else ~/.kube/config",
    )
    parser.add_argument(
        "--context", metavar="NAME", default=argparse.SUPPRESS, help="default: the kubeconfig's current one"
    )


def _add_yes(parser: _Parser) -> None:
    parser.add_flag("-y", "--yes", help="do not ask first on a terminal")


def _add_host_commands(commands: _Commands) -> None:
    status = commands.add(
        "host.status:status",
        "show this host, even with k0s, the API or the daemon down",
        ["status", "status --cluster -o json", "status --cluster --all-contexts"],
    )
    _add_kubeconfig(status)
    status.add_argument(
        "--cluster",
        action="store_const",
        dest="act",
        const="cluster.status:overview",
        help="show every Upgrade and host",
    )
    status.add_flag("--all-contexts", help="show one line for each cluster of the kubeconfig")
    check = commands.add(
        "host.check:check",
        "run the preflight checks on this host or on all, changing nothing",
        ["check", "check --version v1.34.3+k0s.0", "check --cluster --version 1.34"],
    )
    check.add_argument(
        "--version", metavar="VERSION", help="default: a restart, or with --cluster the upgrade that is due"
    )
    _add_cluster_check(check)
    inspect = commands.add(
        "host.check:inspect",
        "show the k0s install, as read from its files",
        ["inspect", "inspect --root /mnt/image -o json"],
    )
    inspect.add_argument(
        "--root", type=Path, metavar="DIR", default=Path("/"), help="read the files under DIR"
    )
    containerd = commands.add(
        "host.containerd:containerd_config",
        "print this host's containerd drop-ins in the format that k0s 1.36 needs",
        ["containerd-config", "containerd-config --write"],
    )
    containerd.add_argument(
        "files", nargs="*", type=Path, metavar="FILE", help="default: those in /etc/k0s/containerd.d"
    )
    containerd.add_flag("--write", help="save them for the switch, in /etc/k0s-agent/containerd-v3.d")
    report = commands.add(
        "host.report:report",
        "write one redacted file with all that a bug report needs",
        ["report", "report --file - > report.json"],
    )
    _add_kubeconfig(report)
    report.add_argument(
        "-f",
        "--file",
        metavar="FILE",
        help="a new file; - is standard output (default: a name with the time)",
    )


def _add_cluster_check(check: _Parser) -> None:
    check.add_argument(
        "--cluster",
        action="store_const",
        dest="act",
        const="cluster.check:check",
        help="download the binary on every host, check with it, and add the forecast",
    )
    _add_kubeconfig(check)
    options = check.add_argument_group("with --cluster")
    options.add_argument("--timeout", metavar="TIME", help="how long to wait for the hosts (default: 10m)")
    for flag in _AS_FOR_UPGRADE:
        repeats = "append" if flag == "hosts" else "store"
        options.add_argument(f"--{flag}", action=repeats, help="as for `agentctl upgrade`")
    check.set_defaults(now=False)


def _add_file_commands(commands: _Commands) -> None:
    validate = commands.add(
        "manifests:validate",
        "check Upgrades and Freezes offline, and print them with their defaults",
        ["validate upgrade.yaml"],
    )
    import_ = commands.add(
        "autopilot:import_",
        "print the Upgrade for an Autopilot Plan or UpdateConfig",
        ["import plan.yaml > upgrade.yaml"],
    )
    for each in (validate, import_):
        each.add_argument("file", metavar="FILE", help="YAML or JSON; - is standard input")


def _add_run_commands(commands: _Commands) -> None:
    upgrade = commands.add(
        "cluster.upgrade:upgrade",
        "upgrade the cluster to a version, and follow the run",
        [
            "upgrade 1.34 --dry-run",
            "upgrade 1.34.3 --now --all-contexts",
            "upgrade v1.34.3+k0s.0 --max-unavailable 25%",
            "upgrade v1.34.3+k0s.0 --url https://mirror.example/k0s --sha256 SUM",
        ],
    )
    upgrade.add_argument(
        "version",
        metavar="VERSION",
        help="such as v1.34.3+k0s.0; 1.34 or 1.34.3 means the newest such release",
    )
    upgrade.add_argument(
        "--url", help="of the binary (default: the official release); those of stops need `apply`"
    )
    upgrade.add_argument("--sha256", metavar="SUM", help="of the binary")
    upgrade.add_argument("--arch", help="that --url and --sha256 are for (default: this machine's)")
    restart = commands.add(
        "cluster.upgrade:restart_or_reboot",
        "restart k0s on one host after another, and follow the run",
        ["restart --dry-run", "restart --hosts w1,w2"],
    )
    reboot = commands.add(
        "cluster.upgrade:restart_or_reboot",
        "reboot one host after another, and follow the run",
        ["reboot --dry-run", "reboot --hosts w1,w2"],
    )
    upgrade.add_argument("--name", help="of the Upgrade (default: k0s, else the one that follows a list)")
    upgrade.add_flag("--now", help="let this one run ignore the windows; gates and freezes still hold")
    upgrade.add_flag("--all-contexts", help="start it in each cluster of the kubeconfig, and follow no run")
    for each, name in ((restart, "restart"), (reboot, "reboot")):
        each.add_argument("--name", default=name, help=f"of the Upgrade to replace (default: {name})")
        each.add_flag("--now", help="wait for no window, as is always so: the new Upgrade has none")
    for each in (upgrade, restart, reboot):
        hosts = each.add_mutually_exclusive_group()
        hosts.add_argument("--hosts", metavar="NAME,...", action="append", help="only these hosts")
        hosts.add_argument("--all-hosts", action="store_true", help="drop an earlier choice of hosts")
        each.add_argument(
            "--max-unavailable", metavar="N", help="workers down at once: a count or a percentage"
        )
        each.add_argument("--probation", metavar="TIME", help="of controllers and the canary, such as 90s")
    upgrade.add_argument(
        "--allow-missing-images",
        action=argparse.BooleanOptionalAction,
        help="restart hosts even while a Node lacks an image of k0s's system pods",
    )
    apply = commands.add(
        "cluster.apply:apply",
        "create or replace Upgrades and Freezes from a file, and follow the runs",
        ["apply -f upgrade.yaml", "apply -f upgrade.yaml --dry-run"],
    )
    apply.add_argument(
        "-f", "--file", metavar="FILE", required=True, help="YAML or JSON; - is standard input"
    )
    for each in (upgrade, restart, reboot, apply):
        each.add_flag("--dry-run", help="print a forecast, and change nothing")
        each.add_flag("--no-wait", help="do not follow the run")
        _add_yes(each)
    watch = commands.add(
        "cluster.follow:watch",
        "follow the current run, and exit 0 if it ends Complete and Ready",
        ["watch", "watch --upgrade k0s"],
    )
    why = commands.add("cluster.status:why", "say what the run waits for, and what to do", ["why"])
    history = commands.add(
        "cluster.history:history",
        "list the runs, newest first, with who asked and each host's turn",
        ["history", "history --local"],
    )
    history.add_argument(
        "--local",
        action="store_const",
        dest="act",
        const="cluster.history:local_history",
        help="this host's own, with no API server",
    )
    commands.add(
        "cluster.history:proven",
        "print the releases that this cluster has proven, as follow.provenBy reads them",
        ["proven", "proven --context staging"],
    )
    for each in (watch, why, history):
        each.add_argument("--upgrade", metavar="NAME", help="only this Upgrade")


def _add_pause_commands(commands: _Commands) -> None:
    pause = commands.add(
        "cluster.pause:pause",
        "freeze the cluster: no host begins a turn, and those in flight finish",
        ["pause", "pause --for 2d --reason incident-4711", "pause --upgrade k0s"],
    )
    pause.add_argument("--upgrade", metavar="NAME", help="only this Upgrade (default: all, later ones too)")
    end = pause.add_mutually_exclusive_group()
    end.add_argument("--until", metavar="TIME", help="such as 2027-01-10T08:00:00Z (default: until `resume`)")
    end.add_argument("--for", dest="duration", metavar="DURATION", help="such as 90m or 7d")
    pause.add_argument("--reason", metavar="TEXT", default="", help="shown wherever a run is held")
    resume = commands.add("cluster.pause:resume", "go on after a pause", ["resume", "resume --upgrade k0s"])
    resume.add_argument("--upgrade", metavar="NAME", help="end the pause of this Upgrade")
    _add_yes(resume)
    for each in (pause, resume):
        each.add_flag("--all-contexts", help="in each cluster of the kubeconfig, with a line for each")


def _add_steering_commands(commands: _Commands) -> None:
    def steering(summary: str, *examples: str) -> _Parser:
        parser = commands.add(f"cluster.steer:{examples[0].split()[0]}", summary, list(examples))
        parser.add_argument("--upgrade", metavar="NAME", help="needed when more than one could be meant")
        return parser

    steering("end the run; hosts in flight finish", "abort", "abort --upgrade k0s")
    retry = steering("start a new run of the same spec, and follow it", "retry", "retry --no-wait")
    retry.add_flag("--no-wait", help="do not follow the run")
    skip = steering("let the run go on without a host", "skip w3")
    release = steering(
        "free the slot of a host that is off or beyond repair", "release w3", "release w3 --yes"
    )
    for each in (skip, release):
        each.add_argument("host", metavar="HOST", help="as `agentctl status --cluster` names it")
    rollback = steering(
        "take a host back to its last good version, and follow it",
        "rollback w3",
        "rollback --all",
        "rollback --local",
    )
    rollback.add_argument("host", metavar="HOST", nargs="?", help="as `agentctl status --cluster` names it")
    rollback.add_flag("--local", help="this host, with no API server and no drain")
    rollback.add_flag("--all", help="every host, whatever windows and gates say")
    rollback.add_flag("--no-wait", help="do not follow the rollback")
    for each in (retry, release, rollback):
        _add_yes(each)


def _add_install_command(commands: _Commands) -> None:
    install = commands.add(
        "install.command:install",
        "install or update the agent on many hosts, through ssh",
        [
            "install --k0sctl k0sctl.yaml --package dist",
            "install --ssh root@c1,admin@w1:2222 --package dist/*.deb --dry-run",
        ],
    )
    hosts = install.add_mutually_exclusive_group(required=True)
    hosts.add_argument("--k0sctl", metavar="FILE", help="the hosts of this k0sctl file; - is standard input")
    hosts.add_argument("--ssh", metavar="USER@HOST,...", action="append", help="each may end in :PORT")
    install.add_argument(
        "--package",
        metavar="FILE",
        type=Path,
        nargs="+",
        action="extend",
        required=True,
        help="debs, rpms and tarballs of one version, or a folder that has them",
    )
    install.add_argument("--skip", metavar="HOST,...", action="append", help="leave these hosts out")
    install.add_argument(
        "--parallel", metavar="N", type=int, default=8, help="hosts at once, after the first (default: 8)"
    )
    install.add_argument(
        "--timeout",
        metavar="TIME",
        default="30m",
        help="how long to wait for hosts that are passed over (default: 30m)",
    )
    install.add_flag("--ignore-turns", help="do not pass over a host that is in its turn")
    install.add_flag("--allow-downgrade", help="replace a newer agent too")
    install.add_flag("--dry-run", help="print each host's package, and change nothing")


def _add_setup_commands(commands: _Commands, program: _Parser) -> None:
    purge = commands.add(
        "cluster.purge:purge_command",
        "remove the agent's objects from a cluster, once the agents are gone",
        ["purge", "purge --yes --kubeconfig admin.conf"],
    )
    _add_yes(purge)
    purge.add_flag("--force", help="even though a slot is still held")
    complete = commands.add(
        "completion:print_script",
        "print a shell's completion script",
        ["completion bash > ~/.local/share/bash-completion/completions/agentctl"],
    )
    completion.add_arguments(complete, program)
