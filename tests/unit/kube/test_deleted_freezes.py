"""A Freeze that the Lease lists counts as deleted only when the API server itself says so."""

import pytest

from agent.api.errors import AgentError
from agent.api.freeze import Freeze, FreezeSpec
from agent.api.meta import Metadata
from agent.api.slots import KnownFreeze
from agent.coordinator.builder import DeletedFreezes

LISTED = [KnownFreeze("holidays", "uid-1", 1, FreezeSpec())]


@pytest.mark.parametrize(
    ("reply", "deleted"),
    [
        ((404, {"message": "not found"}), {"uid-1"}),
        ({"metadata": {"name": "holidays", "uid": "uid-2"}}, {"uid-1"}),
        ({"metadata": {"name": "holidays", "uid": "uid-1"}}, set()),
    ],
    ids=["absent", "made again", "the watch is late"],
)
def test_a_freeze_that_the_watch_lacks_is_looked_up(serve, connect, reply, deleted):
    assert DeletedFreezes(connect(serve(reply))).among(LISTED, []) == deleted


def test_a_freeze_that_the_watch_has_costs_no_request(serve, connect):
    server = serve((404, {}))

    assert DeletedFreezes(connect(server)).among(LISTED, [Freeze(Metadata(uid="uid-1"))]) == set()
    assert server.requests == []


def test_a_deletion_is_asked_about_once(serve, connect):
    server = serve((404, {}))
    freezes = DeletedFreezes(connect(server))

    assert [freezes.among(LISTED, []) for _ in range(2)] == [{"uid-1"}] * 2
    assert len(server.requests) == 1


def test_a_failed_read_is_never_taken_for_a_deletion(serve, connect):
    with pytest.raises(AgentError, match="forbidden"):
        DeletedFreezes(connect(serve((403, {"message": "forbidden"})))).among(LISTED, [])
