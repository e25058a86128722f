"""API servers on loopback that answer from a script."""

import json
import queue
import socket
import threading
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import pytest

from agent.kube.client import Client

PATIENCE = 30


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        url, server = urlsplit(self.path), self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = SimpleNamespace(
            method=self.command,
            path=url.path,
            query=dict(parse_qsl(url.query)),
            headers=self.headers,
            body=json.loads(body) if body else None,
        )
        if "watch" in request.query:
            return self.stream(request)
        server.requests.append(request)
        reply = server.replies.pop(0) if len(server.replies) > 1 else server.replies[0]
        reply = reply(request) if callable(reply) else reply
        if reply is None:
            self.close_connection = True
            return None
        status, content = reply if isinstance(reply, tuple) else (200, reply)
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        return self.wfile.write(data)

    do_GET = do_POST = do_PATCH = do_DELETE = answer

    def stream(self, request):
        """The test puts bytes into the watch, then b"" to end it or None to break it."""
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        chunks = queue.Queue()
        self.server.open_watches.append(chunks)
        self.server.watches.put(SimpleNamespace(query=request.query, path=request.path, send=chunks.put))
        self.close_connection = True
        with suppress(OSError):
            while (chunk := chunks.get()) is not None:
                self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
                if not chunk:
                    self.close_connection = False
                    return

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    """Gives its replies in turn, and repeats the last. A reply is JSON, (status, JSON or bytes), or None to hang up.

    A function is given the request, and returns one of those.
    """

    def __init__(self, replies, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.replies, self.requests = list(replies), []
        self.watches, self.open_watches = queue.Queue(), []

    def next_watch(self):
        return self.watches.get(timeout=PATIENCE)

    def end(self):
        for watch in self.open_watches:
            watch.put(None)
        self.shutdown()
        self.server_close()


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(cleanup):
    def serve(*replies, tls=None):
        server = Server(replies, tls)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        cleanup.callback(server.end)
        return server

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
