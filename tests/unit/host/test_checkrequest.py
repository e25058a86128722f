"""The host's answer to `agentctl check --cluster` gives way to a run, and leaves no download behind."""

from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from agent.api.errors import AgentError
from agent.api.host import CheckRequest, Finding, Host, HostSpec, HostStatus, Order, Result, State, Step
from agent.host import checkrequest
from agent.host.checkrequest import CheckRequests
from agent.host.files.placement import scratch_folder
from agent.host.state.observation import K0s
from agent.runtime.config import Config

ASKED = Host(spec=HostSpec(check=CheckRequest("1", Step("hash", "k0s", 1), datetime.now(UTC))))
FINDINGS = (Finding("disk", Result.PASS, "there is room"),)


@pytest.fixture
def host(tmp_path, monkeypatch):
    scratch, children = scratch_folder(tmp_path / "k0s"), []

    class Child:
        def __init__(self, *_):
            self.killed, self.found = False, None
            scratch.mkdir()
            children.append(self)

        def kill(self):
            self.killed = True

        def result(self):
            return self.found

    monkeypatch.setattr(checkrequest, "RunningTask", Child)
    k0s = K0s(install=SimpleNamespace(binary=str(tmp_path / "k0s")))
    return SimpleNamespace(scratch=scratch, children=children, k0s=k0s)


@pytest.mark.parametrize(
    ("busy", "in_turn"),
    [
        (replace(ASKED, spec=replace(ASKED.spec, order=Order(7, closed=False))), False),
        (replace(ASKED, status=HostStatus(State.STAGING)), False),
        (ASKED, True),
        (Host(), False),
    ],
)
def test_a_check_stops_for_a_run_or_a_withdrawal_and_answers_once_when_it_may(host, busy, in_turn):
    requests = CheckRequests(Config(), None, lambda: None)
    requests.follow(ASKED, host.k0s, in_turn=False)

    requests.follow(busy, host.k0s, in_turn)
    assert (host.children[0].killed, host.scratch.exists(), requests.answer) == (True, False, None)

    requests.follow(ASKED, host.k0s, in_turn=False)
    host.children[1].found = FINDINGS
    for _ in range(2):
        requests.follow(ASKED, host.k0s, in_turn=False)
    assert (requests.answer.findings, host.scratch.exists(), len(host.children)) == (FINDINGS, False, 2)


@pytest.mark.parametrize("found", [Host(), ASKED])
def test_a_new_daemon_removes_what_a_killed_one_left(host, found):
    host.scratch.mkdir()
    (host.scratch / "k0s").touch()

    CheckRequests(Config(), None, lambda: None).follow(found, host.k0s, in_turn=False)

    assert not (host.scratch / "k0s").exists()


def test_an_agent_that_cannot_read_its_config_downloads_nothing(host):
    requests = CheckRequests(Config(), AgentError("config.yaml is not YAML"), lambda: None)

    requests.follow(ASKED, host.k0s, in_turn=False)

    assert (host.children, requests.answer.findings[0].result) == ([], Result.FAIL)
