"""Writes that an admission webhook holds, and the servers that only look the same."""

import threading

import pytest

from agent.api.core import Pod
from agent.api.kinds import NODE
from agent.api.meta import Metadata
from agent.coordinator import writer
from agent.kube.cache import Cache
from agent.kube.client import ApiError, Unreachable
from agent.rollout.cluster.writes import create, evict, patch
from tests.e2e.kit import eventually

PATIENCE = 30
# The client's timeout. On a busy machine a ready server must still answer within it.
SHORT = 2
W1 = {"metadata": {"name": "w1"}}


class Holding:
    """A server's replies. It holds each write and list until it has been asked twice whether it is ready."""

    def __init__(self, reply=W1, readyz=b"ok"):
        self.reply, self.readyz, self.asked, self.open = reply, readyz, 0, threading.Event()

    def __call__(self, request):
        if request.path != "/readyz":
            self.open.wait(PATIENCE)
            return self.reply
        self.asked += 1
        if self.asked == 2:
            self.open.set()
        return self.readyz


@pytest.fixture
def holding(serve, cleanup):
    def holding(**replies):
        script = Holding(**replies)
        server = serve(script)
        cleanup.callback(script.open.set)
        return server

    return holding


def writes(server):
    return [each for each in server.requests if each.method != "GET"]


def test_a_write_outlasts_the_timeout_while_its_server_is_ready(holding, serve, connect):
    slow, other = holding(), serve(W1)

    assert connect(slow, other, timeout=SHORT).create(NODE, W1).name == "w1"
    assert (len(writes(slow)), other.requests) == (1, [])


def test_a_webhooks_slow_refusal_is_not_sought_again_from_each_server(holding, serve, connect):
    slow, other = holding(reply=(500, {"message": "failed calling webhook"})), serve(W1)

    with pytest.raises(ApiError, match="failed calling webhook"):
        connect(slow, other, timeout=SHORT).create(NODE, W1)
    assert other.requests == []


def test_a_write_leaves_a_server_that_is_hung_or_not_ready(holding, serve, connect, down):
    down.listen()
    cut_off, well = holding(readyz=(500, b"[-]etcd failed")), serve(W1)

    assert connect(down, cut_off, well, timeout=SHORT).create(NODE, W1).name == "w1"
    assert (len(writes(cut_off)), len(writes(well))) == (1, 1)


@pytest.mark.parametrize(("readyz", "survives"), [(b"ok", True), ((500, b"[-]etcd failed"), False)])
def test_a_slow_read_cuts_the_watches_only_of_a_server_that_is_not_ready(holding, connect, readyz, survives):
    server = holding(readyz=readyz)
    client = connect(server, timeout=SHORT)
    events = client.watch(NODE.path(), {}, threading.Event())
    threading.Thread(
        target=lambda: setattr(server, "watch", server.next_watch()) or server.watch.send(b"1\n")
    ).start()
    assert next(events) == b"1"

    with pytest.raises(Unreachable, match="timed out"):
        client.list(NODE)

    if survives:
        server.watch.send(b"2\n")
        assert next(events) == b"2"
    else:
        with pytest.raises(Unreachable, match="broke"):
            next(events)


def test_held_evictions_go_side_by_side_and_leave_room_for_other_writes(serve, connect, cleanup):
    let_pass, woken = threading.Event(), threading.Semaphore(0)
    server = serve(lambda request: W1 if "eviction" not in request.path or let_pass.wait(PATIENCE) else None)
    cleanup.callback(let_pass.set)
    sender = writer.Writer(connect(server), woken.release)
    evictions = [
        evict(Pod(Metadata(name=f"p{n}", namespace="shop"))) for n in range(writer.MOST_UNDER_WAY + 3)
    ]

    assert not any(sender.send(each, None) for each in evictions * 2)
    assert sender.send(create(NODE, "", "w1", {}), None) or woken.acquire(timeout=PATIENCE)
    assert all(each.kind is NODE for each in sender.landed())

    let_pass.set()
    assert all(woken.acquire(timeout=PATIENCE) for _ in range(writer.MOST_UNDER_WAY))
    assert list(sender.landed()) == evictions[: writer.MOST_UNDER_WAY]
    assert len(writes(server)) == writer.MOST_UNDER_WAY + 1


def test_a_patchs_reply_does_not_bring_back_an_object_that_was_deleted_meanwhile(serve, connect):
    client = connect(serve(W1))
    nodes, sender = Cache(client, NODE, lambda: None), writer.Writer(client)

    def send(write):
        assert sender.send(write, nodes) or eventually(lambda: list(sender.landed()), "it to land")

    send(create(NODE, "", "w1", {}))
    seen = nodes.items()["w1"]
    nodes.drop("w1")
    send(patch(NODE, seen, {"spec": {"unschedulable": True}}))

    assert nodes.items() == {}


@pytest.mark.parametrize(
    ("message", "kept"),
    [
        ('admission webhook "virt" denied the request: this guest cannot be migrated', True),
        ("Cannot evict pod as it would violate the pod's disruption budget.", False),
    ],
)
def test_what_a_webhook_says_against_an_eviction_is_kept(serve, connect, monkeypatch, message, kept):
    monkeypatch.setattr(writer, "PATIENCE", PATIENCE)
    sender = writer.Writer(connect(serve((429, {"message": message}))))
    sender.send(evict(Pod(Metadata("guest", "vms"))), None)
    sender.close()

    assert [str(each) for each in sender.refusals.values()] == [f"{message} (HTTP 429)"] * kept
