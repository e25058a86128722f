"""Which service runs k0s, and with what command."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from agent.api.errors import AgentError
from agent.host.init.installed import Installed, find_service
from agent.host.init.launch import UNKNOWN, Launch, Opaque
from agent.host.init.search import services_mentioning
from agent.host.init.tree import Tree
from agent.host.k0s.computed import remembered_launch, running_launch
from agent.host.k0s.flags import parse_flags

_USUAL_NAMES = ("k0scontroller", "k0sworker")


class Command(NamedTuple):
    launch: Launch
    # Only of a command that the service computes: the digests of its files, by path.
    computed_by: dict[str, str] | None = None


def find_k0s_service(root: Path) -> tuple[Installed, tuple[str, ...]]:
    """The service in use, and a warning if there are others."""
    return find_service(Tree(root), _USUAL_NAMES, lambda: _hand_written(root))


def command_of(service: Installed, root: Path) -> Command:
    tree = Tree(root)
    try:
        return Command(_checked(service.launch(tree), tree))
    except Opaque as error:
        if not tree.live:
            raise
        if launch := running_launch(service) or remembered_launch(service):
            warning = f"{service.name} computes its command, so its flags are those that k0s last ran with"
            return Command(replace(launch, warnings=(warning,)), tree.digests)
        remedy = f"If it ends in `exec`, start {service.name}: the running k0s will tell. {error.remedy}"
        raise AgentError(error.cause, remedy) from None


def service_environment() -> dict[str, str]:
    """That of this host's k0s if it runs, else what the files say. Empty if neither can be read."""
    with suppress(AgentError):
        service, _ = find_k0s_service(Path("/"))
        launch = running_launch(service) or service.launch(Tree(Path("/")))
        return {name: value for name, value in launch.env.items() if UNKNOWN not in value}
    return {}


def _hand_written(root: Path) -> list[Installed]:
    def runs_k0s(service: Installed) -> bool:
        try:
            return "k0s" in os.path.basename(command_of(service, root).launch.argv[0])
        except AgentError:
            return False

    others = (each for each in services_mentioning(Tree(root), "k0s") if each.name != "k0s-agent")
    return list(filter(runs_k0s, others))


def _checked(launch: Launch, tree: Tree) -> Launch:
    try:
        flags = parse_flags(launch.argv[1:])
    except AgentError as error:
        raise AgentError(f"{launch.source}: {error.cause}", error.remedy) from None
    if not flags.command:
        # A program such as `nice`, or a script in another language, may exec k0s in its turn.
        program = launch.argv[0]
        if tree.head(program, 2) == b"#!":
            tree.read(program)
        raise (Opaque if tree.is_file(program) else AgentError)(
            f"{launch.source} runs {program}, but not as `k0s controller` or `k0s worker`",
            "Have the service run k0s itself, as `k0s install` does.",
        )
    if UNKNOWN in launch.env.get("AUTOPILOT_HOSTNAME", ""):
        raise Opaque(
            f"AUTOPILOT_HOSTNAME for {launch.source} cannot be known without running something",
            "Write its value out.",
        )
    return launch
