"""The fake HTTP server of all tests. A test gives it a function from a request to a reply."""

import json
import socket
import ssl
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from email.message import Message
from functools import cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address
from urllib.parse import parse_qsl, urlsplit

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


@dataclass
class Request:
    method: str
    # As the request line has it: with the query, and a whole URL if the client takes the server for a proxy.
    target: str
    headers: Message
    content: bytes
    connection: socket.socket

    @property
    def path(self):
        return urlsplit(self.target).path

    @property
    def query(self):
        return dict(parse_qsl(urlsplit(self.target).query))

    @cached_property
    def body(self):
        return json.loads(self.content) if self.content else None


@dataclass
class Reply:
    """Bytes are sent as they are, an iterator of bytes is streamed, and any other body is sent as JSON."""

    status: int = 200
    body: object = b""
    headers: dict = field(default_factory=dict)


class Server:
    """Serves from a thread until `stop`, or the end of a `with`.

    `answer` takes a Request and returns a Reply. To hang up, `answer` or a streamed body raises ConnectionError.
    `listener` is a listening socket, such as one from `Lab.listen`. The default is a free port on loopback.
    """

    def __init__(self, answer, listener=None, tls=None, keep_alive=False):
        listener = listener or socket.create_server(("127.0.0.1", 0))
        self.address = listener.getsockname()
        self.stopped = threading.Event()
        self._scheme = "https" if tls else "http"
        self._http = ThreadingHTTPServer(("", 0), _KeepAlive if keep_alive else _Handler, False)
        self._http.socket.close()
        self._http.socket = tls.wrap_socket(listener, server_side=True) if tls else listener
        self._http.answer = answer
        threading.Thread(target=self._http.serve_forever, args=(0.005,), daemon=True).start()

    @property
    def url(self):
        return "{}://{}:{}".format(self._scheme, *self.address)

    def stop(self):
        self.stopped.set()
        self._http.shutdown()
        self._http.server_close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


class _Handler(BaseHTTPRequestHandler):
    """Closes the connection after each reply, which also marks the end of a streamed body."""

    def _serve(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, self.headers, content, self.connection)
        try:
            self._send(self.server.answer(request))
        except (ConnectionError, ssl.SSLError):
            self.close_connection = True

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = do_CONNECT = _serve

    def _send(self, reply):
        body, headers = reply.body, reply.headers
        if not isinstance(body, bytes | Iterator):
            body, headers = json.dumps(body).encode(), {"Content-Type": "application/json", **headers}
        if isinstance(body, bytes):
            self._send_head(reply.status, {"Content-Length": len(body), **headers})
            self.wfile.write(body)
        else:
            self._stream(reply.status, headers, body)

    def _stream(self, status, headers, pieces):
        self._send_head(status, headers)
        for piece in pieces:
            self.wfile.write(piece)

    def _send_head(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


class _KeepAlive(_Handler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _stream(self, status, headers, pieces):
        chunks = (b"%x\r\n%s\r\n" % (len(piece), piece) for piece in pieces)
        super()._stream(status, {"Transfer-Encoding": "chunked", **headers}, chunks)
        self.wfile.write(b"0\r\n\r\n")


def merged(old, patch):
    """The result of a JSON merge patch, for the fakes of the API server."""
    if not isinstance(patch, dict):
        return patch
    old = old if isinstance(old, dict) else {}
    both = {**old, **{key: merged(old.get(key), value) for key, value in patch.items()}}
    return {key: value for key, value in both.items() if value is not None}


def unix_listener(path):
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    listener.listen()
    return listener


def self_signed(address="127.0.0.1", name="test", days_left=1):
    """A certificate for the IP address, and its key, both as PEM."""
    key, end = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC) + timedelta(days=days_left)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), 1, end - timedelta(days=365), end)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address(address))]), False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return certificate.public_bytes(pem), secret


def server_tls(path, pem):
    """A server's TLS context for a certificate followed by its key. Python reads them only from a file."""
    path.write_bytes(pem)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(path)
    return tls
