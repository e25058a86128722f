"""The status socket, and `k0s status`."""

import contextlib
import json
import os
import socket
import sys

from .common import Failure, background, wait_for
from .flags import Flags
from .layout import Layout
from .release import VERSION, since


class StatusSocket:
    """Listens from `with`, but answers only after `serve`: as with k0s, an early request hangs."""

    def __init__(self, layout: Layout, flags: Flags, startup: dict | None) -> None:
        self._layout = layout
        self._api = None
        self._fixed = {
            "Version": VERSION,
            "Pid": os.getpid(),
            "PPid": 0,
            "Role": "controller" if startup else "worker",
            "SysInit": "",
            "StubFile": "",
            "Output": "",
            "Workloads": not startup or flags["enable-worker"] or flags["single"],
            "SingleNode": bool(flags["single"]),
            "Args": sys.argv,
            "ClusterConfig": startup,
            "K0sVars": layout.k0s_vars(),
        }

    def __enter__(self) -> "StatusSocket":
        path = self._layout.status_socket
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(str(path)) == 0:
                raise Failure(f"listen unix {path}: bind: address already in use")
        path.unlink(missing_ok=True)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(path))
        self._listener.listen()
        return self

    def __exit__(self, *_) -> None:
        self.close()

    def close(self) -> None:
        self._layout.status_socket.unlink(missing_ok=True)

    def serve(self) -> None:
        def accept() -> None:
            while True:
                background(self._answer, self._listener.accept()[0])

        background(accept)

    def _answer(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError), connection, connection.makefile("rb") as request:
            target = request.readline().split()[1:2]
            while request.readline().strip():
                pass
            if target == [b"/status"]:
                status = self._fixed | {"WorkerToAPIConnectionStatus": self._probe()}
                code, kind, body = "200 OK", "application/json", json.dumps(status, default=str) + "\n"
            else:
                code, kind, body = "404 Not Found", "text/plain", "404 page not found\n"
            head = f"Content-Type: {kind}\r\nContent-Length: {len(body)}\r\nConnection: close"
            connection.sendall(f"HTTP/1.1 {code}\r\n{head}\r\n\r\n{body}".encode())

    def _probe(self) -> dict:
        """Whether the kubelet's credentials reach the API. It says nothing about the kubelet itself."""
        from . import kube

        if not self._fixed["Workloads"]:
            return {"Message": "", "Success": False}
        try:
            self._api = self._api or wait_for(
                "failed to create kube-api client",
                lambda: kube.from_kubeconfig(self._layout.kubelet_conf),
                timeout=300,
            )
            path = "/version" if since("1.33.11", "1.34.7", "1.35.4") else "/api/v1/nodes"
            self._api.raw("GET", path, timeout=3600)
        except Failure as error:
            return {"Message": str(error), "Success": False}
        return {"Message": "", "Success": True}


def fetch(layout: Layout) -> dict:
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(layout.status_socket))
            connection.sendall(b"GET /status HTTP/1.0\r\n\r\n")
            return json.loads(connection.makefile("rb").read().partition(b"\r\n\r\n")[2])
    except (OSError, ValueError) as error:
        raise Failure(f'status: can\'t get "status" via "{layout.status_socket}": {error}') from None


def show(flags: Flags) -> None:
    status = fetch(Layout(flags))
    if flags["out"] == "json":
        print(json.dumps(status, indent=3))
        return
    if flags["out"] == "yaml":
        from .config import dump

        print(dump(status))
        return
    lines = {"Version": status["Version"], "Process ID": status["Pid"], "Role": status["Role"]}
    lines |= {key: json.dumps(status[key]) for key in ("Workloads", "SingleNode")}
    if status["Workloads"]:
        probe = status["WorkerToAPIConnectionStatus"]
        lines["Kube-api probing successful"] = json.dumps(probe["Success"])
        lines["Kube-api probing last error"] = f" {probe['Message']}"
    for name, value in lines.items():
        print(f"{name}: {value}")
