"""A wrong clock neither leaves a host out of a restart or a reboot, nor restarts it twice."""

import queue
import time
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from email.utils import formatdate
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from agent.api.host import RebootStep, RestartStep, Step, Upkeep
from agent.host import apiclock
from agent.host.clock import uptime
from agent.host.state.observation import K0s
from agent.k0s.install import Process
from agent.kube.client import Client
from agent.kube.kubeconfig import parse_kubeconfig
from tests import server
from tests.server import Reply, Server

HOUR = 3600


def date(seconds):
    return datetime.fromtimestamp(int(seconds), UTC)


@pytest.fixture
def host(monkeypatch, tmp_path):
    """A host that booted, and started k0s, ten minutes ago. `serve` adds an API server whose clock differs."""
    monkeypatch.setattr(
        server._Handler,
        "date_time_string",
        lambda self: formatdate(time.time() + self.server.answer.ahead, usegmt=True),
    )
    began, woken = uptime() - 600, queue.SimpleQueue()
    monkeypatch.setattr(apiclock, "uptime_at_boot", lambda: began)
    monkeypatch.setattr(apiclock, "RETRY", 0)
    own = date(time.time() - 600)
    k0s = K0s(process=Process(1, "boot", began), upkeep=Upkeep(own, own))
    clock, urls = apiclock.ApiClock(lambda: woken.put(True)), []
    link = SimpleNamespace(servers=lambda: tuple(urls))

    def serve(ahead, status=200):
        def answer(_):
            answer.asked += 1
            return Reply(answer.status, {})

        answer.ahead, answer.status, answer.asked = ahead, status, 0
        urls.append(cleanup.enter_context(Server(answer)).url)
        text = f"""
            current-context: a
            contexts: [{{name: a, context: {{cluster: a, user: a}}}}]
            clusters: [{{name: a, cluster: {{server: "{urls[0]}"}}}}]
            users: [{{name: a, user: {{}}}}]
        """
        link.client = Client(parse_kubeconfig(text, "kubeconfig", tmp_path))
        return answer

    def look(step):
        return clock.corrected(k0s, step, link).upkeep

    def measured(step):
        while (upkeep := look(step)).booted is None:
            with suppress(queue.Empty):
                woken.get(timeout=0.1)
        return upkeep

    with ExitStack() as cleanup:
        yield SimpleNamespace(serve=serve, look=look, measured=measured, own=k0s.upkeep)


def asked_at(seconds):
    return Step("h", "k0s", 1, restart=RestartStep(date(seconds)), reboot=RebootStep(date(seconds)))


@pytest.mark.parametrize("servers_ahead", [-HOUR, 0, HOUR])
@pytest.mark.parametrize(("asked_ago", "due"), [(540, True), (660, False)])
def test_a_host_is_due_by_the_api_servers_clock_whatever_its_own_says(host, servers_ahead, asked_ago, due):
    host.serve(servers_ahead)
    step = asked_at(time.time() + servers_ahead - asked_ago)

    upkeep = host.measured(step)

    assert (step.restart.due(upkeep), step.reboot.due(upkeep)) == (due, due)


def test_a_controller_that_is_ahead_does_not_go_by_its_own_api_server(host):
    host.serve(0)
    host.serve(-HOUR)
    host.serve(-2 * HOUR, status=503)
    step = asked_at(time.time() - HOUR)

    upkeep = host.measured(step)

    assert (
        step.restart.due(upkeep)
        and abs(upkeep.started.timestamp() + HOUR - host.own.started.timestamp()) < 60
    )


def test_nothing_is_decided_until_an_api_server_has_told_the_time(host):
    api, step = host.serve(0, status=503), asked_at(time.time() - HOUR)
    assert (step.restart.due(host.look(step)), step.reboot.due(host.look(step))) == (None, None)

    api.status = 200
    assert step.restart.due(host.measured(step)) is False


def test_the_clocks_are_read_once_for_each_step_and_only_if_it_names_a_time(host):
    api, step = host.serve(HOUR), asked_at(time.time())
    assert host.look(Step("h", "k0s", 1, reboot=RebootStep(when_needed=True))) == host.own and not api.asked

    first, asked = host.measured(step), api.asked
    assert (host.look(step), api.asked) == (first, asked)

    api.ahead = 0
    assert host.measured(replace(step, hash="next")).booted < first.booted
