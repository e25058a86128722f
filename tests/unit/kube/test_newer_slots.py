"""A coordinator that meets slots which a newer agent wrote."""

from agent.api.slots import SLOTS_ANNOTATION
from agent.coordinator.loop import Coordinator


def test_it_says_so_and_leaves_even_a_free_lease_to_the_newer_agent(serve, connect, cleanup):
    annotations = {SLOTS_ANNOTATION: '{"format": 3, "slots": {}}'}
    lease = {"metadata": {"name": "coordinator", "resourceVersion": "1", "annotations": annotations}}
    server = serve({"metadata": {"resourceVersion": "1"}, "items": [lease]})
    coordinator = Coordinator(connect(server))
    cleanup.callback(coordinator.finish)
    server.next_watch()

    coordinator.once()

    assert "has format 3, and this agent knows only formats up to 2. Upgrade k0s-agent" in coordinator.problem
    assert {request.method for request in server.requests} == {"GET"}
