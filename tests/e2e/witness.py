"""Watches Nodes, Hosts and pods from outside, and replays what it saw in the order that etcd stored it."""

import contextlib
import http.client
import itertools
import json
import socket
import threading
import time

from agent.kube.kubeconfig import load_kubeconfig
from tests.e2e.workloads import is_ready

_PATHS = {
    "nodes": "/api/v1/nodes",
    "hosts": "/apis/k0s-agent.dev/v1alpha1/namespaces/k0s-agent/hosts",
    "pods": "/api/v1/namespaces/default/pods",
}
IN_FLIGHT = ("Switching", "Verifying", "Probation", "RollingBack")


class Moment:
    """The cluster just after one write."""

    def __init__(self, objects):
        self.nodes, self.hosts, self.pods = (dict(objects[kind]) for kind in _PATHS)

    @property
    def cordoned(self):
        return {name for name, node in self.nodes.items() if node["spec"].get("unschedulable")}

    @property
    def phases(self):
        return {name: host.get("status", {}).get("phase") for name, host in self.hosts.items()}

    @property
    def out(self):
        """The hosts that are cordoned, ordered to restart, or restarting."""
        ordered = {
            name for name, host in self.hosts.items() if not host["spec"].get("order", {}).get("closed", True)
        }
        return self.cordoned | ordered | {name for name, phase in self.phases.items() if phase in IN_FLIGHT}

    def ready(self, app):
        return sum(
            pod["metadata"].get("labels", {}).get("app") == app and is_ready(pod)
            for pod in self.pods.values()
        )


class Witness:
    """A context manager. It follows every controller's API server, so one's restart hides nothing."""

    def __init__(self, lab):
        self._lab = lab
        self._tls = {host: load_kubeconfig(lab.kubeconfig(host)).tls for host in lab.controllers}
        self._first = {}
        self._events = {}
        self._sockets = []
        self._over = threading.Event()
        self.moments = []

    def __enter__(self):
        for kind in _PATHS:
            listed = json.load(self._open(self._lab.controllers[0], _PATHS[kind]))
            self._first[kind] = {item["metadata"]["name"]: item for item in listed["items"]}
            for host in self._lab.controllers:
                arguments = (host, kind, listed["metadata"]["resourceVersion"])
                threading.Thread(target=self._follow, args=arguments, daemon=True).start()
        return self

    def __exit__(self, *_):
        # The last writes may still be on their way.
        time.sleep(1)
        self._over.set()
        for each in self._sockets:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(each, socket.SHUT_RDWR)
        objects = self._first
        self.moments = [Moment(objects)]
        for (_, kind, name), item in sorted(dict(self._events).items(), key=lambda event: event[0]):
            objects[kind] = {key: value for key, value in {**objects[kind], name: item}.items() if value}
            self.moments.append(Moment(objects))

    def _open(self, host, path):
        address = self._lab.address(host)
        connection = http.client.HTTPConnection(address)
        connection.sock = self._tls[host].wrap_socket(
            self._lab.connect(address, 6443), server_hostname=address
        )
        connection.sock.settimeout(None)
        self._sockets.append(connection.sock)
        connection.request("GET", path)
        return connection.getresponse()

    def _follow(self, host, kind, version):
        while not self._over.is_set():
            with contextlib.suppress(Exception):
                if version is None:
                    listed = json.load(self._open(host, _PATHS[kind]))
                    version = listed["metadata"]["resourceVersion"]
                    for item in listed["items"]:
                        self._note(kind, item, gone=False)
                for line in self._open(host, f"{_PATHS[kind]}?watch=true&resourceVersion={version}"):
                    event = json.loads(line)
                    if event["type"] == "ERROR":
                        # A restarted API server remembers nothing from before its start.
                        version = None
                        break
                    version = event["object"]["metadata"]["resourceVersion"]
                    self._note(kind, event["object"], gone=event["type"] == "DELETED")
            self._over.wait(0.3)

    def _note(self, kind, item, gone):
        metadata = item["metadata"]
        self._events[int(metadata["resourceVersion"]), kind, metadata["name"]] = None if gone else item

    def order(self):
        """The hosts in the order that they were taken out."""
        taken = (later.out - earlier.out for earlier, later in itertools.pairwise(self.moments))
        return [name for names in taken for name in sorted(names)]

    def assert_promises(self, selected, workers=1):
        first = next(moment for moment in self.moments if moment.out)
        assert {name: first.phases[name] for name in selected} == dict.fromkeys(selected, "Prepared")
        controllers = {name for name, host in first.hosts.items() if host["spec"].get("controller")}
        for moment in self.moments:
            assert len(moment.out) <= (1 if moment.out & controllers else workers), moment.out
            restarting = {name for name, phase in moment.phases.items() if phase in IN_FLIGHT}
            assert restarting & moment.nodes.keys() <= moment.cordoned
        assert self.moments[-1].out == set()

    def assert_nothing_was_taken_out(self):
        assert [moment.out for moment in self.moments if moment.out] == []
