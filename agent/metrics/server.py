"""Serves the metrics, over TLS if the config asks for it."""

import logging
import socket
import socketserver
import ssl
import threading
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler

from agent.api.errors import AgentError
from agent.config import Metrics, Tls
from agent.metrics.readings import Readings

log = logging.getLogger(__name__)

# Each takes a thread of the daemon, until it has been silent for `CLIENT_TIMEOUT` seconds.
MOST_CLIENTS = 32
CLIENT_TIMEOUT = 10


def serve(settings: Metrics, readings: Readings) -> socketserver.TCPServer:
    """Answer scrapes from a thread of its own."""
    host, _, port = settings.address.rpartition(":")
    registry = CollectorRegistry()
    registry.register(readings)
    try:
        family, *_, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        server = _Server(family, address, registry, settings.tls)
    except (OSError, UnicodeError) as error:
        raise AgentError(
            f"cannot serve metrics on {settings.address}: {getattr(error, 'strerror', error)}",
            "Change metrics.address in the agent's config.",
        ) from error
    threading.Thread(target=server.serve_forever, name="metrics", daemon=True).start()
    return server


class _Server(socketserver.ThreadingTCPServer):
    """prometheus_client's own shakes hands in the accepting thread, so one silent client stops every scrape."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = MOST_CLIENTS

    def __init__(
        self, family: socket.AddressFamily, address: Any, registry: CollectorRegistry, tls: Tls | None
    ) -> None:
        self.address_family = family
        super().__init__(address, MetricsHandler.factory(registry))
        self._tls = tls
        self._clients: set[object] = set()
        self._problem = ""
        if tls:
            self._context(tls)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        self._clients.add(request)
        return len(self._clients) <= MOST_CLIENTS

    def shutdown_request(self, request: Any) -> None:
        self._clients.discard(request)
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
        """Made for each connection, so that renewed files need no restart. None while they cannot be used."""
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
