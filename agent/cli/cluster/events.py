"""Records each request as an Event. agentctl does it, since only it knows who asked, and needs no coordinator."""

import os
import socket
import time

import msgspec

from agent.api.errors import AgentError
from agent.api.host import Host
from agent.api.kinds import EVENT, HOST, UPGRADE
from agent.api.meta import API_VERSION
from agent.api.upgrade import Upgrade
from agent.cli.output import note, now
from agent.kube.client import Client

_REVIEWS = "authentication.k8s.io/v1"


def record(client: Client, subject: Upgrade | Host, request: str, message: str) -> None:
    """After the request is stored, so a failure here only warns."""
    stamp = now().strftime("%Y-%m-%dT%H:%M:%SZ")
    namespace = subject.metadata.namespace
    user = _user(client)
    event = {
        "metadata": {"name": f"{subject.name[:200].rstrip('.-')}.{time.time_ns():x}"},
        "involvedObject": {
            "apiVersion": API_VERSION,
            "kind": (HOST if isinstance(subject, Host) else UPGRADE).name,
            "namespace": namespace,
            "name": subject.name,
            "uid": subject.metadata.uid,
        },
        "reason": f"{request.capitalize()}Requested",
        "message": (f"{message} Asked by {user}." if user else message)[:1000],
        "type": "Normal",
        "source": {"component": "agentctl"},
        "firstTimestamp": stamp,
        "lastTimestamp": stamp,
        "count": 1,
    }
    try:
        # Kubernetes keeps the Events of an object that has no namespace in `default`.
        client.create(EVENT, event, namespace or "default")
    except AgentError as error:
        note(f"warning: the request is stored, but its Event was not recorded: {error.cause}")


def asker(client: Client) -> str:
    """For the history. Many people share one admin.conf, so the login here counts too."""
    login = os.environ.get("SUDO_USER") or os.environ.get("USER") or f"uid {os.getuid()}"
    return f"{_user(client) or 'unknown'} ({login} on {socket.gethostname()})"


def _user(client: Client) -> str:
    """As `kubectl auth whoami`. Empty if the server will not say."""
    review = {"apiVersion": _REVIEWS, "kind": "SelfSubjectReview"}
    try:
        answer = client.request("POST", f"/apis/{_REVIEWS}/selfsubjectreviews", review)
        return str(msgspec.json.decode(answer)["status"]["userInfo"]["username"])
    except (AgentError, msgspec.DecodeError, KeyError, TypeError):
        return ""
