"""YAML that is parsed in a child reads as it does in the process itself."""

import subprocess
import sys

import pytest

from agent.api.errors import AgentError, BadInput
from agent.formats import aside, yamltree

TEXT = """
base: &base {mode: 0750, on: yes, ratio: 1.30, far: .inf, none: ~}
items:
  - {<<: *base, name: "caf\u00e9"}
  - [1, "1", 0x1F, 99999999999999999999999]
---
second: document
"""


def test_values_keep_their_spelling_and_keys_their_lines():
    there, here = aside.parse(TEXT, "f"), yamltree.parse(TEXT, "f")

    assert there == here
    assert (there[0].lines, there[0]["items"][0].lines) == (here[0].lines, here[0]["items"][0].lines)


def test_what_a_reader_changes_is_not_remembered():
    aside.parse(TEXT, "f")[0].clear()

    assert aside.parse(TEXT, "f") == yamltree.parse(TEXT, "f")


def test_a_fault_has_the_same_words():
    said = []
    for parser in (aside, yamltree):
        with pytest.raises(BadInput) as raised:
            parser.parse("a: 1\na: [", "f")
        said.append((raised.value.cause, raised.value.remedy))

    assert said[0] == said[1]


def test_a_child_that_fails_is_no_fault_of_the_file_and_is_tried_again(monkeypatch):
    with monkeypatch.context() as patched, pytest.raises(AgentError, match="cannot parse f") as raised:
        patched.setattr(sys, "executable", "/bin/false")
        aside.parse("again: true", "f")

    assert not isinstance(raised.value, BadInput)
    assert list(aside.parse("again: true", "f")[0]) == ["again"]


def test_a_workers_daemon_loads_nothing_that_only_its_children_need():
    script = """
import sys
from agent.cli import service
service._stay_small()
import httpcore, agent.daemon
from agent.formats.documents import load_documents
assert load_documents("a: 1", "f") == [{"a": 1}]
print(*{name.partition(".")[0] for name, module in sys.modules.items() if module})
"""
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout

    heavy = {"ruamel", "rich", "click", "anyio", "grpc", "cryptography", "pyroute2", "ctypes", "tomllib"}
    heavy |= {"bz2", "lzma"}
    assert "httpx" in loaded.split() and not heavy.intersection(loaded.split())
