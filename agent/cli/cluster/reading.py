"""Reads what there is to judge, and does the coordinator's doubting when there is no coordinator."""

import dataclasses
import time
from contextlib import suppress
from datetime import datetime

from msgspec.structs import replace

from agent.api.core import Lease, Node
from agent.api.errors import AgentError
from agent.api.freeze import Freeze
from agent.api.host import Host, HostStatus
from agent.api.kinds import LEASE, NODE
from agent.api.meta import Metadata
from agent.cli.cluster.access import Cluster, coordinator_problem
from agent.cli.cluster.freezes import not_ended, stored_freezes
from agent.cli.cluster.judgement import Judgement, judge, standing_of
from agent.cli.output import now
from agent.kube.client import ignoring
from agent.rollout.cluster.inventory import unlisted
from agent.rollout.cluster.silence import CONTRADICTED_AFTER, unheard
from agent.rollout.cluster.snapshot import Snapshot

# A live coordinator is given this many pauses to pick up what was written just before the command.
_PAUSES = 10
_PAUSE = 0.5
_CONTROLLER_LEASE = "k0s-ctrl-"


def judged(cluster: Cluster, name: str | None = None) -> Judgement:
    """With every Upgrade, or only the one of that name."""
    for pauses in range(_PAUSES + 1):
        hosts, upgrades, lease = cluster.hosts(), cluster.upgrades(name), cluster.lease()
        unled = coordinator_problem(lease)
        if pauses == _PAUSES or unled or all(standing_of(each, hosts, unled).attended for each in upgrades):
            break
        time.sleep(_PAUSE)
    found = judge([*believed(cluster, hosts, lease), *_unlisted(cluster, hosts, lease)], upgrades, lease)
    return dataclasses.replace(found, freezes=_freezes(cluster, name))


def _freezes(cluster: Cluster, upgrade: str | None) -> list[Freeze] | None:
    """A role that was made for an older agent may not allow this."""
    with ignoring(403):
        current = not_ended(stored_freezes(cluster))
        return [each for each in current if upgrade is None or each.spec.covers(upgrade.lower())]
    return None


def _unlisted(cluster: Cluster, hosts: list[Host], lease: Lease) -> list[Host]:
    """The Hosts that a coordinator has yet to make, or is not allowed to. Their machines count all the same."""
    nodes: dict[str, Node] = {}
    with ignoring(403):
        nodes = {each.name: each for each in cluster.client.list(NODE)}
    snapshot = Snapshot(now(), lease, hosts={each.name: each for each in hosts}, nodes=nodes)
    status = HostStatus(message="It has no Host yet. If that lasts, see the coordinator's log.")
    return [
        Host(metadata=Metadata(name=name), spec=spec, status=status)
        for name, spec in unlisted(snapshot).items()
    ]


def believed(cluster: Cluster, hosts: list[Host], lease: Lease) -> list[Host]:
    """The Hosts, with the statuses that a coordinator would have stored if there is none."""
    if not coordinator_problem(lease):
        return hosts
    nodes: list[Node] = []
    leases: list[Lease] = []
    # Without the right to read these, only the heartbeats tell.
    with suppress(AgentError):
        nodes = cluster.client.list(NODE)
        leases = cluster.client.list(LEASE, "kube-node-lease")
    current = now()
    silent = unheard(
        Snapshot(
            current,
            lease,
            hosts={each.name: each for each in hosts},
            nodes={each.name: each for each in nodes},
            controller_leases={
                each.name.removeprefix(_CONTROLLER_LEASE): _renewed(each, current - CONTRADICTED_AFTER)
                for each in leases
                if each.name.startswith(_CONTROLLER_LEASE)
            },
        )
    )
    return [replace(host, status=silent.get(host.name, host.status)) for host in hosts]


def _renewed(lease: Lease, since: datetime) -> bool:
    return bool(lease.spec.holder_identity and lease.spec.renew_time and lease.spec.renew_time >= since)
