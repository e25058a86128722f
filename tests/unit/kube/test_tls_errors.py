"""One connection's TLS error must not fail another that the same thread uses next."""

import _ssl
import ctypes
import errno
import threading

import pytest

from agent.api.kinds import NODE
from agent.kube.client import Unreachable
from tests.mirror import private_ca

ERR_LIB_SYS = 2


@pytest.fixture
def server(serve, tmp_path):
    return serve({"items": [{"metadata": {"name": "w1"}}]}, tls=private_ca(tmp_path))


def test_an_error_left_in_the_threads_queue_fails_no_request(server, connect):
    """Only some builds of Python leave one, so it is put there by hand."""
    client, openssl = connect(server), ctypes.CDLL(getattr(_ssl, "__file__", None))
    client.list(NODE)

    for _ in range(20):
        openssl.ERR_new()
        openssl.ERR_set_error(ERR_LIB_SYS, errno.EPIPE, None)
        assert [node.name for node in client.list(NODE)] == ["w1"]


def test_a_list_follows_a_cut_watch_on_a_kept_connection(server, connect):
    client, stopped = connect(server), threading.Event()
    threading.Thread(target=lambda: server.next_watch().send(b"{}\n"), daemon=True).start()
    events = client.watch(NODE.path(""), {}, stopped)
    next(events)
    client.list(NODE)

    client.end_watches(stopped=stopped)
    with pytest.raises(Unreachable):
        next(events)

    assert [node.name for node in client.list(NODE)] == ["w1"]
