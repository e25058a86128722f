"""What is kept on the Lease, on Nodes and in annotations, where agents of other versions read it."""

import json
from datetime import UTC, datetime
from pathlib import Path

import msgspec
import pytest

from agent.api.core import Lease, Node
from agent.api.errors import AgentError
from agent.api.host import Mark
from agent.api.meta import Metadata
from agent.api.requests import Requests, requests_for
from agent.api.run import Run
from agent.api.slots import FailedTurn, Workload, node_mark, node_workloads, read_ledger
from agent.api.upgrade import Upgrade, UpgradeStatus

SAMPLE = (Path(__file__).parents[2] / "stored/ledger-1.json").read_text()
NOON = datetime(2026, 1, 5, 12, tzinfo=UTC)


def annotated(kind, name, text, **fields):
    return kind(Metadata(annotations={} if text is None else {f"k0s-agent.dev/{name}": text}), **fields)


def test_a_ledger_of_format_1_is_read_whole():
    ledger = read_ledger(annotated(Lease, "slots", SAMPLE))
    (slot,) = ledger.slots
    assert (slot.host, slot.open, slot.closed, slot.since) == ("w1", Mark(7, False), Mark(7, True), NOON)
    assert ledger.halts == (FailedTurn("k0s/1/0a1b2c3d", "w2 rolled back: it exited"),)
    assert json.loads(SAMPLE)["slots"][0].items() <= json.loads(msgspec.json.encode(slot)).items()


def test_a_ledger_of_format_2_is_read_whole():
    text = (Path(__file__).parents[2] / "stored/ledger-2.json").read_text()

    (freeze,) = read_ledger(annotated(Lease, "slots", text)).freezes

    assert json.loads(msgspec.json.encode(freeze)) == json.loads(text)["freezes"][0]


def test_a_new_lease_has_no_slots():
    assert (read_ledger(Lease()).slots, read_ledger(Lease()).rebuild) == ((), True)


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ('{"format": 3, "slots": {}}', "has format 3"),
        ("", "is damaged"),
        ("[]", "is damaged"),
        ('{"slots": [{"host": "w1"}]}', "is damaged"),
    ],
)
def test_a_ledger_that_is_not_understood_never_counts_as_empty(text, fault):
    with pytest.raises(AgentError, match=fault):
        read_ledger(annotated(Lease, "slots", text))


def test_marks_rise_and_survive_a_node():
    texts = ["closed 0", "open 1", "closed 1", "open 2", "open 10"]
    marks = [node_mark(annotated(Node, "mark", text)) for text in texts]
    assert marks == sorted(set(marks))
    assert list(map(str, marks)) == texts


@pytest.mark.parametrize("text", [None, "", "open", "open -1", "open 1\n", "open " + "9" * 5000])
def test_any_other_mark_is_the_lowest(text):
    assert node_mark(annotated(Node, "mark", text)) == Mark(0, True)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            '[{"kind": "ReplicaSet", "name": "a", "uid": "u", "ready": 2}]',
            (Workload("ReplicaSet", "a", "u", 2),),
        ),
        (None, ()),
        ("[1]", ()),
    ],
)
def test_the_workloads_of_a_node(text, expected):
    assert node_workloads(annotated(Node, "workloads", text)) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"run": 2, "pause": true, "skip": ["w1"]}', Requests(2, pause=True, skip=("w1",))),
        ('{"run": 1, "abort": true}', Requests(2)),
        ('{"abort": true}', Requests(2)),
        ("abort", Requests(2)),
        (None, Requests(2)),
    ],
)
def test_a_request_counts_only_for_the_run_that_it_names(text, expected):
    upgrade = annotated(Upgrade, "requests", text, status=UpgradeStatus(run=Run(2, "inputs", NOON)))
    assert requests_for(upgrade) == expected
