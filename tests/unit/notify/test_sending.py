"""Real Apprise in its real child process, and the notifier's thread against a fake API server."""

import base64
import dataclasses
import json
import threading
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import pytest

from agent.api.core import Lease
from agent.api.errors import AgentError
from agent.api.meta import Metadata
from agent.api.notifications import OUTBOX_KEY, Notification, Severity
from agent.api.run import Run, RunPhase
from agent.api.upgrade import Upgrade, UpgradeStatus
from agent.coordinator import notifier
from agent.host.children import result_of
from agent.host.state.tasks import Notify
from agent.kube.client import Client
from agent.rollout.cluster.snapshot import Cluster
from agent.rollout.report import notifications
from agent.runtime.config import Config, Downloads, Proxy
from tests.lab.base import CHECKOUT, wait_for
from tests.mirror import basic, private_ca
from tests.server import Reply, Server, merged

NOW = datetime.now(UTC).replace(microsecond=0)
TEXT = "<b>bold</b> & [a link](http://x.example) :smile:"
HALTED = Notification("key", NOW, Severity.FAILURE, "run 1 has halted", TEXT)


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


class Receiver(Server):
    def __init__(self, status=200, tls=None):
        self.requests = []
        super().__init__(lambda request: self.requests.append(request) or Reply(status, b"hunter2"), tls=tls)

    def apprise_url(self, query=""):
        return f"{self.url.replace('http', 'json').replace('//', '//ada:hunter2@')}/hunter2{query}"


def send(url, **downloads):
    return result_of(Notify(url, HALTED, Config(downloads=Downloads(**downloads))), bool, 120)


@pytest.fixture(autouse=True)
def environment_of_the_child(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.mark.parametrize(
    ("query", "markup"), [("", None), ("?format=html", "<b>"), ("?format=markdown", "[a link](")]
)
def test_text_stays_text_in_each_format(query, markup):
    with Receiver() as receiver:
        assert send(receiver.apprise_url(query))

    (request,) = receiver.requests
    message = request.body["message"]
    assert (request.body["title"], request.body["type"]) == (HALTED.title, "failure")
    assert markup not in message and "bold" in message if markup else message == TEXT


@pytest.mark.parametrize(
    ("url", "cause"), [(None, "has refused the notification"), ("hunter2://hunter2", "cannot use that URL")]
)
def test_a_failure_quotes_the_url_neither_in_its_error_nor_in_the_log(url, cause, capfd):
    with Receiver(500) as receiver, pytest.raises(AgentError, match=cause) as failure:
        send(url or receiver.apprise_url())

    assert "hunter2" not in str(failure.value)
    assert capfd.readouterr() == ("", "")


def test_the_hosts_own_cas_are_trusted_and_no_others(tmp_path):
    with Receiver(tls=private_ca(tmp_path)) as receiver:
        with pytest.raises(AgentError, match="cannot be reached"):
            send(receiver.apprise_url())
        assert send(receiver.apprise_url(), ca_files=(str(tmp_path / "ca.pem"),))

    assert len(receiver.requests) == 1


def test_the_hosts_proxy_is_used_with_its_login(tmp_path):
    (tmp_path / "password").write_text("p@ss/word\n")
    with Receiver() as proxy, Receiver() as receiver:
        assert send(receiver.apprise_url(), proxy=Proxy(proxy.url, "box", str(tmp_path / "password")))

    assert [each.headers["Proxy-Authorization"] for each in proxy.requests] == [basic("box", "p@ss/word")]
    assert receiver.requests == []


def test_a_url_cannot_send_a_file_of_the_host(tmp_path):
    (tmp_path / "card.json").write_text('{"type": "message", "attachments": [{"contentType": "private"}]}')
    trusted = (str(tmp_path / "ca.pem"),)
    with Receiver(tls=private_ca(tmp_path)) as receiver:
        url = f"{receiver.url.replace('https', 'workflows')}/abc/def"
        assert send(url, ca_files=trusted)
        with pytest.raises(AgentError):
            send(f"{url}?template={tmp_path}/card.json", ca_files=trusted)

    assert [b"private" in each.content for each in receiver.requests] == [False]


class Api(Server):
    """Serves the Secret, and keeps the outbox with compare-and-swap."""

    def __init__(self):
        self.outbox, self.down, self._lock = None, False, threading.Lock()
        self.reads = 0
        super().__init__(self._answer)

    @property
    def pending(self):
        return json.loads(self.outbox["data"][OUTBOX_KEY])["pending"] if self.outbox else None

    def _answer(self, request):
        if "watch" in request.query:
            return Reply(200, self._no_events())
        if request.path.endswith("/secrets"):
            metadata = {"name": "notify", "uid": "one", "creationTimestamp": NOW.isoformat()}
            urls = base64.b64encode(b"json://first\njson://second").decode()
            return Reply(200, {"items": [{"metadata": metadata, "data": {"urls": urls}}]})
        with self._lock:
            return Reply(503) if self.down else self._config_map(request)

    def _config_map(self, request):
        version = self.outbox and self.outbox["metadata"]["resourceVersion"]
        self.reads += request.method == "GET"
        if request.method != "GET":
            if request.body["metadata"].get("resourceVersion") != version:
                return Reply(409, {"message": "conflict"})
            newer = {"metadata": {"resourceVersion": str(int(version or 0) + 1)}}
            self.outbox = merged(merged(self.outbox, request.body), newer)
        return Reply(200, self.outbox) if self.outbox else Reply(404)

    def _no_events(self):
        self.stopped.wait()
        yield b""


@pytest.fixture
def api(cleanup):
    return cleanup.enter_context(Api())


@pytest.fixture
def start(api, cleanup, tmp_path, monkeypatch):
    """Starts a notifier, as a controller's agent does."""
    monkeypatch.setattr(notifier, "TICK", 0.02)
    monkeypatch.setattr(notifications, "FIRST_RETRY", timedelta(seconds=0.01))
    kubeconfig = {"clusters": [{"name": "c", "cluster": {"server": api.url}}], "current-context": "c"}
    kubeconfig["contexts"] = [{"name": "c", "context": {"cluster": "c"}}]
    (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))

    def start(deliver):
        started = notifier.Notifier(cleanup.enter_context(Client(tmp_path / "kubeconfig")), deliver)
        started.start()
        cleanup.callback(started.stop)
        return started

    return start


RUN = Run(1, "inputs", NOW, trigger="Edit", phase=RunPhase.COMPLETE, ended=NOW + timedelta(seconds=1))
COMPLETE = Cluster(NOW, Lease(), {"k0s": Upgrade(Metadata("k0s"), status=UpgradeStatus(run=RUN))})
EACH_ONCE = {"json://first": ["info", "success"], "json://second": ["info", "success"]}


class Deliveries:
    """A send to a URL in `slow` waits for `open`, and then fails while there are `refusals` left."""

    def __init__(self, slow=()):
        self.begun, self.accepted = [], {url: [] for url in EACH_ONCE}
        self.slow, self.open, self.refusals = slow, threading.Event(), 0

    def __call__(self, url, notification, timeout):
        self.begun.append(url)
        if url in self.slow:
            assert self.open.wait(60)
            if self.refusals:
                self.refusals -= 1
                raise AgentError("it is down")
        self.accepted[url].append(notification.severity)


def test_a_receiver_that_hangs_and_fails_holds_up_no_other_and_gets_everything_later(api, start, caplog):
    deliveries = Deliveries(slow=["json://first"])
    deliveries.refusals = 2
    start(deliveries).lead(COMPLETE)

    wait_for("the second receiver", lambda: len(deliveries.accepted["json://second"]) == 2)
    deliveries.open.set()
    wait_for("an empty outbox", lambda: api.pending == [])

    assert deliveries.accepted == EACH_ONCE
    assert "cannot notify line 1 of the Secret" in caplog.text
    assert "json:" not in caplog.text + json.dumps(api.outbox)


def test_a_send_that_is_under_way_when_the_lease_moves_is_not_repeated(api, start):
    deliveries = Deliveries(slow=EACH_ONCE)
    old, new = start(deliveries), start(deliveries)
    old.lead(COMPLETE)
    wait_for("both sends", lambda: len(deliveries.begun) == 2)

    old.step_down()
    reads = api.reads
    new.lead(COMPLETE)
    wait_for("some passes of the new coordinator", lambda: api.reads > reads + 3)
    deliveries.open.set()
    wait_for("an empty outbox", lambda: api.pending == [])

    assert deliveries.accepted == EACH_ONCE


def test_a_result_that_cannot_be_stored_for_a_while_is_not_forgotten(api, start, caplog, monkeypatch):
    monkeypatch.setattr(notifications, "SENDING_HOLD", timedelta(0))
    deliveries = Deliveries(slow=EACH_ONCE)
    start(deliveries).lead(COMPLETE)
    wait_for("both sends", lambda: len(deliveries.begun) == 2)

    api.down = True
    deliveries.open.set()
    wait_for("a failed write", lambda: "notifications are held up" in caplog.text)
    api.down = False
    wait_for("an empty outbox", lambda: api.pending == [])

    assert deliveries.accepted == EACH_ONCE


def test_what_a_dead_coordinator_was_sending_is_sent_by_the_next(api, start, cleanup, monkeypatch):
    monkeypatch.setattr(notifications, "SENDING_HOLD", timedelta(seconds=0.1))
    lost, deliveries = Deliveries(slow=EACH_ONCE), Deliveries()
    cleanup.callback(lost.open.set)
    dead = start(lost)
    dead.lead(COMPLETE)
    wait_for("both sends", lambda: len(lost.begun) == 2)
    dead.stop()

    start(deliveries).lead(dataclasses.replace(COMPLETE, upgrades={}))
    wait_for("an empty outbox", lambda: api.pending == [])

    assert deliveries.accepted == EACH_ONCE


def test_the_end_of_a_run_is_told_though_its_upgrade_is_deleted_at_once(api, start):
    deliveries, api.down = Deliveries(), True
    leader = start(deliveries)
    leader.lead(COMPLETE)
    leader.lead(dataclasses.replace(COMPLETE, upgrades={}))
    api.down = False
    wait_for("an empty outbox", lambda: api.pending == [])

    assert deliveries.accepted == EACH_ONCE
