"""The coordinator's Events, against API servers on loopback."""

import time

import pytest

from agent.api.meta import Metadata
from agent.api.upgrade import Upgrade
from agent.coordinator import writer
from agent.coordinator.writer import Events
from agent.rollout.cluster.writes import Note

PATIENCE = 30


@pytest.fixture
def add(connect, cleanup):
    def add(server, *reasons):
        events = Events(connect(server))
        cleanup.callback(events.close)
        for reason in reasons:
            events.add(Note("k0s", reason, "message"), Upgrade(Metadata("k0s")))
        return events

    return add


def sent(server):
    return [request.body["reason"] for request in server.requests]


@pytest.mark.parametrize(
    ("first", "expected"),
    [({}, ["A", "B"]), (None, ["A", "A", "B"]), ((403, {"message": "no"}), ["A", "B"])],
    ids=["taken", "no answer", "refused"],
)
def test_they_go_in_order_and_only_an_unanswered_one_goes_again(serve, add, monkeypatch, first, expected):
    monkeypatch.setattr(writer, "PAUSE", 0.05)
    server, deadline = serve(first, {}), time.monotonic() + PATIENCE
    add(server, "A", "B")
    while "B" not in sent(server):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert sent(server) == expected


@pytest.mark.parametrize("reply", [{}, None], ids=["taken", "no answer"])
def test_closing_gives_the_newest_one_try_each(serve, add, monkeypatch, reply):
    monkeypatch.setattr(writer, "PAUSE", 2 * PATIENCE)
    monkeypatch.setattr(writer, "MOST_WAITING", 2)
    server = serve(reply)
    add(server, "A", "B", "C").close(PATIENCE)
    assert sent(server) == ["B", "C"]
