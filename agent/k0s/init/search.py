"""Finds the services whose files mention a program, whatever they are called."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from agent.api.errors import AgentError
from agent.k0s.init import script, unit
from agent.k0s.init.installed import Installed
from agent.k0s.init.tree import Tree

_SEARCHED = 64 << 10
_COMMAND = re.compile(rb"^[ \t]*(?:ExecStart|command|command_args)[ \t]*=.*", re.MULTILINE)
_PATH = re.compile(rb"/[\w./+-]{1,255}")
_MOST_PATHS = 8


def services_mentioning(tree: Tree, word: str) -> list[Installed]:
    """Return the services that mention `word` in their name, their file, or a script that they run.

    This is a cheap filter. Working out the command of every service would take seconds.
    """
    found: dict[str, Installed] = {}
    for service in _services(tree):
        with suppress(AgentError):
            real = tree.real(service.path)
            # If a service has aliases, prefer the real file to the symlinks.
            if (real not in found or real == service.path) and _mentions(tree, service, word):
                found[real] = service
    return list(found.values())


def _services(tree: Tree) -> Iterator[Installed]:
    for init, folders, ending in (("systemd", unit.FOLDERS, ".service"), ("openrc", script.FOLDERS, "")):
        paths: dict[str, str] = {}
        for folder in folders:
            with suppress(OSError, AgentError):
                for file in sorted(os.listdir(tree.resolve(folder))):
                    paths.setdefault(file, f"{folder}/{file}")
        for file, path in paths.items():
            # Skip template units (name@.service), which are not services by themselves.
            if file.endswith(ending) and file[0].isalnum() and "@" not in file:
                yield Installed(init, file.removesuffix(ending), path)


def _mentions(tree: Tree, service: Installed, word: str) -> bool:
    text = tree.head(service.path, _SEARCHED)
    if word in service.name or word.encode() in text:
        return True
    paths = _PATH.findall(b" ".join(_COMMAND.findall(text)))[:_MOST_PATHS]
    scripts = (path for path in map(bytes.decode, paths) if tree.head(path, 2) == b"#!")
    return any(word.encode() in tree.head(path, _SEARCHED) for path in scripts)
