"""Asks an API server for its version and its readiness."""

from contextlib import suppress

import msgspec

from agent.api.errors import AgentError
from agent.api.meta import Data
from agent.k0s.version import Minor
from agent.kube.client import UNREADABLE, ApiError, Client


class _VersionInfo(Data):
    git_version: str


def served_minor(client: Client) -> Minor:
    with suppress(*UNREADABLE):
        info = msgspec.json.decode(client.request("GET", "/version"), type=_VersionInfo)
        if minor := Minor.of(info.git_version):
            return minor
    raise AgentError("the answer to /version is not that of a Kubernetes API server")


def silence(client: Client) -> str:
    """Return why no API server is up, or "" if one is. A server that rejects the credentials counts as up."""
    try:
        client.request("GET", "/version")
    except AgentError as error:
        return "" if isinstance(error, ApiError) and error.status < 500 else error.cause
    return ""


def unready(client: Client) -> str:
    """Return why the API server fails /readyz, or "" if it is ready."""
    try:
        client.request("GET", "/readyz")
    except AgentError as error:
        return error.cause
    return ""
