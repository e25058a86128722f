"""What is taken from a worker's status. test_hostile.py follows it through whole runs."""

import json
from datetime import UTC, datetime

import msgspec
import pytest

from agent.api.kinds import HOST
from agent.rollout.cluster.inventory import HIGHEST_ID, LONGEST_TEXT, MOST_ENTRIES, bounded

NOW = datetime(2030, 1, 1, tzinfo=UTC)


def taken(status, controller=False):
    body = {"metadata": {"name": "a"}, "spec": {"controller": controller}, "status": status}
    return bounded(HOST.decode(json.dumps(body).encode()), NOW)


def wait(**fields):
    return {"wait": {"code": "Verifying", "reason": "", "remedy": ""} | fields}


def test_an_honest_status_is_unchanged():
    status = {"phase": "Verifying", "journal": 3, **wait(since=str(NOW), deadline="2030-01-01T00:05:00Z")}

    assert taken(status).status == taken(status, controller=True).status


def test_text_lists_and_ids_are_cut():
    order = {"id": 1, "outcome": "Failed", "message": "a\n\x1bb" * 9999, "log": ["x"] * 9999}
    status = taken({"order": order, "journal": 2**63 - 1}).status

    assert status.order.message == "a  b" * (LONGEST_TEXT // 4)
    assert (len(status.order.log), status.journal) == (MOST_ENTRIES, HIGHEST_ID)


@pytest.mark.parametrize(
    "moment", ["9999-12-31T23:59:59Z", "0001-01-01T00:00:00+10:00", "2030-01-01T00:00:00"]
)
def test_a_wait_loses_times_that_cannot_be_and_a_code_that_never_stalls(moment):
    kept = taken(wait(code="Paused", since=moment, deadline=moment)).status.wait

    assert (kept.code, kept.since, kept.deadline) == ("HostUnhealthy", None, None)


def test_a_status_that_does_not_decode_counts_as_none_but_only_on_a_worker():
    status = {"agent": {"version": "1"}, **wait(since="0000-01-01T00:00:00Z")}

    assert (taken(status).name, taken(status).status.agent) == ("a", None)
    with pytest.raises(msgspec.ValidationError):
        taken(status, controller=True)
