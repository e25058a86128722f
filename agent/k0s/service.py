"""Finds the service that runs k0s, and the command that it runs."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from agent.api.errors import AgentError
from agent.k0s.computed import remembered_launch, running_launch
from agent.k0s.flags import parse_flags
from agent.k0s.init.installed import Installed, find_service
from agent.k0s.init.launch import UNKNOWN, Launch, Opaque
from agent.k0s.init.search import services_mentioning
from agent.k0s.init.tree import Tree

_USUAL_NAMES = ("k0scontroller", "k0sworker")


class Command(NamedTuple):
    launch: Launch
    # Set only if the service computes its command at run time: the SHA-256 of each of its files, by path.
    computed_by: dict[str, str] | None = None


def find_k0s_service(root: Path) -> tuple[Installed, tuple[str, ...]]:
    """Return the service that runs k0s, and a warning if several are installed."""
    return find_service(Tree(root), _USUAL_NAMES, lambda: _hand_written(root))


def command_of(service: Installed, root: Path) -> Command:
    """Return the service's command from its files or, if they compute it, as k0s was last seen to run."""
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
    """Return the environment of the running k0s, or else the one in its service's files, or else {}."""
    with suppress(AgentError):
        service, _ = find_k0s_service(Path("/"))
        launch = running_launch(service) or service.launch(Tree(Path("/")))
        return {name: value for name, value in launch.env.items() if UNKNOWN not in value}
    return {}


def _hand_written(root: Path) -> list[Installed]:
    """Return the services that run k0s, whatever they are named."""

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
        # The program may still exec k0s, as `nice` or a script in another language can. Reading a script
        # records its digest, so that a later edit is noticed.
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
