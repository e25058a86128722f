"""JSON over mutual TLS, for Kubernetes, etcd and the join API; and kubeconfig files."""

import base64
import http.client
import json
import os
import ssl
import threading
from collections.abc import Callable
from pathlib import Path

import yaml

from .common import Failure, background, log, pause
from .release import VERSION

# The part before the slash becomes the field manager, which conflicts name.
_HEADERS = {"User-Agent": f"k0s/{VERSION}", "Accept": "application/json"}


class ApiError(Failure):
    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class Client:
    def __init__(self, server: str, ca: str, cert=None, key=None, token: str | None = None) -> None:
        self.server, self.ca = server, ca
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._tls.load_verify_locations(cadata=ca)
        if cert:
            self._tls.load_cert_chain(cert, key)
        self._headers = _HEADERS | ({"Authorization": f"Bearer {token}"} if token else {})
        # One kept connection per thread: a handshake for every Lease renewal would show as idle CPU.
        self._local = threading.local()

    def _connect(self, timeout: float) -> http.client.HTTPSConnection:
        address = self.server.removeprefix("https://")
        return http.client.HTTPSConnection(address, timeout=timeout, context=self._tls)

    def raw(self, method: str, path: str, body=None, timeout: float = 10) -> bytes:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        payload = None if body is None else json.dumps(body).encode()
        kept = self._local.__dict__.pop("connection", None)
        connection = kept if kept and kept.sock else self._connect(timeout)
        try:
            if connection.sock:
                connection.sock.settimeout(timeout)
            connection.request(method, path, payload, self._headers | {"Content-Type": kind})
            response = connection.getresponse()
            content = response.read()
        except (OSError, http.client.HTTPException) as error:
            connection.close()
            if connection is kept and not isinstance(error, TimeoutError):
                return self.raw(method, path, body, timeout)
            raise ApiError(0, f'{method.title()} "{self.server}{path}": {error}') from None
        self._local.connection = connection
        if response.status >= 300:
            try:
                message = json.loads(content)["message"]
            except (ValueError, KeyError):
                message = content.decode(errors="replace").strip()
            raise ApiError(response.status, message)
        return content

    def call(self, method: str, path: str, body=None, timeout: float = 10) -> dict:
        return json.loads(self.raw(method, path, body, timeout))

    def find(self, path: str, timeout: float = 10) -> dict | None:
        try:
            return self.call("GET", path, timeout=timeout)
        except ApiError as error:
            if error.code == 404:
                return None
            raise

    def stream(self, method: str, path: str, timeout: float):
        """Yield the JSON lines of a long response."""
        connection = self._connect(timeout)
        try:
            connection.request(method, path, headers=self._headers)
            response = connection.getresponse()
            if response.status != 200:
                raise ApiError(response.status, response.read().decode(errors="replace"))
            yield from map(json.loads, response)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise ApiError(0, str(error)) from None
        finally:
            connection.close()

    def on_change(self, path: str, selector: str, changed: Callable[[], None]) -> None:
        """Call `changed`, from another thread, whenever the collection may have changed."""

        def follow() -> None:
            while True:
                try:
                    version = self.call("GET", f"{path}?{selector}")["metadata"]["resourceVersion"]
                    changed()
                    query = f"{selector}&watch=1&timeoutSeconds=300&resourceVersion={version}"
                    for _ in self.stream("GET", f"{path}?{query}", 310):
                        changed()
                except ApiError as error:
                    log(f"Watch of {path} ended: {error}", "debug")
                pause(0.5)

        background(follow)


def b64(data: str | bytes) -> str:
    return base64.b64encode(data.encode() if isinstance(data, str) else data).decode()


def kubeconfig(server: str, ca: str, user: str, credentials: dict, name: str = "k0s") -> str:
    document = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": name, "cluster": {"server": server, "certificate-authority-data": b64(ca)}}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": user}}],
        "current-context": name,
        "users": [{"name": user, "user": credentials}],
    }
    return yaml.dump(document, Dumper=yaml.CSafeDumper)


def from_kubeconfig(source: Path | str, server: str | None = None) -> Client:
    """A client for a kubeconfig file, or for its text."""
    text = source.read_text() if isinstance(source, Path) else source
    try:
        document = yaml.load(text, yaml.CSafeLoader)
        cluster, user = document["clusters"][0]["cluster"], document["users"][0]["user"]
        ca = base64.b64decode(cluster["certificate-authority-data"]).decode()
        server = server or cluster["server"]
    except (yaml.YAMLError, LookupError, TypeError, ValueError) as error:
        raise Failure(f"invalid kubeconfig: {error!r}") from None
    if "client-certificate-data" not in user:
        return Client(server, ca, user.get("client-certificate"), user.get("client-key"), user.get("token"))
    # The ssl module loads certificates from a path only.
    with open(os.memfd_create("credentials"), "wb", buffering=0) as pem:
        for field in ("client-certificate-data", "client-key-data"):
            pem.write(base64.b64decode(user[field]))
        return Client(server, ca, f"/proc/self/fd/{pem.fileno()}")
