"""docs/troubleshooting.md explains all that the code can say, and nothing that it cannot."""

import ast
import re
from pathlib import Path

import pytest

from agent.api.waits import Code
from agent.host.checks import CHECKS
from agent.rollout.executor.faults import FAULTS

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs/troubleshooting.md"
TEXT = PAGE.read_text()

LINKED_FROM_ALERTS = [
    "The run is halted",
    "A host rolled back",
    "A host is stranded",
    "A wait is overdue",
    "There is no coordinator",
    "A host has no agent",
    "A host was left behind",
    "A certificate is about to expire",
    "A preflight check fails",
]

# What the page quotes for each function that can halt a run.
HALTS = {
    "_failed_slots": ["rolled back", "is stranded", "refused its order twice", "was not drained in"],
    "_failed_before": ["and no edit tries it"],
    "_failed_after_turn": ["after its turn"],
    "_not_back_from_reboot": ["has not come back from its reboot in"],
    "_abort": ["Aborted on request"],
    "_system_down": ["made no progress for"],
    "_lost_records": ["has carried out order"],
    "_impossible_moves": ["skips a minor version", "has no binary for that"],
    "_no_way_back": ["is a downgrade", "cannot go back to"],
    "_missing_bundles": ["has no bundle for that"],
    "_bad_binaries": ["SHA-256"],
    "_undone_while_queued": ["while this run waited"],
    "faults": ["the run has no controller", "The API server refused spec.config", "or set spec.config.force"],
    "still_in_use": ["cannot be removed while"],
    "unsafe_for_balancer": ["breaks kube-proxy on each Node"],
}


def rows(heading):
    """The cells of each table row under a heading, for the rows that begin with a quotation."""
    section = TEXT.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return [line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith("| `")]


def quoted(heading):
    return [phrase for row in rows(heading) for phrase in re.findall(r"`([^`]+)`", row[0])]


def anchors(text):
    headings = re.findall(r"^#+ (.+)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture(scope="module")
def messages():
    """Every string in the parts of the product that end runs and orders."""
    sources = [path for part in ("rollout", "k0s", "host") for path in (ROOT / "agent" / part).rglob("*.py")]
    nodes = (node for path in sources for node in ast.walk(ast.parse(path.read_text())))
    return "\n".join(
        node.value for node in nodes if isinstance(node, ast.Constant) and type(node.value) is str
    )


@pytest.mark.parametrize("heading", LINKED_FROM_ALERTS)
def test_the_headings_that_alerts_link_to_stay(heading):
    assert f"\n## {heading}\n" in TEXT


def test_every_wait_code_has_one_row():
    assert sorted(quoted("A wait is overdue")) == sorted(Code)


def test_every_check_has_one_row_in_the_order_of_the_report():
    assert quoted("A preflight check fails") == list(CHECKS)


@pytest.mark.parametrize(("heading", "cells"), [("A wait is overdue", 3), ("A preflight check fails", 4)])
def test_every_row_has_its_cause_and_remedy(heading, cells):
    assert [row[0] for row in rows(heading) if len(list(filter(None, row))) != cells] == []


def test_every_cause_of_a_halt_has_a_row():
    assert sorted(HALTS) == sorted(find.__name__ for find in FAULTS)
    assert {phrase for phrases in HALTS.values() for phrase in phrases} <= set(quoted("The run is halted"))


@pytest.mark.parametrize("heading", ["The run is halted", "A host rolled back", "A host is stranded"])
def test_every_quoted_message_is_one_that_the_code_gives(heading, messages):
    assert quoted(heading)
    assert [phrase for phrase in quoted(heading) if phrase not in messages] == []


def test_every_link_leads_somewhere():
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", TEXT):
        assert anchor in {"", *anchors((PAGE.parent / (file or PAGE.name)).read_text())}


def test_every_link_to_the_page_finds_its_heading():
    files = [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md"), *(ROOT / "packaging").rglob("*.y*ml")]
    linked = {
        each for path in files for each in re.findall(r"troubleshooting\.md#([\w-]+)", path.read_text())
    }
    assert linked <= anchors(TEXT)
