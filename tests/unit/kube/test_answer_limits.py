"""Answers of an API server that are too large or too deep."""

import threading

import pytest

from agent.api.errors import AgentError
from agent.api.kinds import NODE
from agent.kube import client as module
from agent.kube.client import ApiError, Unreachable

MIB = 1 << 20
DEEP = b'{"other": ' + b"[" * 100_000


def test_a_server_whose_answer_is_too_large_is_passed_over(serve, connect, monkeypatch):
    monkeypatch.setattr(module, "LARGEST_ANSWER", MIB)
    large, sound = serve((200, b" " * (MIB + 1))), serve((200, b"ok"))

    assert connect(large, sound).request("GET", "/readyz") == b"ok"
    with pytest.raises(Unreachable, match="its answer is larger than 1 MiB"):
        connect(large).request("GET", "/readyz")


def test_a_refusal_is_bounded_and_cut(serve, connect):
    with pytest.raises(Unreachable, match="larger than 4 MiB"):
        connect(serve((403, b"x" * (4 * MIB + 1)))).request("GET", "/")
    with pytest.raises(ApiError) as raised:
        connect(serve((403, DEEP))).request("GET", "/")
    assert len(str(raised.value)) < 1100


@pytest.mark.parametrize(
    "body", [DEEP, b'{"metadata": {"name": "\xff", "continue": "\xff"}}'], ids=["deep", "bytes"]
)
def test_what_cannot_be_decoded_is_an_error_of_ours(serve, connect, body):
    client = connect(serve((200, body)))

    for read in (lambda: client.get(NODE, "w1"), lambda: client.list(NODE)):
        with pytest.raises(AgentError, match="cannot be read"):
            read()


def test_a_watch_ends_at_a_line_that_never_does(serve, connect, monkeypatch):
    monkeypatch.setattr(module, "LARGEST_EVENT", MIB)
    server = serve({})
    sender = threading.Thread(target=lambda: server.next_watch().send(b"{}\n" + b" " * 2 * MIB))
    sender.start()
    events = connect(server).watch("/api/v1/nodes", {}, threading.Event())

    assert next(events) == b"{}"
    with pytest.raises(Unreachable, match="an event is larger than 1 MiB"):
        next(events)
    sender.join()
