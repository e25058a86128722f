"""Finds which of several services a host really uses, and under which init system."""

from collections.abc import Callable
from typing import NamedTuple

from agent.api.errors import AgentError
from agent.k0s.init import service_for
from agent.k0s.init.launch import Launch
from agent.k0s.init.script import is_in_runlevel, read_script, script_path
from agent.k0s.init.tree import Tree
from agent.k0s.init.unit import is_enabled, is_masked, read_unit, unit_path
from agent.k0s.init.wrappers import unwrapped


class Installed(NamedTuple):
    init: str
    name: str
    path: str

    def launch(self, tree: Tree) -> Launch:
        if not tree.is_file(self.path):
            raise AgentError(f"{self.path} does not lead to a file", "Restore the file, or remove the link.")
        read = read_unit if self.init == "systemd" else read_script
        return unwrapped(tree, read(tree, self.name, self.path))


def find_service(
    tree: Tree, names: tuple[str, ...], otherwise: Callable[[], list[Installed]] = list
) -> tuple[Installed, tuple[str, ...]]:
    """Return the service that the host uses, and a warning if several are installed.

    If none of `names` is usable under the running init system, `otherwise` is called for more candidates.
    """
    found = [
        Installed(init, name, path)
        for init, find in (("systemd", unit_path), ("openrc", script_path))
        for name in names
        if (path := find(tree, name))
    ]
    init = _running_init(tree)
    if not any(init in (None, each.init) and not _is_masked(tree, each) for each in found):
        found += [each for each in otherwise() if each not in found]
    if not found:
        raise AgentError(
            f"k0s is not installed {'on this host' if tree.live else f'under {tree.root}'}: "
            f"there is no systemd unit or OpenRC script for {' or '.join(names)}, and no other is seen to run k0s",
            "Install the service with `k0s install`.",
        )
    usable = [each for each in found if not _is_masked(tree, each)]
    if not usable:
        raise AgentError(f"{found[0].path} is masked or empty", f"Run `systemctl unmask {found[0].name}`.")
    candidates = [each for each in usable if init in (None, each.init)]
    if not candidates:
        raise AgentError(
            f"The host runs {init}, which does not use {usable[0].path}",
            "Write the service again with `k0s install --force`.",
        )
    if len(candidates) == 1:
        return candidates[0], ()
    both = " and ".join(each.path for each in candidates)
    for reason, test in (("active", _is_active), ("enabled", _is_enabled)):
        chosen = [each for each in candidates if test(tree, each)]
        if len(chosen) == 1:
            return chosen[0], (f"{both} are both installed; using {chosen[0].path}, which is {reason}",)
        if chosen:
            paths = " and ".join(each.path for each in chosen)
            raise AgentError(f"{paths} are both {reason}", "Stop and remove the one that is not wanted.")
    raise AgentError(
        f"{both} are both installed, and neither is active or enabled", "Remove the one that is not wanted."
    )


def _running_init(tree: Tree) -> str | None:
    if tree.has("/run/systemd/system"):
        return "systemd"
    return "openrc" if tree.has("/run/openrc") else None


def _is_masked(tree: Tree, service: Installed) -> bool:
    return service.init == "systemd" and is_masked(tree, service.path)


def _is_active(tree: Tree, service: Installed) -> bool:
    if tree.live:
        return service_for(service.init, service.name).state().active
    if service.init == "systemd":
        return tree.has(f"/run/systemd/units/invocation:{service.name}.service")
    return tree.has(f"/run/openrc/started/{service.name}")


def _is_enabled(tree: Tree, service: Installed) -> bool:
    return (is_enabled if service.init == "systemd" else is_in_runlevel)(tree, service.name)
