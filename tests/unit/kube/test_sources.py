"""The coordinator and agentctl build one snapshot from one table of sources."""

import dataclasses
import threading
from datetime import UTC, datetime

import pytest

from agent.api.core import Lease
from agent.api.errors import AgentError
from agent.api.kinds import DECISIONS
from agent.coordinator import sources
from agent.coordinator.builder import SnapshotBuilder
from agent.coordinator.observer import Observer

NOW = datetime(2030, 1, 1, tzinfo=UTC)
# It only ends a test that would hang.
PATIENCE = 30
RUN = {"id": 1, "inputs": "a", "started": "2030-01-01T00:00:00Z"}


def one_of_each(request):
    name = request.query.get("fieldSelector", "=some").partition("=")[2]
    item = {"metadata": {"name": name, "uid": request.path, "resourceVersion": "5"}}
    item |= {"status": {"run": RUN}} if request.path.endswith("/upgrades") else {}
    item |= (
        {"spec": {"nodeName": "some", "source": {}}} if request.path.endswith("/volumeattachments") else {}
    )
    return {"metadata": {"resourceVersion": "5"}, "items": [item]}


def first_snapshot(client, cleanup):
    woken = threading.Event()
    view = Observer(client, woken.set, hosted=False)
    cleanup.callback(view.close)
    while (snapshot := view.snapshot(Lease(), NOW)) is None:
        assert woken.wait(PATIENCE)
        woken.clear()
    return view, snapshot


def comparable(snapshot):
    """Without what only the coordinator's background readers give."""
    workloads = dataclasses.replace(snapshot.workloads, pods=tuple(snapshot.workloads.pods))
    return dataclasses.replace(snapshot, workloads=workloads, editors={}, api_usage=(), history=None)


def test_watches_and_lists_give_the_same_snapshot(serve, connect, cleanup):
    client = connect(serve(one_of_each))
    builder = SnapshotBuilder(client, sources.Lists(client, {}), hosted=False)

    listed = builder.for_a_run(builder.base(Lease(), NOW))

    assert comparable(listed) == comparable(first_snapshot(client, cleanup)[1])
    assert listed.daemon_sets and listed.freezes and listed.decisions and listed.rancher_plans


@pytest.mark.parametrize("part", ["freezes", "metadata.name=decisions"])
def test_the_coordinator_decides_nothing_without_the_freezes_and_the_decisions(serve, connect, cleanup, part):
    def answer(request):
        refused = part in f"{request.path} {request.query}"
        return (403, {"message": "forbidden"}) if refused else one_of_each(request)

    with pytest.raises(AgentError, match=r"cannot watch .*forbidden"):
        first_snapshot(connect(serve(answer)), cleanup)


def test_the_coordinator_sees_its_own_write_of_the_decisions_at_once(serve, connect, cleanup):
    view, _ = first_snapshot(connect(serve(one_of_each)), cleanup)
    written = DECISIONS.decode(
        b'{"metadata": {"name": "decisions", "resourceVersion": "6"}, "data": {"a": "b"}}'
    )

    view.cache(DECISIONS).put(written, may_add=False)

    assert view.snapshot(Lease(), NOW).decisions == written


@pytest.mark.parametrize(("status", "unread"), [(404, []), (403, ["freezes"])])
def test_a_list_names_what_is_forbidden_and_takes_a_missing_kind_as_empty(serve, connect, status, unread):
    lists = sources.Lists(connect(serve((status, {"message": "no"}))), {})

    assert not lists.items(sources.FREEZES)
    assert list(lists.unread) == unread
