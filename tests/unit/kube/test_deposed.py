"""A coordinator that is deposed while its thread hangs."""

import threading
from unittest.mock import Mock

from agent.api.core import Lease
from agent.api.kinds import POD
from agent.api.meta import NAMESPACE
from agent.coordinator import loop
from agent.rollout.cluster.snapshot import Cluster
from agent.rollout.cluster.writes import Write

# It only ends a test that would hang.
PATIENCE = 30


def test_its_watches_end_and_when_it_wakes_it_only_gives_up_the_lease(serve, connect, cleanup, monkeypatch):
    hung, woken = threading.Event(), threading.Event()
    cleanup.callback(woken.set)

    def decide(_):
        hung.set()
        woken.wait()
        return [Write("evict", POD, "shop", "db-0", {})], None

    def answer(request):
        metadata = {"name": "coordinator", "namespace": NAMESPACE, "resourceVersion": "1"}
        if request.method == "GET":
            return {"metadata": {"resourceVersion": "1"}, "items": [{"metadata": metadata}]}
        return {"metadata": {**metadata, "resourceVersion": "2"}, "spec": request.body.get("spec", {})}

    view = Mock(snapshot=lambda lease, now: Cluster(now, Lease()))
    monkeypatch.setattr(loop, "Observer", lambda *_: view)
    monkeypatch.setattr(loop, "install", lambda _: None)
    monkeypatch.setattr(loop, "decide_turns", decide)
    server = serve(answer)
    coordinator = loop.Coordinator(connect(server))
    monkeypatch.setattr(coordinator, "stop", lambda: loop.Coordinator.stop(coordinator, patience=0))
    coordinator.start()
    assert hung.wait(PATIENCE)
    sent = len(server.requests)

    coordinator.depose()

    view.close.assert_called_once()
    assert coordinator.snapshot is None
    woken.set()
    loop.Coordinator.stop(coordinator, PATIENCE)
    assert [each.body.get("spec") for each in server.requests[sent:]] == [{"holderIdentity": None}]
