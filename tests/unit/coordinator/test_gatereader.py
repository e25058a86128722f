"""Reading gates over real sockets."""

import json
import logging
import threading
from urllib.parse import parse_qs, urlsplit

import pytest

from agent.api.upgrade import Gate, PrometheusGate, ResourceGate
from agent.coordinator import gatereader
from agent.coordinator.gatereader import GateReaders, read_gate
from agent.kube.client import Client
from tests.mirror import Mirror, basic, private_ca
from tests.pacing_samples import PEM

QUERY = "/api/v1/query"
ONE = json.dumps({"status": "success", "data": {"resultType": "scalar", "result": [1, "1"]}}).encode()


@pytest.fixture
def server():
    with Mirror() as mirror:
        mirror.files[QUERY] = ONE
        yield mirror


@pytest.fixture
def client(server, tmp_path):
    config = {
        "current-context": "a",
        "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
        "clusters": [{"name": "a", "cluster": {"server": server.url}}],
        "users": [{"name": "a", "user": {}}],
    }
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    with Client(tmp_path / "kubeconfig") as opened:
        yield opened


def query(url, ca=None):
    return Gate("slo", prometheus=PrometheusGate(url, "a + b & c", ca))


def test_a_password_is_sent_but_never_shown(client, server, caplog):
    caplog.set_level(logging.DEBUG)
    server.login = basic("me", "hunter/2")

    assert read_gate(client, query(server.url.replace("//", "//me:hunter%2F2@") + "/")) == ""
    assert parse_qs(urlsplit(server.requests[0][0]).query)["query"] == ["a + b & c"]
    refused = read_gate(client, query(server.url.replace("//", "//me:hunter3@")))
    assert "HTTP 401" in refused
    assert "hunter" not in refused + caplog.text


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        ("/elsewhere", "redirects"),
        (b" " * (2 << 20) + ONE, "over 1 MiB"),
        (b"<html>hunter2", "not an answer"),
    ],
    ids=["redirect", "huge", "page"],
)
def test_any_other_reply_closes_the_gate(client, server, reply, said):
    server.files = {QUERY: reply, "/elsewhere": ONE}
    closed = read_gate(client, query(server.url))

    assert said in closed
    assert "hunter2" not in closed
    assert len(server.requests) == 1


def test_a_server_that_never_ends_its_answer_closes_the_gate(client, server, monkeypatch):
    monkeypatch.setattr(gatereader, "TIMEOUT", 0.1)
    server.cut_at = 5
    server.may_close.clear()

    assert "gave no answer" in read_gate(client, query(server.url))


def test_a_private_ca_is_trusted_only_if_given(client, tmp_path):
    with Mirror(tls=private_ca(tmp_path)) as server:
        server.files[QUERY] = ONE

        assert read_gate(client, query(server.url, (tmp_path / "ca.pem").read_text())) == ""
        assert "CERTIFICATE_VERIFY_FAILED" in read_gate(client, query(server.url))
        assert "no valid PEM certificate" in read_gate(client, query(server.url, PEM))


def test_a_kind_is_found_by_discovery_and_a_refusal_closes_the_gate(client, server):
    gate = Gate("a", ResourceGate("a.example/v1", "Octopus", "sea", path="status.arms", equals="8"))
    assert read_gate(client, gate) == "it cannot be read: the cluster has no kind Octopus in a.example/v1"

    served = [{"name": name, "kind": "Octopus", "namespaced": True} for name in ("octopi/status", "octopi")]
    server.files["/apis/a.example/v1"] = json.dumps({"resources": served}).encode()
    server.files[listing := "/apis/a.example/v1/namespaces/sea/octopi"] = 403
    assert "HTTP 403" in read_gate(client, gate)

    server.files[listing] = json.dumps({"items": [{"status": {"arms": 8}}]}).encode()
    assert read_gate(client, gate) == ""


def test_a_reading_is_dated_by_its_start_and_lapses(client, server, monkeypatch):
    asked, may_answer, read = (threading.Semaphore(0) for _ in range(3))
    server.before_answer = lambda _: (asked.release(), may_answer.acquire(timeout=60))
    readers, gates = GateReaders(client, read.release), [query(server.url)]
    before, after = (("w1", 0),), (("w1", 1),)

    def answered():
        may_answer.release()
        assert read.acquire(timeout=60)
        (reading,) = readers.readings(gates, after)
        return reading.turns_ended, reading.closed

    try:
        assert readers.readings(gates, before) == ()
        assert asked.acquire(timeout=60)
        assert readers.readings(gates, after) == ()

        assert [answered(), answered()] == [(before, ""), (after, "")]
        monkeypatch.setattr(gatereader, "LONGEST_VALID", 0)
        assert "cannot be read" in readers.readings(gates, after)[0].closed
    finally:
        readers.close()
        may_answer.release()
