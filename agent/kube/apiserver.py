"""What an API server says of itself."""

import msgspec

from agent.api.errors import AgentError
from agent.api.meta import Data
from agent.kube.client import UNREADABLE, ApiError, Client
from agent.releases.version import Minor


class _VersionInfo(Data):
    git_version: str


def served_minor(client: Client) -> Minor:
    try:
        minor = Minor.of(
            msgspec.json.decode(client.request("GET", "/version"), type=_VersionInfo).git_version
        )
    except UNREADABLE:
        minor = None
    if minor is None:
        raise AgentError("the answer to /version is not that of a Kubernetes API server")
    return minor


def silence(client: Client) -> str:
    """Why no server is up. Empty if one is, even if it refuses the credentials."""
    try:
        client.request("GET", "/version")
    except AgentError as error:
        return "" if isinstance(error, ApiError) and error.status < 500 else error.cause
    return ""


def unready(client: Client) -> str:
    """Why the server is not ready. Empty if it is."""
    try:
        client.request("GET", "/readyz")
    except AgentError as error:
        return error.cause
    return ""
