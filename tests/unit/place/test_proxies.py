"""The proxy in the environment of k0s's service. A mirror on loopback plays the proxy."""

import httpx
import pytest

from agent.api.errors import AgentError
from agent.host.downloads import remote
from agent.host.downloads.remote import Remote
from agent.runtime.config import Downloads, Proxy

URL = "http://mirror.site.example/file"


@pytest.fixture
def k0s_env(monkeypatch, mirror):
    env = {"HTTP_PROXY": mirror.url.replace("//", "//site:hunter2@")}
    monkeypatch.setattr(remote, "service_environment", lambda: env)
    return env


def read():
    return Remote((), Downloads()).read(URL, 100)


def test_a_download_goes_through_it(mirror, k0s_env):
    mirror.files[URL] = b"data"

    assert read() == b"data"


@pytest.mark.parametrize("answer", [403, 407, 502, "cut"])
def test_a_failure_names_it_without_its_password(mirror, k0s_env, answer):
    mirror.files[URL], mirror.cut_at = b"data" if answer == "cut" else answer, 2

    with pytest.raises(AgentError) as raised:
        read()
    assert f"through the proxy {mirror.url}, from the environment of k0s's service" in raised.value.cause
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    "url",
    [
        "ftp://a:hunter2@127.0.0.1",
        "socks5://a:hunter2@127.0.0.1:1",
        "http://a:hunter2/x@127.0.0.1",
        "127.0.0.1:1/hunter2@a",
    ],
)
def test_one_that_cannot_be_used_is_not_quoted(k0s_env, url):
    k0s_env["HTTP_PROXY"] = url

    with pytest.raises(AgentError, match="settings in the environment of k0s's service cannot be") as raised:
        read()
    assert "hunter2" not in str(raised.value)


def chosen(url, proxy=None):
    return remote.find_proxies(Downloads(proxy)).url_for(httpx.URL(url))


@pytest.mark.parametrize(
    ("no_proxy", "host", "direct"),
    [
        ("", "localhost", True),
        ("", "127.0.0.2", True),
        ("*", "a.example", True),
        ("b.example, 10.0.0.0/8", "10.1.2.3", True),
        ("10.0.0.0/8", "11.1.2.3", False),
        ("10.0.0.0/8", "a.example", False),
        ("fd00::/8", "[fd00::1]", True),
        ("[fd00::1]:80", "[fd00::1]", True),
        ("Site.example", "site.example", True),
        ("site.example", "a.site.example", True),
        ("site.example", "offsite.example", False),
        (".site.example", "site.example", False),
        ("*.site.example", "a.site.example", True),
        ("site.example:8080", "site.example:8080", True),
        ("site.example:8080", "site.example", False),
    ],
)
def test_no_proxy_means_what_it_does_to_k0s(k0s_env, no_proxy, host, direct):
    k0s_env["no_proxy"] = no_proxy

    assert chosen(f"http://{host}/") == (None if direct else k0s_env["HTTP_PROXY"])


def test_the_agents_own_settings_come_first(k0s_env, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "*")
    assert chosen(URL) is None

    monkeypatch.delenv("NO_PROXY")
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:1")
    assert chosen(URL) == "http://127.0.0.1:1"
    assert chosen(URL, Proxy("http://127.0.0.1:2")) == "http://127.0.0.1:2"
