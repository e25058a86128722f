"""A kubeconfig's proxy-url and impersonation, and the environment's proxy, work as they do for kubectl."""

import base64
import json
import socket
import threading

import pytest

from agent.api.kinds import NODE
from agent.cli.cluster import access
from agent.kube.client import Client, Unreachable
from tests.mirror import Proxy, basic, tunnel
from tests.server import self_signed, server_tls

W1 = {"metadata": {"name": "w1"}}
# The certificate is for this address, at which nothing listens.
NAME = "127.0.0.2"
CERTIFICATE, KEY = self_signed(NAME)


@pytest.fixture
def api(serve, tmp_path):
    return serve(W1, tls=server_tls(tmp_path / "api.pem", CERTIFICATE + KEY))


@pytest.fixture
def config(tmp_path):
    def write(cluster, user=None, authorities=CERTIFICATE):
        trust = {"certificate-authority-data": base64.b64encode(authorities).decode()}
        # Only a proxy can reach a server of this name.
        cluster = {"server": "https://api.invalid:6443", "tls-server-name": NAME} | trust | cluster
        document = {
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": user or {"token": "secret"}}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        }
        (tmp_path / "config").write_text(json.dumps(document))
        return tmp_path / "config"

    return write


@pytest.fixture
def proxy(api, cleanup):
    return cleanup.enter_context(Proxy(lambda: socket.create_connection(api.address)))


def node_name(path):
    with Client(path) as client:
        return client.get(NODE, "w1").name


def test_an_http_proxy_gets_its_login_and_never_the_token(proxy, api, config):
    proxy.login = basic("me", "hun@ter2")

    assert node_name(config({"proxy-url": proxy.url.replace("//", "//me:hun%40ter2@")})) == "w1"
    assert (proxy.requests, proxy.logins) == (["api.invalid:6443"], [None])
    assert api.requests[0].headers["Proxy-Authorization"] is None


def test_an_https_proxy_is_verified(api, config, cleanup, tmp_path):
    certificate, key = self_signed(name="proxy")
    tls = server_tls(tmp_path / "proxy.pem", certificate + key)
    proxy = cleanup.enter_context(Proxy(lambda: socket.create_connection(api.address), tls=tls))

    assert node_name(config({"proxy-url": proxy.url}, authorities=CERTIFICATE + certificate)) == "w1"
    with pytest.raises(Unreachable, match="CERTIFICATE_VERIFY_FAILED"):
        node_name(config({"proxy-url": proxy.url}))


def test_the_server_is_verified_through_a_proxy(proxy, config):
    with pytest.raises(Unreachable, match="CERTIFICATE_VERIFY_FAILED"):
        node_name(config({"proxy-url": proxy.url, "tls-server-name": "other"}))


def socks_url(cleanup, converse):
    listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))

    def serve():
        with listener.accept()[0] as client:
            client.recv(100)
            converse(client)

    threading.Thread(target=serve, daemon=True).start()
    return f"socks5://127.0.0.1:{listener.getsockname()[1]}"


def test_a_socks_proxy_resolves_the_servers_name(api, config, cleanup):
    asked = []

    def converse(client):
        client.sendall(b"\5\0")
        asked.append(client.recv(100))
        client.sendall(b"\5\0\0\1" + bytes(6))
        for data in tunnel(client, socket.create_connection(api.address)):
            client.sendall(data)

    assert node_name(config({"proxy-url": socks_url(cleanup, converse)})) == "w1"
    assert b"api.invalid" in asked[0]


def test_a_proxy_of_another_kind_than_its_url_says_is_named(config, cleanup):
    url = socks_url(cleanup, lambda client: client.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n"))

    with pytest.raises(Unreachable, match="does not answer as a SOCKS5 proxy"):
        node_name(config({"proxy-url": url}))


def test_a_refusal_names_the_proxy_without_its_password(proxy, config):
    proxy.login = basic("me", "other")

    with pytest.raises(Unreachable, match=f"through the proxy {proxy.url}.*407") as raised:
        node_name(config({"proxy-url": proxy.url.replace("//", "//me:hunter2@")}))
    assert "hunter2" not in str(raised.value)


def test_each_impersonated_group_has_a_header_of_its_own(api, config):
    node_name(config({"server": api.url}, {"token": "a", "as": "zoë", "as-groups": ["ops", "a,b"]}))

    headers = api.requests[0].headers
    assert headers["Impersonate-User"].encode("latin-1").decode() == "zoë"
    assert headers.get_all("Impersonate-Group") == ["ops", "a,b"]


def test_agentctl_takes_the_environments_proxy_except_for_the_hosts_own_cluster(proxy, config, monkeypatch):
    path = config({})
    monkeypatch.setenv("HTTPS_PROXY", proxy.url.removeprefix("http://"))
    monkeypatch.setenv("NO_PROXY", "example")
    with access.Connection(path).client as client:
        assert client.get(NODE, "w1").name == "w1"

    monkeypatch.setenv("NO_PROXY", ".invalid")
    assert access.Connection(path).source().proxy is None

    monkeypatch.setenv("NO_PROXY", "example")
    monkeypatch.setattr(access, "saved_endpoints", lambda: ("https://api.invalid:6443",))
    assert access.Connection(path).source().proxy is None
