"""An answer that was compressed more than once is refused unread, whoever gives it."""

import gzip
import json
from pathlib import Path

import httpx
import pytest

from agent.api.errors import AgentError
from agent.host.downloads.remote import Remote
from agent.kube.client import Client
from agent.kube.kubeconfig import parse_kubeconfig
from agent.runtime.answers import ask
from agent.runtime.config import Downloads


def download(url):
    return Remote((), Downloads()).read(f"{url}/file", 1 << 20)


def request(url):
    config = {
        "clusters": [{"name": "c", "cluster": {"server": url}}],
        "contexts": [{"name": "x", "context": {"cluster": "c"}}],
    }
    with Client(parse_kubeconfig(json.dumps(config), "a test", Path())) as client:
        return client.request("GET", "/file")


def ask_k0s(url):
    with httpx.Client(trust_env=False) as client:
        return json.dumps(ask(client, "GET", f"{url}/file", dict)).encode()


@pytest.mark.parametrize("read", [download, request, ask_k0s])
def test_one_gzip_is_read_and_two_are_refused(mirror, read):
    mirror.files["/file"], mirror.headers = gzip.compress(b"{}"), {"Content-Encoding": "gzip"}
    assert read(mirror.url) == b"{}"

    mirror.files["/file"], mirror.headers = (
        gzip.compress(gzip.compress(b"{}")),
        {"Content-Encoding": "gzip, gzip"},
    )
    with pytest.raises(AgentError, match="encoded as 'gzip, gzip'"):
        read(mirror.url)
