"""The HTTP server for the metrics and for /proven."""

import contextlib
import io
import logging
import socket
import socketserver
import ssl
import threading
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import msgspec
from prometheus_client import CollectorRegistry, MetricsHandler

from agent.api.errors import AgentError
from agent.api.proven import Proven
from agent.runtime.config import Metrics, Tls
from agent.runtime.metrics.readings import Readings

log = logging.getLogger(__name__)

# Each client takes a thread of the daemon. A client is dropped after `CLIENT_TIMEOUT` seconds of silence, or
# when it is the oldest and there are too many.
MOST_CLIENTS = 32
CLIENT_TIMEOUT = 10
LARGEST_REQUEST = 32 << 10


def serve(settings: Metrics, readings: Readings) -> socketserver.TCPServer:
    """Start serving the metrics in a background thread, and return the server."""
    host, _, port = settings.address.rpartition(":")
    registry = CollectorRegistry()
    registry.register(readings)
    try:
        family, *_, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        server = _Server(family, address, registry, readings.proven, settings.tls)
    except (OSError, UnicodeError) as error:
        raise AgentError(
            f"cannot serve metrics on {settings.address}: {getattr(error, 'strerror', error)}",
            "Change metrics.address in the agent's config.",
        ) from error
    threading.Thread(target=server.serve_forever, name="metrics", daemon=True).start()
    return server


class _Request(io.BufferedReader):
    """Limits the size of a request.

    The standard library would accept and parse a hundred headers of 64 KiB each.
    """

    _left = LARGEST_REQUEST

    def readline(self, size: int | None = -1, /) -> bytes:
        line = super().readline(self._left + 1)
        self._left -= len(line)
        if self._left < 0:
            raise OSError(f"its request is larger than {LARGEST_REQUEST >> 10} KiB")
        return line


class _Handler(MetricsHandler):
    server: "_Server"

    def setup(self) -> None:
        super().setup()
        self.rfile = _Request(self.rfile.detach())

    def do_GET(self) -> None:
        try:
            path = urlsplit(self.path).path
        except ValueError:
            self.send_error(400, "The path is not a URL")
            return
        if path == "/proven":
            self._send_proven()
        else:
            super().do_GET()

    def _send_proven(self) -> None:
        if (proven := self.server.proven()) is None:
            # Anyone may ask, so the cause stays in the log.
            self.send_error(
                503, explain="Proven releases are served only by a controller that can read its cluster"
            )
            return
        body = msgspec.json.encode(proven) + b"\n"
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        self.wfile.write(body)


class _Server(socketserver.ThreadingTCPServer):
    """An HTTP server that does each TLS handshake in the client's own thread. prometheus_client's server does
    it in the accepting thread, where one silent client would block every scrape.
    """

    allow_reuse_address = daemon_threads = True
    request_queue_size = MOST_CLIENTS

    def __init__(
        self,
        family: socket.AddressFamily,
        address: Any,
        registry: CollectorRegistry,
        proven: Callable[[], Proven | None],
        tls: Tls | None,
    ) -> None:
        self.address_family, self.proven = family, proven
        super().__init__(address, _Handler.factory(registry))
        self._tls = tls
        # The open connections, oldest first. Each maps to a duplicate of its socket, since TLS takes over the
        # original.
        self._clients: dict[object, socket.socket] = {}
        self._lock = threading.Lock()
        self._problem = ""
        if tls:
            self._context(tls)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """Register a new connection, and drop the oldest if there are too many."""
        with self._lock, contextlib.suppress(OSError):
            self._clients[request] = request.dup()
            # A real scrape is quick, so the oldest client is one that sends slowly. Drop that one: refusing
            # the newest would let slow clients lock Prometheus out.
            if len(self._clients) > MOST_CLIENTS:
                with self._clients.pop(next(iter(self._clients))) as oldest:
                    oldest.shutdown(socket.SHUT_RDWR)
        return request in self._clients

    def shutdown_request(self, request: Any) -> None:
        with self._lock:
            if handle := self._clients.pop(request, None):
                handle.close()
        super().shutdown_request(request)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            request.settimeout(CLIENT_TIMEOUT)
            if self._tls is None:
                super().finish_request(request, client_address)
            elif context := self._context(self._tls):
                with context.wrap_socket(request, server_side=True) as secured:
                    super().finish_request(secured, client_address)
        except OSError as error:
            log.debug("a scrape from %s failed: %s", client_address[0], error)

    def _context(self, tls: Tls) -> ssl.SSLContext | None:
        """Load the TLS files, or return None if they cannot be used.

        This is done for each connection, so that a renewed certificate needs no restart.
        """
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        files = f"{tls.certificate} with the key {tls.key}"
        try:
            # With no password given, OpenSSL would ask the terminal for an encrypted key's.
            context.load_cert_chain(tls.certificate, tls.key, password="")
            if tls.client_ca:
                files = tls.client_ca
                context.load_verify_locations(tls.client_ca)
                context.verify_mode = ssl.CERT_REQUIRED
        except OSError as error:
            problem = f"cannot use {files}: {error.strerror}"
            if problem != self._problem:
                log.error("%s. No metrics are served until metrics.tls names unencrypted PEM files.", problem)
            self._problem = problem
            return None
        self._problem = ""
        return context
