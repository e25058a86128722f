"""The person behind a request: asks them to confirm it, and records in the cluster who they are."""

import argparse
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime

import msgspec
from msgspec.structs import replace

from agent.api.errors import AgentError
from agent.api.freeze import Freeze
from agent.api.host import Host
from agent.api.kinds import EVENT
from agent.api.meta import API_VERSION, Data, Object
from agent.api.units import some
from agent.api.upgrade import Upgrade, UpgradeSpec
from agent.cli.cluster.access import Connection, survey
from agent.cli.output import confirm, note, now
from agent.kube.client import Client
from agent.rollout.cluster.selection import select
from agent.rollout.cluster.snapshot import Cluster

MOST_HOSTS_NAMED = 50

_REVIEWS = "authentication.k8s.io/v1"


class _UserInfo(Data):
    username: str | None = None


class _ReviewStatus(Data):
    user_info: _UserInfo = _UserInfo()


class _Review(Object):
    status: _ReviewStatus = _ReviewStatus()


def will_ask(args: argparse.Namespace) -> bool:
    """Whether the command asks for confirmation: it runs on a terminal, and --yes was not given."""
    return not args.yes and sys.stdin.isatty()


def confirm_on(cluster: Connection, *effects: str) -> None:
    confirm(f"Cluster: {cluster.described}", *effects, question="Go on?", otherwise="nothing was changed")


def confirm_runs(
    cluster: Connection, args: argparse.Namespace, read: Callable[[], Sequence[Upgrade]]
) -> None:
    """Ask for confirmation if any Upgrade that `read` returns would restart a host.

    `read` is called only on a terminal, and only without --yes.
    """
    if will_ask(args) and (effects := effects_of(cluster, read())):
        confirm_on(cluster, *effects)


def effects_of(cluster: Connection, upgrades: Sequence[Upgrade]) -> list[str]:
    """Return a sentence for each of these Upgrades that would restart a host."""
    if not upgrades:
        return []
    snapshot, _ = survey(cluster, workloads=False)
    return [effect for upgrade in upgrades for effect in _effects(upgrade, snapshot)]


def _effects(upgrade: Upgrade, snapshot: Cluster) -> Iterator[str]:
    """Yield a sentence that says which hosts the Upgrade would disrupt, and how, if it would disrupt any."""
    spec = upgrade.spec
    if spec.paused or not (work := _work(spec)):
        return
    hosts = select(spec, snapshot.members.values()).hosts
    if not _work(replace(spec, version=None)):
        hosts = tuple(name for name in hosts if snapshot.members[name].status.version != spec.version)
    if hosts:
        count = f"{len(hosts)} host{'' if len(hosts) == 1 else 's'}"
        yield f"Upgrade {upgrade.name} will {' and '.join(work)} {count}: {some(hosts, MOST_HOSTS_NAMED)}."


def _work(spec: UpgradeSpec) -> list[str]:
    """Describe the spec's disruptive work, as phrases that a list of hosts can follow.

    Directories and bundles are left out, because they restart nothing.
    """
    phrases = (
        (spec.version, f"install {spec.version} on"),
        (spec.follow, "install the releases that it follows on"),
        (spec.config, "change the config of"),
        (spec.restart or spec.version or spec.follow or spec.config, "restart k0s on"),
        (spec.reboot, "reboot"),
    )
    return [phrase for asked, phrase in phrases if asked]


def record(client: Client, subject: Upgrade | Host | Freeze, request: str, message: str) -> None:
    """Create an Event for a request. The request is already stored, so a failure here is only a warning.

    agentctl writes the Event itself, because only it knows who asked, and so that no coordinator is needed.
    """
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


def server_time(client: Client) -> datetime:
    """Return the API server's time to the second, or this machine's time if the server does not give it."""
    return _review(client).metadata.creation_timestamp or now().replace(microsecond=0)


def _user(client: Client) -> str | None:
    """Return the caller's Kubernetes username, or None if the API server does not give it."""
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
