"""Records each request as an Event. agentctl does it, since only it knows who asked, and needs no coordinator."""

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
    """After the request is stored, so a failure here only warns."""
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
        # Kubernetes keeps the Events of an object that has no namespace in `default`.
        client.create(EVENT, event, namespace or "default")
    except AgentError as error:
        note(f"warning: the request is stored, but its Event was not recorded: {error.cause}")


def asker(client: Client) -> str:
    """For the history. Many people share one admin.conf, so the login here counts too."""
    login = os.environ.get("SUDO_USER") or os.environ.get("USER") or f"uid {os.getuid()}"
    return f"{_user(client) or 'unknown'} ({login} on {socket.gethostname()})"


class _UserInfo(Data):
    username: str = ""


class _ReviewStatus(Data):
    user_info: _UserInfo = _UserInfo()


class _Review(Object):
    status: _ReviewStatus = _ReviewStatus()


def server_time(client: Client) -> datetime:
    """The API server's time, to the second, or this machine's if the server will not say."""
    return _review(client).metadata.creation_timestamp or now().replace(microsecond=0)


def _user(client: Client) -> str:
    """Empty if the server will not say."""
    return _review(client).status.user_info.username


def _review(client: Client) -> _Review:
    """What `kubectl auth whoami` asks. Anyone who is logged in may ask it, and nothing is stored."""
    question = {"apiVersion": _REVIEWS, "kind": "SelfSubjectReview"}
    try:
        answer = client.request("POST", f"/apis/{_REVIEWS}/selfsubjectreviews", question)
        return msgspec.json.decode(answer, type=_Review)
    except (AgentError, msgspec.DecodeError):
        return _Review()
