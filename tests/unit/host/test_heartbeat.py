"""An idle agent shows that it is alive, seldom, and one that is stopped takes its last word back."""

from datetime import UTC, datetime
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from agent.api.errors import AgentError
from agent.api.host import AgentInfo, Host, HostStatus, Role, State
from agent.api.meta import NAMESPACE
from agent.host import link
from tests.unit.host.kit import INSTALL

IDLE = HostStatus(phase=State.IDLE, agent=AgentInfo("0.2.0"), version="v1.34.3+k0s.0", healthy=True)
STORED = Host(status=replace(IDLE, seen=datetime(2030, 1, 1, tzinfo=UTC)))


@pytest.fixture
def wired(monkeypatch):
    """A link to an API server that stores nothing, with a clock that the test sets."""
    wire = SimpleNamespace(now=0.0, written=[], down=False)

    def patch(_kind, _name, body, *_):
        if wire.down:
            raise AgentError("no API server answers")
        wire.written.append((wire.now, body["status"]))
        return STORED

    items = {f"{NAMESPACE}/{INSTALL.name}": STORED}
    cache = SimpleNamespace(synced=True, problem="", start=list, items=items.copy, put=lambda *_, **__: None)
    monkeypatch.setattr(link, "Cache", lambda *_, **__: cache)
    monkeypatch.setattr(link, "Client", lambda *_, **__: SimpleNamespace(patch=patch))
    monkeypatch.setattr(link, "uptime", lambda: wire.now)
    wire.link = link.Link(INSTALL, print)
    return wire


def test_an_idle_host_writes_no_more_than_once_in_five_minutes_and_does_not_stop(wired):
    for wired.now in range(0, 1000, 10):
        wired.link.sync(STORED, IDLE)

    assert [when for when, _ in wired.written] == [0, 330, 660, 990]
    assert all(status["seen"] for _, status in wired.written)


def test_a_stopped_agent_leaves_no_claim_of_health_or_version(wired):
    wired.link.sign_off()

    ((_, status),) = wired.written
    assert not status["healthy"] and not status["version"]
    assert (status["wait"]["code"], "stopped" in status["wait"]["reason"]) == ("Unknown", True)


def test_an_agent_stops_though_no_api_server_answers(wired):
    wired.down = True

    wired.link.sign_off()

    assert wired.written == []


@pytest.mark.parametrize(("version", "creates"), [(IDLE.version, 1), ("", 0)])
def test_a_controller_registers_only_while_its_k0s_runs(wired, version, creates):
    wired.link.install = replace(INSTALL, role=Role.CONTROLLER)
    wired.link.client.create = Mock(return_value=STORED)

    wired.link.sync(None, replace(IDLE, version=version))

    assert wired.link.client.create.call_count == creates
