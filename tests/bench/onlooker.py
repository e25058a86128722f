"""The cluster from outside, over connections that stay open, on the clock that all hosts share."""

import contextlib
import http.client
import json
import os
import threading
import time
from collections import Counter
from datetime import datetime

from tests.faults.outside import HOSTS
from tests.lab import admin
from tests.lab.base import wait_for
from tests.lab.host import STATUS_SOCKET

NODES = "/api/v1/nodes"
LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"
POLL = 0.05


def poll(probe, what, timeout=600):
    return wait_for(what, probe, timeout, every=POLL)


def is_ready_on(node, version):
    ready = any((each["type"], each["status"]) == ("Ready", "True") for each in node["status"]["conditions"])
    return (
        ready and node["status"]["nodeInfo"]["kubeletVersion"].partition("+")[0] == version.partition("+")[0]
    )


def is_back(api, host, version, since):
    """A Node stays Ready through a quick restart, so only its Lease shows that the new kubelet works."""
    renewed = datetime.fromisoformat(api.ask(f"{LEASES}/{host}")["spec"]["renewTime"])
    return renewed > since and is_ready_on(api.ask(f"{NODES}/{host}"), version)


def unit_time(lab, host, event):
    """When that last happened to k0s's unit, such as `ExecMainStart`."""
    shown = lab.on(host, "systemctl", "show", "--value", f"-p{event}TimestampMonotonic", lab.service(host))
    return int(shown.stdout) / 1e6


class Onlooker:
    """For a lab whose first controller stays up."""

    def __init__(self, lab):
        self._lab = lab
        self._connection = self._connect()
        # Each write to a Node, its Lease or a Host, and each k0s's first status: when, the kind, and the object.
        self._seen = []
        for path in (NODES, LEASES, HOSTS):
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

    def healthy_at(self, host, version, status=True):
        """When its Node was first Ready on that version, with a heartbeat and a `status` from the k0s that runs."""
        started = unit_time(self._lab, host, "ExecMainStart")

        def find():
            ready, heard = False, set()
            for moment, path, item in list(self._seen):
                if item["metadata"]["name"] == host:
                    ready = is_ready_on(item, version) if path == NODES else ready
                    heard |= {path} if moment > started else set()
                    if ready and heard >= {LEASES, *[STATUS_SOCKET] * status}:
                        return moment
            return None

        return poll(find, f"{host} to be healthy on {version}")

    def host_writes(self, since):
        """By Host, how often it has changed."""
        return Counter(
            item["metadata"]["name"] for at, path, item in list(self._seen) if path == HOSTS and at > since
        )

    def _connect(self):
        connection = admin.connect(self._lab.layout.hosts[0])
        connection.sock.settimeout(None)
        return connection

    def _greet(self, host):
        """Asks each new status socket until it answers, and no more, since that makes k0s call the API."""
        greeted = None
        while host.is_on:
            with contextlib.suppress(OSError):
                if (made := os.stat(host.reach(STATUS_SOCKET)).st_mtime_ns) != greeted and host.k0s_status(
                    10
                ):
                    greeted = made
                    self._seen.append((time.monotonic(), STATUS_SOCKET, {"metadata": {"name": host.name}}))
            time.sleep(POLL)

    def _follow(self, path):
        connection = self._connect()
        connection.request("GET", f"{path}?watch=true&timeoutSeconds=86400")
        with contextlib.suppress(OSError, http.client.HTTPException):
            response = connection.getresponse()
            # A lab with no agent has no Hosts.
            for line in response if response.status == 200 else ():
                self._seen.append((time.monotonic(), path, json.loads(line)["object"]))
