"""Checks a controller's konnectivity tunnels, through which its API server reaches kubelets, pods and webhooks.

A controller with no tunnel passes every other check, while each `kubectl logs` that it serves fails.
"""

import time
from enum import Enum, auto

import httpx

from agent.api.kinds import NODE
from agent.host.clock import uptime
from agent.host.health.node import NODE_POD, NodePod
from agent.k0s import system
from agent.k0s.install import Install, Process
from agent.k0s.process import child
from agent.kube.client import Client, decode

# k0s fixes this address. The answer is 200 if the server has a tunnel to at least one Node.
READY_URL = "http://localhost:8092/readyz"
# Whenever a controller stops or starts, k0s restarts the konnectivity server of every controller. The agents
# on the Nodes retry at least every 10 s, and a load balancer may send them to another server first.
RECONNECT_WITHIN = 30
_AGENT_LABEL = "k8s-app=konnectivity-agent"
_TIMEOUT = 2


class _Server(Enum):
    SILENT = auto()
    NO_TUNNEL = auto()
    CONNECTED = auto()


def has_tunnels(install: Install, k0s: Process, client: Client) -> bool:
    """Whether this controller has a tunnel, for the baseline.

    The turn of the previous controller may have restarted the server a moment ago. A new server gets time to
    reconnect, or else its tunnels would be recorded as already broken, and would not be checked.
    """
    server = child(install, k0s, "konnectivity-server") if install.runs_konnectivity else None
    if server is None:
        return False
    while _ask_server() is not _Server.CONNECTED:
        if uptime() >= server.started + RECONNECT_WITHIN or not _an_agent_runs(client):
            return False
        time.sleep(1)
    return True


class Tunnels:
    """Checks that a restarted controller, which had a tunnel before, has one again."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._last_connected = float("-inf")

    def problem(self) -> str | None:
        server = _ask_server()
        if server is _Server.CONNECTED:
            self._last_connected = uptime()
        if uptime() < self._last_connected + RECONNECT_WITHIN:
            return None
        if server is _Server.SILENT:
            return f"the konnectivity server does not answer at {READY_URL}"
        # With no agent to connect, the fault is not this controller's. The coordinator judges the agents.
        if not _an_agent_runs(self._client):
            return None
        return "the konnectivity server has no tunnel to any Node, and had one before the restart"


def _ask_server() -> _Server:
    try:
        # The port has no TLS, and verify=False avoids loading the system's certificates.
        with httpx.stream("GET", READY_URL, timeout=_TIMEOUT, verify=False, trust_env=False) as response:
            return _Server.CONNECTED if response.is_success else _Server.NO_TUNNEL
    except httpx.HTTPError:
        return _Server.SILENT


def _an_agent_runs(client: Client) -> bool:
    """Whether a konnectivity agent runs on a Ready Node. The pod need not be Ready, since that takes a tunnel."""
    pages = client.pages(NODE_POD, system.NAMESPACE, labels=_AGENT_LABEL)
    pods = (decode(NODE_POD, item) for page in pages for item in page.items or ())
    running = (pod for pod in pods if pod.is_running and not _lacks_balancer(pod, client))
    return any(node and node.ready for node in (client.get(NODE, pod.spec.node_name) for pod in running))


def _lacks_balancer(agent: NodePod, client: Client) -> bool:
    """Whether the agent connects through a node-local load balancer that its Node starts only at its next restart."""
    balancer = f"nllb-{agent.spec.node_name}"
    return agent.spec.host_network and client.get(NODE_POD, balancer, system.NAMESPACE) is None
