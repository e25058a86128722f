"""An admission webhook that holds one write of the slot protocol inside the API server, for as long as a test likes."""

import contextlib
import ipaddress
import json
import ssl
import threading
from base64 import b64encode
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.e2e import kit
from tests.faults.mirror import serving
from tests.faults.outside import HOSTS, LEASE

STEPS = ("grant", "cordon", "order", "accept", "close", "uncordon", "free")
_CONFIGURATIONS = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"


class Tollgate:
    def __init__(self):
        self.hold(None)

    def hold(self, step):
        """Hold the next write that makes this step. All others pass."""
        self.seen = []
        # The path and the resource version of the object that the held write is for.
        self.held = None
        self._wanted, self._open = step, threading.Event()

    def let_pass(self):
        self._wanted = None
        self._open.set()

    def admit(self, old, new):
        step, host, path = _read_write(old, new)
        self.seen.append((step, host))
        if step and step == self._wanted:
            self._wanted, self.held = None, (path, old["metadata"]["resourceVersion"])
            self._open.wait()


def _read_write(old, new):
    """The step that a write makes, if any, with its host and the object's path."""
    name = new["metadata"]["name"]
    if new["kind"] == "Lease":
        before, after = (
            {slot["host"] for slot in json.loads(_annotation(each, "slots") or "{}").get("slots", ())}
            for each in (old, new)
        )
        step = "grant" if after - before else "free" if before - after else None
        return step, min(before ^ after, default=""), LEASE
    if new["kind"] == "Node":
        mark = _annotation(new, "mark")
        step = "cordon" if mark.startswith("open") else "uncordon"
        return step if mark != _annotation(old, "mark") else None, name, f"/api/v1/nodes/{name}"
    order, answer = (new.get(part, {}).get("order", {}) for part in ("spec", "status"))
    step = None
    if order != old["spec"].get("order", {}):
        step = "close" if order.get("closed", True) else "order"
    elif answer.get("id") != old.get("status", {}).get("order", {}).get("id"):
        step = "accept"
    return step, name, f"{HOSTS}/{name}"


def _annotation(item, name):
    return item["metadata"].get("annotations", {}).get(f"k0s-agent.dev/{name}", "")


@contextlib.contextmanager
def tollgate(outside, folder):
    gate, listener = Tollgate(), outside.lab.listen()
    address, port = listener.getsockname()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            request = review.pop("request")
            gate.admit(request["oldObject"], request["object"])
            answer = json.dumps({**review, "response": {"uid": request["uid"], "allowed": True}}).encode()
            with contextlib.suppress(OSError):
                self.send_response(200)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(answer)))
                self.end_headers()
                self.wfile.write(answer)

        def log_message(self, *_):
            pass

    certificate, key = _self_signed(address)
    (folder / "tollgate.pem").write_bytes(certificate + key)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "tollgate.pem")
    resources = ["leases", "nodes", "hosts", "hosts/status"]
    webhook = {
        "name": "tollgate.lab.test",
        "clientConfig": {"url": f"https://{address}:{port}/", "caBundle": b64encode(certificate).decode()},
        "rules": [
            {"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["UPDATE"], "resources": resources}
        ],
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "k0s-agent"}},
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        # The longest that Kubernetes allows. A write that is held for longer goes on by itself.
        "timeoutSeconds": 30,
        "failurePolicy": "Ignore",
    }
    with serving(tls.wrap_socket(listener, server_side=True), Handler):
        assert outside.ask(_CONFIGURATIONS, "POST", {"metadata": {"name": "tollgate"}, "webhooks": [webhook]})
        try:
            kit.eventually(lambda: gate.seen, "a renewal of the Lease to pass the webhook")
            yield gate
        finally:
            gate.let_pass()
            outside.ask(f"{_CONFIGURATIONS}/tollgate", "DELETE")


def _self_signed(address):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=tollgate")
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(address))]), False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return certificate.public_bytes(pem), secret
