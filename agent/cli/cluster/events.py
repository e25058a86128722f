"""Records a user's requests as Kubernetes Events.

agentctl writes these Events itself, because only it knows who asked, and so that no coordinator is needed.
"""

import os
import socket
import time
from datetime import datetime

import msgspec

from agent.api.errors import AgentError
from agent.api.freeze import Freeze
from agent.api.host import Host
from agent.api.kinds import EVENT
from agent.api.meta import API_VERSION, Data, Object
from agent.api.upgrade import Upgrade
from agent.cli.output import note, now
from agent.kube.client import Client

_REVIEWS = "authentication.k8s.io/v1"


def record(client: Client, subject: Upgrade | Host | Freeze, request: str, message: str) -> None:
    """Create an Event for a request. The request is already stored, so a failure here is only a warning."""
    stamp = now().strftime("%Y-%m-%dT%H:%M:%SZ")
    namespace = subject.metadata.namespace
    user = _user(client)
    event = {
        "metadata": {"name": f"{subject.name[:200].rstrip('.-')}.{time.time_ns():x}"},
        "involvedObject": {
            "apiVersion": API_VERSION,
            "kind": type(subject).__name__,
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
        # Kubernetes keeps the Events of cluster-scoped objects in the `default` namespace.
        client.create(EVENT, event, namespace or "default")
    except AgentError as error:
        note(f"warning: the request is stored, but its Event was not recorded: {error.cause}")


def asker(client: Client) -> str:
    """Identify who is running the command, for the run history.

    Many people may share one admin.conf, so the local login and hostname are added to the Kubernetes user.
    """
    login = os.environ.get("SUDO_USER") or os.environ.get("USER") or f"uid {os.getuid()}"
    return f"{_user(client) or 'unknown'} ({login} on {socket.gethostname()})"


class _UserInfo(Data):
    username: str = ""


class _ReviewStatus(Data):
    user_info: _UserInfo = _UserInfo()


class _Review(Object):
    status: _ReviewStatus = _ReviewStatus()


def server_time(client: Client) -> datetime:
    """Return the API server's time to the second, or this machine's time if the server does not give it."""
    return _review(client).metadata.creation_timestamp or now().replace(microsecond=0)


def _user(client: Client) -> str:
    """Return the caller's Kubernetes username, or "" if the API server does not give it."""
    return _review(client).status.user_info.username


def _review(client: Client) -> _Review:
    """Create a SelfSubjectReview, as `kubectl auth whoami` does. Return an empty review if that fails.

    Any authenticated user may create one, and the API server stores nothing.
    """
    question = {"apiVersion": _REVIEWS, "kind": "SelfSubjectReview"}
    try:
        answer = client.request("POST", f"/apis/{_REVIEWS}/selfsubjectreviews", question)
        return msgspec.json.decode(answer, type=_Review)
    except (AgentError, msgspec.DecodeError):
        return _Review()
