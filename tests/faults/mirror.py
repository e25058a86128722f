"""A mirror of one release, which misbehaves on request."""

import contextlib
import hashlib
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.lab import releases
from tests.lab.base import ARCH


@contextlib.contextmanager
def serving(listener, handler):
    """Answer HTTP on a socket from `Lab.listen`."""
    server = ThreadingHTTPServer(listener.getsockname(), handler, bind_and_activate=False)
    server.socket.close()
    server.socket = listener
    threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
    try:
        yield
    finally:
        server.shutdown()
        listener.close()


@contextlib.contextmanager
def mirror(lab, version, fault=None, manner=lambda address, offset: "whole"):
    """Gives an entry for `binaries`. `manner(address, offset)` says how each request is answered.

    `whole` serves it, `down` answers 503, and `stalled` and `truncated` send half of what is left.
    """
    content = releases.executable(version, fault, None).read_bytes()
    closed = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            wanted = re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", ""))
            offset = int(wanted[1]) if wanted else 0
            how, rest = manner(self.client_address[0], offset), content[offset:]
            if how == "down":
                self.send_error(503)
                return
            self.send_response(206 if offset else 200)
            if offset:
                self.send_header("Content-Range", f"bytes {offset}-{len(content) - 1}/{len(content)}")
            self.send_header("Content-Length", str(len(rest)))
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                self.wfile.write(rest if how == "whole" else rest[: len(rest) // 2])
            if how == "stalled":
                closed.wait()

        def log_message(self, *_):
            pass

    listener = lab.listen()
    with serving(listener, Handler), contextlib.ExitStack() as stack:
        stack.callback(closed.set)
        url = "http://{}:{}/k0s".format(*listener.getsockname())
        yield {"arch": ARCH, "url": url, "sha256": hashlib.sha256(content).hexdigest()}
