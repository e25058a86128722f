"""Every public module, function, class, method and constant of a release still imports from its old path.

A line of a list in tests/stored is `module`, `module:name` or `module:name(parameters)`. `name=` is keyword-only.
"""

import importlib
import inspect
import json
import subprocess
import sys
from functools import reduce
from pathlib import Path

import pytest

from agent.compat.moved import MODULES, NAMES

STORED = Path(__file__).parents[2] / "stored"
LINES = sorted({line for path in STORED.glob("names-*.txt") for line in path.read_text().splitlines()})
RELEASED_MODULES = [line for line in LINES if ":" not in line]


def in_a_new_python(*arguments, **more):
    command = [sys.executable, *arguments]
    return subprocess.Popen(command, cwd=STORED.parents[1], stdout=subprocess.PIPE, text=True, **more)


@pytest.mark.parametrize("module", RELEASED_MODULES)
def test_a_released_module_has_its_names_and_they_take_their_old_arguments(module):
    imported = importlib.import_module(module)
    for line in (each for each in LINES if each.startswith(f"{module}:")):
        name, called, listed = line.partition(":")[2].removesuffix(")").partition("(")
        found = reduce(getattr, name.split("."), imported)
        if not called:
            continue
        old = listed.replace(",", " ").split()
        now = [each for each in inspect.signature(found).parameters.values() if each.name != "self"]
        positional = [each for each in old if not each.endswith("=")]
        assert [each.name for each in now][: len(positional)] == positional, line
        assert {each.rstrip("=") for each in old} <= {each.name for each in now}, line
        added = (each for each in now[len(positional) :] if f"{each.name}=" not in old)
        required = [each for each in added if each.default is each.empty and "VAR" not in each.kind.name]
        assert not required, line


def test_the_table_holds_only_released_names_and_hides_no_file():
    assert {*MODULES, *NAMES} <= set(RELEASED_MODULES)
    paths = [STORED.parents[1].joinpath(*old.split(".")) for old in MODULES]
    assert not [path for path in paths if path.with_suffix(".py").exists() or (path / "__init__.py").exists()]


def test_an_old_path_works_as_a_program_s_first_import():
    code = (
        "from agent.host.switch.legs import decide; from agent.host import hooks; from agent.plan.slots import "
        "advance; import agent.host.act.hooks as new; print(decide.__module__, hooks is new)"
    )
    assert in_a_new_python("-c", code).communicate()[0] == "agent.host.decide.legs True\n"


def test_a_daemon_from_before_an_update_can_still_start_its_children():
    with in_a_new_python("-m", "agent.host.child", stdin=subprocess.PIPE) as child:
        child.stdin.write('{"type": "Hooks", "point": "no-such-point", "env": {}, "timeout": 1}\n')
        child.stdin.flush()
        assert json.loads(child.stdout.readline())["result"] == "no-such-point"
