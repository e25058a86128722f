"""The client, against API servers on loopback."""

import pytest

from agent.api.errors import AgentError
from agent.api.kinds import HOST, NODE
from agent.kube.client import ApiError, Client, Unreachable


def named(name):
    return {"metadata": {"name": name}}


def refusal(status, message="no"):
    return status, {"kind": "Status", "message": message}


HOSTS = "/apis/k0s-agent.dev/v1alpha1/namespaces/ns/hosts"
MANAGED = {"fieldManager": "k0s-agent"}


@pytest.mark.parametrize(
    ("call", "sent", "media"),
    [
        (lambda client: client.get(NODE, "a/b"), ("GET", "/api/v1/nodes/a%2Fb", {}, None), None),
        (
            lambda client: client.create(NODE, named("w1")),
            ("POST", "/api/v1/nodes", MANAGED, {"apiVersion": "v1", "kind": "Node", **named("w1")}),
            "application/json",
        ),
        (
            lambda client: client.patch(HOST, "w1", {"status": {"wait": None}}, "ns", "status"),
            ("PATCH", f"{HOSTS}/w1/status", MANAGED, {"status": {"wait": None}}),
            "application/merge-patch+json",
        ),
        (
            lambda client: client.delete(HOST, "w1", "ns", version="7"),
            ("DELETE", f"{HOSTS}/w1", {}, {"preconditions": {"resourceVersion": "7"}}),
            "application/json",
        ),
    ],
)
def test_what_each_verb_sends(serve, connect, call, sent, media):
    server = serve(named("w1"))
    call(connect(server))
    (request,) = server.requests
    assert (request.method, request.path, request.query, request.body) == sent
    assert (request.headers["Content-Type"], request.headers["Authorization"]) == (media, "Bearer first")


def test_a_missing_object_is_none(serve, connect):
    assert connect(serve(refusal(404))).get(NODE, "w1") is None


def test_a_list_follows_its_pages(serve, connect):
    server = serve({"metadata": {"continue": "more"}, "items": [named("a")]}, {"items": [named("b")]})
    assert [node.name for node in connect(server).list(NODE, labels="pool=a")] == ["a", "b"]
    first = {"limit": "500", "labelSelector": "pool=a"}
    assert [request.query for request in server.requests] == [first, {**first, "continue": "more"}]


def test_a_list_of_null_is_empty(serve, connect):
    assert connect(serve({"items": None})).list(NODE) == []


@pytest.mark.parametrize(
    ("reply", "fault"),
    [(b"<html>", "the list of nodes cannot be read"), ({"items": [{"spec": 1}]}, "a Node cannot be read")],
)
def test_an_answer_that_cannot_be_read_is_an_error(serve, connect, reply, fault):
    with pytest.raises(AgentError, match=fault):
        connect(serve(reply)).list(NODE)


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (refusal(409, "it was modified"), "it was modified (HTTP 409)"),
        ((500, b"[+]ping ok\n[-]etcd failed\nreadyz check failed"), "[-]etcd failed (HTTP 500)"),
        ((502, b"x" * 5000), "x" * 1000 + " (HTTP 502)"),
        ((403, [1]), "[1] (HTTP 403)"),
    ],
    ids=["status", "readyz", "long", "other JSON"],
)
def test_a_refusal_says_why(serve, connect, reply, cause):
    with pytest.raises(ApiError) as raised:
        connect(serve(reply)).request("GET", "/readyz")
    assert (raised.value.status, raised.value.cause) == (reply[0], cause)


def test_it_fails_over_from_a_server_that_is_down(serve, connect, down):
    assert connect(down, serve(named("w1"))).get(NODE, "w1").name == "w1"


@pytest.mark.parametrize("reply", [None, refusal(500), refusal(503)], ids=["hangs up", "500", "503"])
def test_it_fails_over_from_an_ailing_server_and_stays_with_the_one_that_works(serve, connect, reply):
    first, second = serve(reply), serve(named("w1"))
    client = connect(first, second)
    assert [client.get(NODE, "w1").name for _ in range(3)] == ["w1"] * 3
    assert (len(first.requests), len(second.requests)) == (1, 3)


def test_it_goes_back_when_the_second_fails(serve, connect):
    client = connect(serve(refusal(503), named("first")), serve(named("second"), refusal(503)))
    assert [client.get(NODE, "w1").name for _ in range(2)] == ["second", "first"]


def test_a_server_that_never_answers_is_given_up(connect, down):
    down.listen()
    with pytest.raises(Unreachable, match="timed out"):
        connect(down, timeout=0.05).get(NODE, "w1")


@pytest.mark.parametrize("status", [401, 403, 409, 429])
def test_a_4xx_is_final(serve, connect, status):
    second = serve(named("w1"))
    with pytest.raises(ApiError) as raised:
        connect(serve(refusal(status)), second).get(NODE, "w1")
    assert (raised.value.status, second.requests) == (status, [])


def test_when_none_answers_each_is_named_once(serve, connect, down):
    rude = serve(None)
    with pytest.raises(Unreachable) as raised:
        connect(down, rude, down).get(NODE, "w1")
    assert [str(raised.value).count(f"{each.url}:") for each in (down, rude)] == [1, 1]


def test_a_5xx_says_more_than_a_silence(serve, connect, down):
    with pytest.raises(ApiError, match="etcd has no leader"):
        connect(serve(refusal(500, "etcd has no leader")), down).get(NODE, "w1")


def test_a_pinned_client_asks_no_other(serve, connect, down):
    well = serve(named("w1"))
    with pytest.raises(Unreachable):
        connect(well, well, only=down.url).get(NODE, "w1")
    assert well.requests == []


def test_a_proxy_in_the_environment_is_not_used(serve, connect, down, monkeypatch):
    monkeypatch.setenv("http_proxy", down.url)
    monkeypatch.setenv("no_proxy", "")
    assert connect(serve(named("w1"))).get(NODE, "w1").name == "w1"


def test_a_changed_kubeconfig_is_read_again(serve, connect, kubeconfig):
    first, second = serve(named("first")), serve(named("second"))
    client = connect(first)
    client.get(NODE, "w1")
    kubeconfig(second, token="reissued")
    assert client.get(NODE, "w1").name == "second"
    assert second.requests[0].headers["Authorization"] == "Bearer reissued"


def test_while_k0s_rewrites_the_kubeconfig_the_last_one_serves(serve, kubeconfig):
    server = serve(named("w1"))
    path = kubeconfig(server)
    with Client(path) as client:
        client.get(NODE, "w1")
        path.write_text("")
        client.get(NODE, "w1")
        path.unlink()
        client.get(NODE, "w1")
        kubeconfig(server, token="reissued")
        client.get(NODE, "w1")
    tokens = [request.headers["Authorization"].split()[1] for request in server.requests]
    assert tokens == ["first", "first", "first", "reissued"]


def test_a_kubeconfig_that_comes_late_is_an_error_until_then(serve, kubeconfig, tmp_path):
    with Client(tmp_path / "kubeconfig") as client:
        with pytest.raises(AgentError, match="kubeconfig"):
            client.get(NODE, "w1")
        kubeconfig(serve(named("w1")))
        assert client.get(NODE, "w1").name == "w1"
