"""Runs in the finished bundle, and fails if its Python lacks anything that the agent uses.

conda-forge builds against a very old glibc, which leaves some functions and constants out of `os` and its like.
"""

import ast
import importlib
import inspect
import pkgutil
import sys
import zoneinfo
from collections.abc import Iterator
from types import ModuleType

import agent

# The agent imports these late.
_LATE = (
    "Cryptodome.Signature.eddsa",
    "apprise.plugins.custom_json",
    "argcomplete",
    "pyroute2",
    "rich.live",
    "rich.table",
    "ruamel.yaml",
    "systemd.daemon",
    "systemd.journal",
)


def missing(module: ModuleType) -> Iterator[str]:
    for node in ast.walk(ast.parse(inspect.getsource(module))):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            name = node.value.id
            used = vars(module).get(name)
            if name in sys.stdlib_module_names and inspect.ismodule(used) and not hasattr(used, node.attr):
                yield f"{module.__name__} uses {name}.{node.attr}"


if __name__ == "__main__":
    for late in _LATE:
        importlib.import_module(late)
    # A host may have no time zones of its own, and the windows need them.
    zoneinfo.reset_tzpath(())
    zoneinfo.ZoneInfo("Europe/Helsinki")
    names = [found.name for found in pkgutil.walk_packages(agent.__path__, "agent.")]
    if lacking := sorted({each for name in names for each in missing(importlib.import_module(name))}):
        sys.exit("\n".join([*lacking, "The bundled Python has none of these. See bundle/sitecustomize.py."]))
