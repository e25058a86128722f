"""API servers on loopback that answer from a script."""

import json
import queue
import socket
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from agent.kube.client import Client
from tests.server import Reply, Server

PATIENCE = 30


class ScriptedApi(Server):
    """Gives its replies in turn, and repeats the last. A reply is JSON, (status, JSON or bytes), or None to hang up.

    A function is given the request, and returns one of those.
    """

    def __init__(self, replies, tls=None):
        self.replies, self.requests = list(replies), []
        self._new_watches, self._watches = queue.Queue(), []
        super().__init__(self._answer, tls=tls, keep_alive=True)

    def next_watch(self):
        """The test sends bytes into the watch, then b"" to end it or None to break it."""
        return self._new_watches.get(timeout=PATIENCE)

    def stop(self):
        for watch in self._watches:
            watch.send(None)
        super().stop()

    def _answer(self, request):
        if "watch" in request.query:
            return Reply(200, self._stream(request))
        self.requests.append(request)
        reply = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
        reply = reply(request) if callable(reply) else reply
        if reply is None:
            raise ConnectionError
        return Reply(*reply) if isinstance(reply, tuple) else Reply(200, reply)

    def _stream(self, request):
        chunks = queue.Queue()
        watch = SimpleNamespace(query=request.query, path=request.path, send=chunks.put)
        self._watches.append(watch)
        self._new_watches.put(watch)
        while chunk := chunks.get():
            yield chunk
        if chunk is None:
            raise ConnectionError


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(cleanup):
    def serve(*replies, tls=None):
        return cleanup.enter_context(ScriptedApi(replies, tls))

    return serve


@pytest.fixture
def down(cleanup):
    """A server that refuses connections. Its port stays bound, so that it is nobody else's."""
    bound = cleanup.enter_context(socket.socket())
    bound.bind(("127.0.0.1", 0))
    return SimpleNamespace(url=f"http://127.0.0.1:{bound.getsockname()[1]}", listen=bound.listen)


@pytest.fixture
def kubeconfig(tmp_path):
    def write(server, token="first"):
        config = {
            "clusters": [{"name": "c", "cluster": {"server": server.url, "insecure-skip-tls-verify": True}}],
            "users": [{"name": "u", "user": {"token": token}}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        }
        (tmp_path / "new").write_text(json.dumps(config))
        return (tmp_path / "new").replace(tmp_path / "kubeconfig")

    return write


@pytest.fixture
def connect(kubeconfig, cleanup):
    def connect(first, *others, **options):
        urls = [each.url for each in others]
        return cleanup.enter_context(
            Client(kubeconfig(first), lambda: urls, **{"timeout": PATIENCE, **options})
        )

    return connect
