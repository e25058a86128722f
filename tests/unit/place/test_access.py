"""Proxies, private CAs and logins, against real servers on loopback."""

import logging
import os
import socket

import pytest

from agent.runtime.config import Credential, Downloads
from agent.runtime.config import Proxy as Settings
from tests.mirror import Proxy, basic, private_ca


@pytest.fixture
def secret(tmp_path):
    (tmp_path / "secret").write_text("hunter2\n")
    return str(tmp_path / "secret")


@pytest.fixture
def ca(tmp_path, tls_mirror):
    return (str(tmp_path / "ca.pem"),)


@pytest.fixture
def proxy(tls_mirror):
    with Proxy(lambda: socket.create_connection(tls_mirror.address)) as server:
        yield server


def test_a_download_resumes_through_a_proxy_with_a_private_ca_and_both_logins(
    machine, tls_mirror, proxy, ca, secret, caplog
):
    url = f"{tls_mirror.url}/k0s"
    proxy.login, tls_mirror.login, tls_mirror.cut_at = basic("box", "hunter2"), basic("me", "hunter2"), 1000
    settings = Downloads(Settings(proxy.url, "box", secret), ca, (Credential(tls_mirror.url, "me", secret),))

    with caplog.at_level(logging.INFO):
        cause = machine.delayed(url, downloads=settings)
        machine.stage(url, downloads=settings)

    assert tls_mirror.requests == [("/k0s", None), ("/k0s", "bytes=1000-")]
    assert proxy.logins == [None, None]
    assert "hunter2" not in cause + caplog.text


def test_a_proxy_may_itself_speak_tls(machine, start_mirror, tmp_path):
    tls = private_ca(tmp_path)
    proxy = start_mirror(tls)
    proxy.files[machine.url] = machine.k0s.data

    machine.stage(downloads=Downloads(Settings(proxy.url), (str(tmp_path / "ca.pem"),)))
    assert proxy.requests == [(machine.url, None)]


@pytest.mark.parametrize(("no_proxy", "tunnels"), [("", 1), ("127.0.0.1", 0)])
def test_the_environment_names_a_proxy_for_https(
    machine, tls_mirror, proxy, ca, monkeypatch, no_proxy, tunnels
):
    monkeypatch.setenv("HTTPS_PROXY", proxy.url)
    monkeypatch.setenv("NO_PROXY", no_proxy)

    machine.stage(f"{tls_mirror.url}/k0s", downloads=Downloads(ca_files=ca))
    assert len(proxy.requests) == tunnels


@pytest.mark.parametrize(("bypass", "tunnels"), [((".site.example", "::1"), 1), (("127.0.0.1",), 0)])
def test_the_configs_proxy_replaces_the_environments(
    machine, mirror, tls_mirror, proxy, ca, monkeypatch, bypass, tunnels
):
    monkeypatch.setenv("HTTPS_PROXY", mirror.url)

    machine.stage(f"{tls_mirror.url}/k0s", downloads=Downloads(Settings(proxy.url, bypass=bypass), ca))
    assert len(proxy.requests) == tunnels


def test_a_proxy_that_refuses_is_the_hosts_fault(machine, tls_mirror, proxy, ca, secret):
    proxy.login = basic("box", "another")

    cause = machine.delayed(
        f"{tls_mirror.url}/k0s", downloads=Downloads(Settings(proxy.url, "box", secret), ca)
    )
    assert "407" in cause and "hunter2" not in cause


def test_the_longest_prefix_gives_the_login_and_no_redirect_takes_it_elsewhere(
    machine, mirror, start_mirror, secret
):
    other = start_mirror()
    mirror.files |= {
        "/a/b/k0s": "/a/k0s",
        "/a/k0s": "/ab/k0s",
        "/ab/k0s": "/a/out",
        "/a/out": f"{other.url}/a/k0s",
    }
    other.files["/a/k0s"] = machine.k0s.data
    logins = (
        Credential(f"{mirror.url}/a", "me", secret),
        Credential(f"{mirror.url}/a/b/", token_file=secret),
    )

    machine.stage(f"{mirror.url}/a/b/k0s", downloads=Downloads(credentials=logins))

    assert mirror.logins == ["Bearer hunter2", basic("me", "hunter2"), None, basic("me", "hunter2")]
    assert other.logins == [None]


def test_a_missing_or_refused_login_is_the_hosts_fault_and_is_read_anew(machine, mirror, secret, tmp_path):
    mirror.login = "Bearer renewed"
    settings = Downloads(credentials=(Credential(mirror.url, token_file=secret),))

    assert machine.delayed() == f"{machine.url} answered 401: it needs credentials"
    assert machine.delayed(downloads=settings).endswith("401: it refuses this host's credentials")
    (tmp_path / "secret").write_text("renewed")
    assert machine.stage(downloads=settings).size


@pytest.mark.parametrize(
    "content", [b"", b"hunter2\nmore", b"hunter2 \x01", b"hunter2\xff", b"hunter2" * 3000]
)
def test_an_unusable_secret_is_named_by_its_file_alone(machine, mirror, secret, tmp_path, content):
    (tmp_path / "secret").write_bytes(content)

    cause = machine.delayed(downloads=Downloads(credentials=(Credential(mirror.url, token_file=secret),)))
    assert cause.startswith(secret) and "hunter2" not in cause
    assert mirror.requests == []


def test_an_unusable_ca_file_is_named(machine, secret):
    assert machine.delayed(downloads=Downloads(ca_files=(secret,))) == f"{secret} holds no certificate in PEM"
    assert machine.delayed(downloads=Downloads(ca_files=(f"{secret}s",))).startswith(
        "cannot read the CA file"
    )


def test_a_pipe_in_place_of_a_file_is_refused_and_not_waited_for(machine, mirror, tmp_path):
    os.mkfifo(pipe := str(tmp_path / "pipe"))
    for config in (
        {"trusted_keys": (pipe,)},
        {"downloads": Downloads(ca_files=(pipe,))},
        {"downloads": Downloads(credentials=(Credential(mirror.url, token_file=pipe),))},
    ):
        assert "Is a pipe" in machine.delayed(**config)
