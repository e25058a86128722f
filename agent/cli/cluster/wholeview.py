"""For a forecast: the survey, with the rest of what the coordinator decides on. It reads with GETs alone."""

import dataclasses
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from agent.api import kinds
from agent.api.core import Node
from agent.api.errors import AgentError
from agent.api.meta import Json, Object
from agent.api.upgrade import Follow
from agent.cli.cluster.access import Cluster
from agent.cli.cluster.survey import survey
from agent.config import load_config
from agent.coordinator.freezes import DeletedFreezes
from agent.coordinator.listreader import read_listing
from agent.host.act.releaselist import read_releases
from agent.host.init import service_for
from agent.host.k0s.install import find_install
from agent.host.k0s.process import find_process
from agent.host.k0s.settings import startup_config
from agent.kube.client import ignoring
from agent.kube.renewals import Renewals
from agent.kube.upgraders import armed_upgraders
from agent.releases import system
from agent.rollout.cluster.claims import bounded
from agent.rollout.cluster.snapshot import Listing, Member, Snapshot, System
from agent.rollout.intent.follow import url_of

Item = TypeVar("Item", bound=Object)

_CONTROLLER_LEASE = "k0s-ctrl-"
# For how many seconds a renewal counts. A Lease is seen only once, by a clock that may be another's.
_PATIENCE = 60


def whole_view(cluster: Cluster) -> tuple[Snapshot, dict[str, str]]:
    """The snapshot, and why each part of it that is missing could not be read."""
    snapshot, unread = survey(cluster)

    def listed(kind: kinds.Kind[Item], namespace: str = "", labels: str = "") -> tuple[Item, ...]:
        try:
            with ignoring(404):
                return tuple(cluster.client.list(kind, namespace, labels))
        except AgentError as error:
            unread[kind.plural] = error.cause
        return ()

    now = snapshot.now
    try:
        snapshot = dataclasses.replace(snapshot, lease=cluster.lease())
        deleted = DeletedFreezes(cluster.client).among(snapshot.ledger.freezes, snapshot.freezes.values())
        snapshot = dataclasses.replace(snapshot, deleted_freezes=deleted)
    except AgentError as error:
        unread[kinds.LEASE.plural] = error.cause
    # kured keeps its lock on its DaemonSet.
    owners = {each.metadata.uid: each for each in listed(kinds.DAEMON_SET)}
    snapshot = dataclasses.replace(
        snapshot,
        hosts={name: bounded(host, now) for name, host in snapshot.hosts.items()},
        workloads=dataclasses.replace(snapshot.workloads, owners=owners),
    )
    configs = listed(kinds.CONFIG_MAP, system.NAMESPACE, "app.kubernetes.io/component=worker-config")
    snapshot = dataclasses.replace(snapshot, worker_configs={each.name: each for each in configs})
    with suppress(AgentError):
        snapshot = dataclasses.replace(snapshot, upgraders=tuple(armed_upgraders(cluster.client)))
    if kinds.NODE.plural in unread:
        nodes = {name: _sound_node(each) for name, each in snapshot.members.items() if each.needs_node}
        snapshot = dataclasses.replace(snapshot, nodes=nodes)
    if not snapshot.controllers:
        return snapshot, unread
    leases = (*listed(kinds.LEASE, "kube-node-lease"), *listed(kinds.LEASE, system.NAMESPACE))
    live = {each.name: Renewals(_PATIENCE).live(each, now.timestamp()) for each in leases}
    stacks = (
        listed(kind, system.NAMESPACE, system.STACK_SELECTOR)
        for kind in (kinds.STACK_DAEMON_SET, kinds.STACK_DEPLOYMENT)
    )
    unled = frozenset(name for name in (*system.ELECTED, system.LEADER_LEASE) if live.get(name) is False)
    controllers = (name for name in live if live[name] and name.startswith(_CONTROLLER_LEASE))
    return dataclasses.replace(
        snapshot,
        live_controllers=tuple(name.removeprefix(_CONTROLLER_LEASE) for name in controllers),
        system=System(next(stacks), next(stacks), unled),
    ), unread


def _sound_node(member: Member) -> Node:
    """In place of one that may not be read. With none, the decision would take the host to have left."""
    ready = [{"type": "Ready", "status": "True"}]
    status = {"conditions": ready, "nodeInfo": {"kubeletVersion": member.status.version}}
    return msgspec.convert({"metadata": {"name": member.name}, "status": status}, Node)


def listing_for(follow: Follow) -> dict[str, Listing]:
    """Read from this machine, with its agent's proxy and logins if it has an agent."""
    url = url_of(follow)
    found = read_listing(lambda url: read_releases(url, load_config(None)), url)
    problem = found.problem and f"as read from this machine, {found.problem}"
    return {url: dataclasses.replace(found, problem=problem)}


def own_config(cluster: Cluster) -> dict[str, Json]:
    """By its name, this machine's k0s.yaml, if it is a controller of that cluster and its k0s has read the file."""
    with suppress(AgentError, OSError):
        install = find_install()
        if not (install.config_file and cluster.kubeconfig.samefile(install.admin_kubeconfig)):
            return {}
        process = find_process(install, service_for(install.init, install.service).state().pid)
        if process and Path(install.config_file).stat().st_mtime < process.started_at():
            return {install.name: startup_config(install)}
    return {}
