"""Builds the coordinator's snapshot of the cluster once, with GET requests alone.

Parts that cannot be read are left out of the snapshot, and reported to the caller.
"""

import dataclasses

import msgspec

from agent.api import kinds
from agent.api.core import Lease, Node
from agent.cli.cluster.access import Connection
from agent.cli.output import now
from agent.coordinator import sources
from agent.coordinator.builder import SnapshotBuilder
from agent.rollout.cluster.snapshot import Cluster, Member

# Extra seconds for which a leader's Lease counts as renewed. Each Lease is read only once here, and this
# machine's clock may differ from the controllers'.
_CLOCK_SLACK = 50
# No command needs the coordinator's RBAC objects or history. VolumeAttachments are not needed either, because
# a forecast assumes that volumes detach at once.
_NOT_NEEDED = (sources.ROLES, sources.ROLE_BINDINGS, sources.HISTORY, sources.ATTACHMENTS)


def survey(cluster: Connection, workloads: bool = True) -> tuple[Cluster, dict[str, str]]:
    """Return the snapshot, and the reason why each missing part could not be read."""
    left_out: sources.Group = _NOT_NEEDED if workloads else _NOT_NEEDED + sources.WORKLOADS
    # The Hosts and Upgrades are essential, so a failure to read them is raised.
    hosts, upgrades = cluster.hosts(), cluster.upgrades()
    lists = sources.Lists(
        cluster.client, {sources.HOSTS: hosts, sources.UPGRADES: upgrades, **dict.fromkeys(left_out, ())}
    )
    hosted = not any(host.spec.controller for host in hosts)
    builder = SnapshotBuilder(cluster.client, lists, hosted, _CLOCK_SLACK)
    lease = lists.ask(kinds.LEASE.plural, cluster.lease) or Lease()
    snapshot = dataclasses.replace(builder.for_a_run(builder.base(lease, now())), history=None)
    if lists.items(sources.NODES) is None:
        nodes = {name: _placeholder_node(each) for name, each in snapshot.members.items() if each.needs_node}
        snapshot = dataclasses.replace(snapshot, nodes=nodes)
    return snapshot, lists.unread


def _placeholder_node(member: Member) -> Node:
    """Return a Ready stand-in for a Node that cannot be read.

    Without a Node, the rollout logic would conclude that the host has left the cluster.
    """
    ready = [{"type": "Ready", "status": "True"}]
    status = {"conditions": ready, "nodeInfo": {"kubeletVersion": member.status.version}}
    return msgspec.convert({"metadata": {"name": member.name}, "status": status}, Node)
