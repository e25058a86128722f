"""Finds the hosts whose status is too old to be trusted, and marks them as Unknown."""

from collections.abc import Iterator
from datetime import datetime, timedelta

from agent.api.host import HEARTBEAT, Host, HostStatus, as_unknown
from agent.api.kinds import HOST
from agent.api.meta import replacing_patch, to_json
from agent.api.units import spoken
from agent.rollout.cluster.selection import names_of
from agent.rollout.cluster.snapshot import Member, Snapshot
from agent.rollout.cluster.writes import Write, patch

# A host counts as silent once it has missed two heartbeats, with a minute to spare.
SILENT_AFTER = timedelta(seconds=2 * HEARTBEAT + 60)
# When the kubelet or k0s stops, a live agent stops reporting `healthy` within this time.
CONTRADICTED_AFTER = timedelta(seconds=45)


def last_heard(host: Host, before: Host | None, heard: datetime | None, now: datetime) -> datetime:
    """Return when the Host's status was last written, by the reader's clock if the reader saw it change.

    `before` is the previous read of the Host, and `heard` is what this function returned for that read.
    """
    if before and heard:
        return heard if before.status == host.status else now
    seen = host.status.seen
    return min(seen, now) if seen and seen.tzinfo else now


def unheard(snapshot: Snapshot) -> dict[str, HostStatus]:
    """Return the Unknown status to store for each host whose own status can no longer be trusted, by host name."""
    causes = ((member, _cause(member, snapshot)) for member in snapshot.members.values())
    return {each.name: as_unknown(each.status, cause, snapshot.stamp) for each, cause in causes if cause}


def silence_writes(snapshot: Snapshot) -> Iterator[Write]:
    """Yield the writes that mark silent hosts as Unknown.

    An agent that is alive after all sees the write, and restores its own status at once.
    """
    for name, status in unheard(snapshot).items():
        host = snapshot.hosts[name]
        change = replacing_patch(to_json(host.status), to_json(status))
        yield patch(HOST, host, {"status": change}, subresource="status")


def _cause(member: Member, snapshot: Snapshot) -> str:
    """Return why the host's status can no longer be trusted, or an empty string if it still can."""
    status = member.status
    heard = snapshot.heard.get(member.name) or status.seen
    if status.agent is None or status.unknown or heard is None or heard.tzinfo is None:
        return ""
    age = snapshot.now - heard
    if age >= SILENT_AFTER:
        return f"its agent has not reported for over {spoken(SILENT_AFTER.total_seconds())}"
    if not status.healthy or age < CONTRADICTED_AFTER:
        return ""
    if member.node and member.node.unreachable:
        return "its kubelet has stopped reporting, and its agent is silent"
    if member.controller and snapshot.controller_leases:
        renewed = [
            snapshot.controller_leases[each] for each in names_of(member) & {*snapshot.controller_leases}
        ]
        if renewed and not any(renewed):
            return "its k0s has stopped renewing its Lease, and its agent is silent"
    return ""
