"""A mirror and a proxy for the tests of downloads. Each serves the listening socket that it is given."""

import base64
import contextlib
import select
import socket
import ssl
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_PEM = serialization.Encoding.PEM


def basic(user, password):
    return f"Basic {base64.b64encode(f'{user}:{password}'.encode()).decode()}"


def private_ca(folder):
    """Writes ca.pem, and gives a server's TLS context for mirror.example and 127.0.0.1 that it signed."""
    ca_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    issuer, now, day = x509.Name.from_rfc4514_string("CN=site"), datetime.now(UTC), timedelta(days=1)

    def issued(name, holder, extension):
        builder = x509.CertificateBuilder(issuer, name, holder.public_key(), x509.random_serial_number())
        builder = builder.not_valid_before(now - day).not_valid_after(now + day)
        return builder.add_extension(extension, False).sign(ca_key, hashes.SHA256()).public_bytes(_PEM)

    names = [x509.DNSName("mirror.example"), x509.IPAddress(ip_address("127.0.0.1"))]
    (folder / "ca.pem").write_bytes(issued(issuer, ca_key, x509.BasicConstraints(True, None)))
    (folder / "server.pem").write_bytes(
        issued(x509.Name.from_rfc4514_string("CN=mirror"), key, x509.SubjectAlternativeName(names))
        + key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "server.pem")
    return tls


class _Handler(BaseHTTPRequestHandler):
    def send(self, code, headers=None):
        self.send_response(code)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    """A context manager."""

    def __init__(self, handler, listening, tls):
        super().__init__(("", 0), handler, bind_and_activate=False)
        self.socket.close()
        listening = listening or socket.create_server(("127.0.0.1", 0))
        self.address = listening.getsockname()
        self.url = "{}://{}:{}".format("https" if tls else "http", *self.address)
        self.socket = tls.wrap_socket(listening, server_side=True) if tls else listening
        # The header that a client must send, if any.
        self.login = None
        self.requests, self.logins = [], []
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Files(_Handler):
    def do_GET(self):
        mirror = self.server
        mirror.requests.append((self.path, self.headers["Range"]))
        mirror.logins.append(self.headers["Authorization"])
        answer = mirror.files.get(self.path.partition("?")[0], 404)
        if mirror.login not in (None, self.headers["Authorization"]):
            answer = 401
        mirror.before_answer(self.path)
        if isinstance(answer, int):
            return self.send_body(answer)
        if isinstance(answer, str):
            return self.send_body(302, {"Location": answer})
        if not self.headers["Range"] or mirror.ranges == "ignored":
            return self.send_body(200, body=answer)
        start = int(self.headers["Range"][6:-1]) // (2 if mirror.ranges == "wrong" else 1)
        if start >= len(answer):
            return self.send_body(416)
        span = f"bytes {start}-{len(answer) - 1}/{len(answer)}"
        return self.send_body(206, {"Content-Range": span}, answer[start:])

    def send_body(self, code, headers=None, body=b""):
        length = {"Content-Length": len(body)} if self.server.says_length else {}
        self.send(code, {**length, **self.server.headers, **(headers or {})})
        with contextlib.suppress(OSError):
            self.wfile.write(body[: self.server.cut_at if code == 200 else None])
        self.server.may_close.wait()


class Mirror(_Server):
    """Serves `files`, in which bytes are a body, a number is a status, and text is a redirect."""

    def __init__(self, listening=None, tls=None):
        self.files, self.ranges, self.says_length = {}, "served", True
        self.headers = {}
        # Where a download that was not resumed breaks off.
        self.cut_at = None
        self.before_answer = lambda path: None
        self.may_close = threading.Event()
        self.may_close.set()
        super().__init__(_Files, listening, tls)

    def __exit__(self, *_):
        self.may_close.set()
        super().__exit__()


class _Tunnel(_Handler):
    def do_CONNECT(self):
        proxy = self.server
        proxy.requests.append(self.path)
        proxy.logins.append(self.headers["Authorization"])
        if proxy.login not in (None, self.headers["Proxy-Authorization"]):
            return self.send(407)
        with proxy.connect() as far, contextlib.suppress(OSError):
            self.send(200)
            other = {far: self.connection, self.connection: far}
            while data := (ready := select.select(other, [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)
        return None


class Proxy(_Server):
    """Whatever is asked for, it tunnels to the socket that `connect` gives, and so to nowhere else."""

    def __init__(self, connect, listening=None, tls=None):
        self.connect = connect
        super().__init__(_Tunnel, listening, tls)
