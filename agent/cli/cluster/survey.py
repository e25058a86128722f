"""Reads the coordinator's snapshot once, with GETs alone. What may not be read is left out, and named."""

import dataclasses

import msgspec

from agent.api import kinds
from agent.api.core import Lease, Node
from agent.cli.cluster.access import Cluster
from agent.cli.output import now
from agent.coordinator import sources
from agent.coordinator.builder import SnapshotBuilder
from agent.rollout.cluster.snapshot import Member, Snapshot

# A Lease is seen only once here, and this machine's clock may differ from the controllers'.
_CLOCK_SLACK = 50
# No command depends on the coordinator's own records and rights. A forecast takes volumes to detach at once.
_NOT_NEEDED = (sources.ROLES, sources.ROLE_BINDINGS, sources.HISTORY, sources.ATTACHMENTS)


def survey(cluster: Cluster, workloads: bool = True) -> tuple[Snapshot, dict[str, str]]:
    """The snapshot, and why each part of it that is missing could not be read."""
    left_out: sources.Group = _NOT_NEEDED if workloads else _NOT_NEEDED + sources.WORKLOADS
    # Nothing can be said without the Hosts and the Upgrades, so a failure to read them is raised.
    hosts, upgrades = cluster.hosts(), cluster.upgrades()
    lists = sources.Lists(
        cluster.client, {sources.HOSTS: hosts, sources.UPGRADES: upgrades, **dict.fromkeys(left_out, ())}
    )
    hosted = not any(host.spec.controller for host in hosts)
    builder = SnapshotBuilder(cluster.client, lists, hosted, _CLOCK_SLACK)
    lease = lists.ask(kinds.LEASE.plural, cluster.lease) or Lease()
    snapshot = dataclasses.replace(builder.for_a_run(builder.base(lease, now())), history=None)
    if lists.items(sources.NODES) is None:
        nodes = {name: _sound_node(each) for name, each in snapshot.members.items() if each.needs_node}
        snapshot = dataclasses.replace(snapshot, nodes=nodes)
    return snapshot, lists.unread


def _sound_node(member: Member) -> Node:
    """In place of a Node that may not be read. With none, the decision would take the host to have left."""
    ready = [{"type": "Ready", "status": "True"}]
    status = {"conditions": ready, "nodeInfo": {"kubeletVersion": member.status.version}}
    return msgspec.convert({"metadata": {"name": member.name}, "status": status}, Node)
