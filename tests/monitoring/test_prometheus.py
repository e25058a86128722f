"""A real Prometheus on loopback: it asks a mock API server for its targets, and scrapes the real metrics."""

import json
import socket
import subprocess

import pytest

from agent.runtime.config import Metrics
from agent.runtime.metrics.readings import Readings
from agent.runtime.metrics.server import serve
from tests.lab.base import wait_for
from tests.monitoring.prometheus import Prometheus, dashboard_queries
from tests.monitoring.samples import troubled
from tests.server import Reply, Server

# The shipped port is fixed, so each host has a loopback address of its own.
PURE, BOTH, WORKER, LISTED = (f"127.98.53.{number}" for number in range(1, 5))


def _node(name, address):
    addresses = [{"type": "Hostname", "address": name}, {"type": "InternalIP", "address": address}]
    status = {"addresses": addresses, "daemonEndpoints": {"kubeletEndpoint": {"Port": 10250}}}
    return {"metadata": {"name": name}, "status": status}


API_SERVERS = {
    "metadata": {"name": "kubernetes", "namespace": "default"},
    "addressType": "IPv4",
    "endpoints": [{"addresses": [PURE]}, {"addresses": [BOTH]}],
    "ports": [{"name": "https", "port": 6443, "protocol": "TCP"}],
}
ANSWERS = {
    "/version": {"major": "1", "minor": "34", "gitVersion": "v1.34.3"},
    "/api/v1/nodes": {"items": [_node("c2", BOTH), _node("w1", WORKER)]},
    "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices": {"items": [API_SERVERS]},
}


class Api(Server):
    def __init__(self):
        super().__init__(self._answer)

    def _answer(self, request):
        if "watch" in request.query:
            return Reply(200, self._no_events(), {"Content-Type": "application/json"})
        return Reply(200, ANSWERS.get(request.path, {}))

    def _no_events(self):
        self.stopped.wait()
        yield b""


class Loopback:
    """In place of a lab."""

    def __init__(self, kubeconfig):
        self.kubeconfig = lambda: kubeconfig

    def popen(self, *cmd, **options):
        return subprocess.Popen(cmd, env={}, **options)

    def connect(self, address, port, timeout):
        return socket.create_connection((address, port), timeout)


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    api = Api()
    kubeconfig = tmp_path_factory.mktemp("api") / "kubeconfig"
    cluster = {"name": "mock", "cluster": {"server": api.url}}
    context = {"name": "mock", "context": {"cluster": "mock"}}
    kubeconfig.write_text(
        json.dumps({"clusters": [cluster], "contexts": [context], "current-context": "mock"})
    )
    idle = Readings(lambda: None)
    hosts = {PURE: troubled(), BOTH: idle, WORKER: idle, LISTED: idle}
    servers = [serve(Metrics(f"{host}:9853"), readings) for host, readings in hosts.items()]
    with api, Prometheus(Loopback(kubeconfig)) as prometheus:
        wait_for("scrapes", lambda: len(prometheus.query("up == 1")) >= 3)
        yield prometheus
    for server in servers:
        server.shutdown()
        server.server_close()


def test_each_host_is_scraped_once_however_many_ways_it_is_found(prometheus):
    assert prometheus.targets() == [(f"{host}:9853", "up") for host in (PURE, BOTH, WORKER)]

    listed = [{"targets": [f"https://{host}:6443"]} for host in (PURE, LISTED)]
    (prometheus.folder / "k0s-agent-controllers.yaml").write_text(json.dumps(listed))

    wait_for("the listed controller", lambda: (f"{LISTED}:9853", "up") in prometheus.targets())
    assert prometheus.targets() == [(f"{host}:9853", "up") for host in (PURE, BOTH, WORKER, LISTED)]


def test_the_rules_fit_the_labels_that_the_agent_serves(prometheus):
    wait_for("the alerts that have a delay", lambda: len(prometheus.firing()) >= 9)

    assert {name: [each.get("host") for each in alerts] for name, alerts in prometheus.firing().items()} == {
        "K0sAgentRunHalted": [None],
        "K0sAgentHostStranded": ["w1"],
        "K0sAgentK0sUnhealthy": ["c1"],
        "K0sAgentHostUnknown": ["w4"],
        "K0sAgentWaitOverdue": ["c1", "w1"],
        "K0sAgentHostHasNoAgent": ["w2"],
        "K0sAgentHostLeftBehind": ["c1", "w1", "w2", "w3"],
        "K0sAgentCertificateExpiring": ["c1"],
        "K0sAgentPreflightFailing": ["c1"],
    }


def test_every_query_of_the_dashboard_gives_data(prometheus):
    assert [query for query in dashboard_queries() if not prometheus.query(query)] == []
