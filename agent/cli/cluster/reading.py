"""Reads the objects from which the cluster's state is judged.

When there is no coordinator, this module also does the coordinator's job of marking silent hosts as Unknown.
"""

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
from agent.cli.cluster.access import Connection, coordinator_problem
from agent.cli.cluster.freezes import not_ended, stored_freezes
from agent.cli.cluster.judgement import Judgement, judge, standing_of
from agent.cli.output import now
from agent.kube.client import ignoring
from agent.rollout.cluster.inventory import CONTRADICTED_AFTER, unheard, unlisted
from agent.rollout.cluster.snapshot import Cluster

# A live coordinator gets up to _PAUSES waits of _PAUSE seconds to pick up changes made just before the command.
_PAUSES = 10
_PAUSE = 0.5
_CONTROLLER_LEASE = "k0s-ctrl-"


def judged(cluster: Connection, name: str | None = None) -> Judgement:
    """Read the cluster and judge its state, covering every Upgrade or only the named one."""
    for pauses in range(_PAUSES + 1):
        hosts, upgrades, lease = cluster.hosts(), cluster.upgrades(name), cluster.lease()
        unled = coordinator_problem(lease)
        if pauses == _PAUSES or unled or all(standing_of(each, hosts, unled).attended for each in upgrades):
            break
        time.sleep(_PAUSE)
    found = judge(
        [*with_stale_marked_unknown(cluster, hosts, lease), *_unlisted(cluster, hosts, lease)],
        upgrades,
        lease,
    )
    return dataclasses.replace(found, freezes=_freezes(cluster, name))


def _freezes(cluster: Connection, upgrade: str | None) -> list[Freeze] | None:
    """Return the Freezes that have not ended, or only those of them that cover `upgrade`.

    Return None if listing is forbidden, as it may be under a role that was written for an older agent.
    """
    with ignoring(403):
        current = not_ended(stored_freezes(cluster))
        return [each for each in current if upgrade is None or each.spec.covers(upgrade.lower())]
    return None


def _unlisted(cluster: Connection, hosts: list[Host], lease: Lease) -> list[Host]:
    """Return placeholder Hosts for the machines that have no Host, so that those machines are still counted.

    The coordinator may not have created their Hosts yet, or may not be allowed to.
    """
    nodes: dict[str, Node] = {}
    with ignoring(403):
        nodes = {each.name: each for each in cluster.client.list(NODE)}
    snapshot = Cluster(now(), lease, hosts={each.name: each for each in hosts}, nodes=nodes)
    status = HostStatus(message="It has no Host yet. If that lasts, see the coordinator's log.")
    return [
        Host(metadata=Metadata(name=name), spec=spec, status=status)
        for name, spec in unlisted(snapshot).items()
    ]


def with_stale_marked_unknown(cluster: Connection, hosts: list[Host], lease: Lease) -> list[Host]:
    """Return the Hosts. If there is no coordinator, mark stale statuses as Unknown, as a coordinator would."""
    if not coordinator_problem(lease):
        return hosts
    nodes: list[Node] = []
    leases: list[Lease] = []
    # If the Nodes and Leases cannot be read, only the Hosts' own heartbeats show which hosts are silent.
    with suppress(AgentError):
        nodes = cluster.client.list(NODE)
        leases = cluster.client.list(LEASE, "kube-node-lease")
    current = now()
    silent = unheard(
        Cluster(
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
