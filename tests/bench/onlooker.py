"""The cluster from outside, over connections that stay open, on the clock that all hosts share."""

import contextlib
import http.client
import json
import os
import socket
import ssl
import threading
import time

NODES = "/api/v1/nodes"
LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"
STATUS = "/run/k0s/status.sock"
POLL = 0.05


def poll(probe, what, timeout=600):
    deadline = time.monotonic() + timeout
    while not (found := probe()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(POLL)
    return found


def is_ready_on(node, version):
    ready = any((each["type"], each["status"]) == ("Ready", "True") for each in node["status"]["conditions"])
    return ready and node["status"]["nodeInfo"]["kubeletVersion"].split(".")[:2] == version.split(".")[:2]


def k0s_status(host):
    """What its status socket says. None while it does not answer."""
    with contextlib.suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(10)
        connection.connect(host.reach(STATUS))
        connection.sendall(b"GET /status HTTP/1.0\r\n\r\n")
        with connection.makefile("rb") as answer:
            return json.loads(answer.read().partition(b"\r\n\r\n")[2])
    return None


def unit_time(lab, host, event):
    """When that last happened to k0s's unit, such as `ExecMainStart`."""
    shown = lab.on(host, "systemctl", "show", "--value", f"-p{event}TimestampMonotonic", lab.service(host))
    return int(shown.stdout) / 1e6


class Onlooker:
    """For a lab whose first controller stays up."""

    def __init__(self, lab):
        self._lab = lab
        self._connection = self._connect()
        # Each write to a Node or its Lease, and each k0s's first status: when it was seen, the kind, and the object.
        self._seen = []
        for path in (NODES, LEASES):
            threading.Thread(target=self._follow, args=(path,), daemon=True).start()
        for name in lab.workers:
            threading.Thread(target=self._greet, args=(lab.layout.host(name),), daemon=True).start()

    def ask(self, path, method="GET", body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        for last in (False, True):
            try:
                self._connection.request(method, path, body and json.dumps(body), {"Content-Type": kind})
                response = self._connection.getresponse()
                break
            except (OSError, http.client.HTTPException):
                # The server closes a connection that has been idle.
                if last:
                    raise
                self._connection = self._connect()
        answer = json.load(response)
        assert response.status < 300, answer
        return answer

    def healthy_at(self, host, version):
        """When its Node was first Ready on that version, with a heartbeat and a status from the k0s that runs."""
        started = unit_time(self._lab, host, "ExecMainStart")

        def find():
            ready, heard = False, set()
            for moment, path, item in list(self._seen):
                if item["metadata"]["name"] == host:
                    ready = is_ready_on(item, version) if path == NODES else ready
                    heard |= {path} if moment > started else set()
                    if ready and heard >= {LEASES, STATUS}:
                        return moment
            return None

        return poll(find, f"{host} to be healthy on {version}")

    def _connect(self):
        host = self._lab.layout.hosts[0]
        tls = ssl.create_default_context(cafile=host.directory / "admin.pem")
        tls.load_cert_chain(host.directory / "admin.pem")
        connection = http.client.HTTPConnection(host.address)
        connection.auto_open = False
        connection.sock = tls.wrap_socket(self._lab.connect(host.address, 6443), server_hostname=host.address)
        connection.sock.settimeout(None)
        return connection

    def _greet(self, host):
        """Asks each new status socket until it answers, and no more, since that makes k0s call the API."""
        greeted = None
        while host.is_on:
            with contextlib.suppress(OSError):
                if (made := os.stat(host.reach(STATUS)).st_mtime_ns) != greeted and k0s_status(host):
                    greeted = made
                    self._seen.append((time.monotonic(), STATUS, {"metadata": {"name": host.name}}))
            time.sleep(POLL)

    def _follow(self, path):
        connection = self._connect()
        connection.request("GET", f"{path}?watch=true&timeoutSeconds=86400")
        with contextlib.suppress(OSError, http.client.HTTPException):
            for line in connection.getresponse():
                self._seen.append((time.monotonic(), path, json.loads(line)["object"]))
