"""A mirror and a proxy for the tests of downloads. Each serves the listening socket that it is given."""

import base64
import contextlib
import select
import threading
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.server import Reply, Server, server_tls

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
    certificate = issued(x509.Name.from_rfc4514_string("CN=mirror"), key, x509.SubjectAlternativeName(names))
    secret = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return server_tls(folder / "server.pem", certificate + secret)


class Mirror(Server):
    """Serves `files`, in which bytes are a body, a number is a status, and text is a redirect."""

    def __init__(self, listener=None, tls=None):
        self.files, self.ranges, self.says_length = {}, "served", True
        self.headers = {}
        # The Authorization header that a client must send, if any.
        self.login = None
        self.requests, self.logins = [], []
        # Where a download that was not resumed breaks off.
        self.cut_at = None
        self.before_answer = lambda path: None
        self.may_close = threading.Event()
        self.may_close.set()
        super().__init__(self._answer, listener, tls)

    def stop(self):
        self.may_close.set()
        super().stop()

    def _answer(self, request):
        wanted, login = request.headers["Range"], request.headers["Authorization"]
        self.requests.append((request.target, wanted))
        self.logins.append(login)
        found = self.files.get(request.target.partition("?")[0], 404) if self.login in (None, login) else 401
        self.before_answer(request.target)
        if isinstance(found, int):
            reply = Reply(found)
        elif isinstance(found, str):
            reply = Reply(302, headers={"Location": found})
        elif not wanted or self.ranges == "ignored":
            reply = Reply(200, found)
        else:
            reply = rest_of(found, offset_of(request) // (2 if self.ranges == "wrong" else 1))
        length = {"Content-Length": len(reply.body)} if self.says_length else {}
        return Reply(reply.status, self._body(reply), {**length, **self.headers, **reply.headers})

    def _body(self, reply):
        yield reply.body[: self.cut_at if reply.status == 200 else None]
        self.may_close.wait()


def offset_of(request):
    """Where the client wants the download to resume."""
    return int(request.headers.get("Range", "0").removeprefix("bytes=").removesuffix("-"))


def rest_of(content, offset):
    if offset >= len(content):
        return Reply(416)
    span = f"bytes {offset}-{len(content) - 1}/{len(content)}"
    return Reply(206, content[offset:], {"Content-Range": span})


class Proxy(Server):
    """Whatever is asked for, it tunnels to the socket that `connect` gives, and so to nowhere else."""

    def __init__(self, connect, listener=None, tls=None):
        self.connect = connect
        # The Proxy-Authorization header that a client must send, if any.
        self.login = None
        self.requests, self.logins = [], []
        super().__init__(self._answer, listener, tls)

    def _answer(self, request):
        if request.method != "CONNECT":
            return Reply(501)
        self.requests.append(request.target)
        self.logins.append(request.headers["Authorization"])
        if self.login not in (None, request.headers["Proxy-Authorization"]):
            return Reply(407)
        return Reply(200, tunnel(request.connection, self.connect()))


def tunnel(near, far):
    with far, contextlib.suppress(OSError):
        while data := (ready := select.select([far, near], [], [])[0][0]).recv(1 << 16):
            if ready is far:
                yield data
            else:
                far.sendall(data)
