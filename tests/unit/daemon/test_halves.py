"""Either half of the daemon survives the other's failure. The tests give the time, and wait only for events."""

import threading
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from agent.api.errors import AgentError
from agent.api.host import HostStatus, Report, Role, State
from agent.cli.host.status import summarise, troubles
from agent.runtime import daemon, loop
from agent.runtime.config import Config
from agent.runtime.daemon import GRACE, HUNG_AFTER, MOST_HUNG

# It only ends a test that would hang.
PATIENCE = 30
HEALTHY = Report("c1", HostStatus(State.IDLE, version="v1.34.3+k0s.0", healthy=True), datetime.now(UTC))


def link(role=Role.CONTROLLER):
    install = SimpleNamespace(role=role, kubeconfig=Path("unused"))
    return SimpleNamespace(install=install, servers=tuple, endpoints=("own", "other"), client=Mock())


class Rig:
    """A daemon whose halves are dummies."""

    def __init__(self, monkeypatch):
        self.now = 0.0
        self.coordinators = []
        self.host, self.board = Mock(link=link(), beat=0.0, worked=0.0), Mock()
        self.host.journal.rollbacks, self.host.monitor.expiries = 0, {}
        monkeypatch.setattr(daemon, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(daemon, "HostLoop", self._new_host)
        monkeypatch.setattr(daemon, "ReportServer", lambda _: self.board)
        monkeypatch.setattr(daemon, "Client", lambda *_: Mock())
        monkeypatch.setattr(daemon, "_new_coordinator", self._new_coordinator)
        self.daemon = daemon._Daemon(Config(), Mock())

    def _new_host(self, config, announce, config_fault):
        self.announce = announce
        return self.host

    def _new_coordinator(self, client, config, config_fault):
        deposed = threading.Event()
        made = Mock(worked=self.now, snapshot=None, client=client, deposed=deposed, depose=deposed.set)
        self.coordinators.append(made)
        return made

    def after(self, seconds, beating=True, coordinating=True):
        """Whether the daemon goes on."""
        self.now += seconds
        if beating:
            self.host.beat = self.now
        if coordinating and self.coordinators:
            self.coordinators[-1].worked = self.now
        return self.daemon.tend(self.now)

    def says(self):
        """What `agentctl status` finds wrong, and the metric of k0s's health."""
        metrics = {each.name: each.samples for each in self.daemon.readings.collect()}
        return troubles(summarise(self.board.post.call_args[0][0])), metrics["k0s_agent_k0s_healthy"][0].value


@pytest.fixture
def rig(monkeypatch):
    return Rig(monkeypatch)


@pytest.fixture
def hang():
    """A function that returns only when the test is over."""
    over = threading.Event()
    yield lambda *_: over.wait()
    over.set()


def returns(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    thread.join(PATIENCE)
    return not thread.is_alive()


def test_the_coordinator_follows_the_role_though_the_host_never_reports(rig):
    for rig.host.link in (None, link(Role.WORKER)):
        rig.after(1)
    assert rig.coordinators == []

    rig.host.link = link()
    rig.after(1)
    rig.after(1)
    (coordinator,) = rig.coordinators
    coordinator.start.assert_called_once()

    rig.host.link = link(Role.WORKER)
    rig.after(1)
    assert coordinator.deposed.wait(PATIENCE)
    assert rig.daemon.loops() == [rig.host]


def test_a_coordinator_that_does_no_work_is_replaced_once_others_have_had_their_chance(rig, caplog):
    rig.after(0)
    rig.after(HUNG_AFTER, coordinating=False)
    (first,) = rig.coordinators
    assert first in rig.daemon.loops()

    assert rig.after(1, coordinating=False)
    assert first.deposed.wait(PATIENCE)
    assert rig.after(GRACE - 1)
    assert rig.daemon.loops() == [rig.host]

    assert rig.after(1)
    assert rig.daemon.loops() == [rig.host, rig.coordinators[1]]
    assert len(caplog.records) == 1


def test_a_hung_coordinator_holds_up_neither_a_rollback_nor_the_main_thread(rig, hang):
    rig.after(0)
    rig.coordinators[0].client.prefer = rig.coordinators[0].depose = hang
    status = HostStatus(State.ROLLING_BACK, machine=SimpleNamespace(endpoint="own"))

    assert returns(rig.announce, Report("c1", status, HEALTHY.at))
    rig.host.link.client.prefer.assert_called_once_with("other")
    assert returns(rig.after, HUNG_AFTER + 1, True, False)
    assert rig.daemon.loops() == [rig.host]


def test_hung_coordinators_do_not_pile_up(rig, monkeypatch):
    threads = [SimpleNamespace(name="coordinator")] * MOST_HUNG
    monkeypatch.setattr(daemon, "threading", SimpleNamespace(enumerate=lambda: threads))

    assert rig.after(1)
    assert rig.coordinators == []

    threads.pop()
    rig.after(1)
    assert len(rig.coordinators) == 1


def test_a_coordinator_that_cannot_be_made_is_tried_again_without_flooding_the_log(rig, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(daemon, "_new_coordinator", Mock(side_effect=ImportError))
        assert all(rig.after(1) for _ in range(HUNG_AFTER))
    assert len(caplog.records) == 1

    rig.after(1)
    assert len(rig.coordinators) == 1


def test_a_host_loop_that_keeps_raising_spares_the_coordinator_and_is_not_called_healthy(rig):
    rig.announce(HEALTHY)
    rig.after(GRACE)
    assert rig.says() == ([], 1)

    assert rig.after(1)
    assert rig.says() == (["k0s is not healthy"], 0)

    assert rig.after(10 * HUNG_AFTER)
    assert rig.daemon.loops() == [rig.host, *rig.coordinators]
    posted = rig.board.post.call_args[0][0]
    assert (posted.status.problem, posted.at) == (daemon.FAILING, HEALTHY.at)

    rig.announce(HEALTHY)
    rig.host.worked = rig.now
    rig.after(1)
    assert rig.says() == ([], 1)


def test_the_daemon_gives_up_when_the_host_thread_is_stuck(rig):
    assert rig.after(HUNG_AFTER, beating=False)
    assert not rig.after(1, beating=False)


def test_the_process_feeds_the_watchdog_until_the_daemon_gives_up_and_then_exits(monkeypatch):
    monkeypatch.setattr(daemon, "ROUND", 0)
    monkeypatch.setattr(daemon, "signal", Mock())
    supervisor = Mock()

    assert daemon._supervise(supervisor, Mock(side_effect=[True, True, False]), lambda: [Mock()]) == 1
    assert supervisor.alive.call_count == 2


def test_a_loop_that_raises_beats_but_does_no_work_and_logs_each_kind_of_error_seldom(monkeypatch, caplog):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: clock.now))
    finished = threading.Event()

    class Failing(loop.Loop):
        def once(self):
            raise KeyError if clock.now == 10 else ValueError

        def rest(self, seconds):
            clock.now += seconds
            if clock.now > 400:
                self._stopped.set()

        def finish(self):
            finished.set()

    failing = Failing("failing")
    failing.start()

    assert finished.wait(PATIENCE)
    assert (failing.beat, failing.worked) == (400, 0)
    assert [record.exc_info[0] for record in caplog.records] == [ValueError, KeyError, ValueError]


def test_a_coordinator_reads_no_list_of_releases_while_its_hosts_config_is_invalid(monkeypatch):
    monkeypatch.setattr("agent.coordinator.loop.Coordinator", lambda client, hosted, read, deliver: read)
    fault = AgentError("config.yaml: allowedUrls must be a list")

    fetchers = daemon._new_coordinator(None, Config(), config_fault=fault)

    with pytest.raises(AgentError, match="allowedUrls"):
        fetchers.releases("http://127.0.0.1:9/index.yaml")
    with pytest.raises(AgentError, match="allowedUrls"):
        fetchers.proven("http://127.0.0.1:9/proven")
