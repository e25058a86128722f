"""Hosts whose last word is too old to be believed."""

from collections.abc import Iterator
from datetime import datetime, timedelta

from agent.api.host import HEARTBEAT, Host, HostStatus, as_unknown
from agent.api.kinds import HOST
from agent.api.meta import replacing_patch, to_json
from agent.api.units import spoken
from agent.rollout.cluster.selection import names_of
from agent.rollout.cluster.snapshot import Member, Snapshot
from agent.rollout.cluster.writes import Write, patch

# Two heartbeats are missed.
SILENT_AFTER = timedelta(seconds=2 * HEARTBEAT + 60)
# A live agent corrects its claim of health within this time, when its kubelet or its k0s stops.
CONTRADICTED_AFTER = timedelta(seconds=45)


def last_heard(host: Host, before: Host | None, heard: datetime | None, now: datetime) -> datetime:
    """When its status was written, by the reader's clock if it saw the change. `heard` is the same of `before`."""
    if before and heard:
        return heard if before.status == host.status else now
    seen = host.status.seen
    return min(seen, now) if seen and seen.tzinfo else now


def unheard(snapshot: Snapshot) -> dict[str, HostStatus]:
    """By name, what to store in place of each status that can no longer be believed."""
    causes = ((member, _cause(member, snapshot)) for member in snapshot.members.values())
    return {each.name: as_unknown(each.status, cause, snapshot.stamp) for each, cause in causes if cause}


def silence_writes(snapshot: Snapshot) -> Iterator[Write]:
    """An agent that is alive after all sees this, and writes its own status again at once."""
    for name, status in unheard(snapshot).items():
        host = snapshot.hosts[name]
        change = replacing_patch(to_json(host.status), to_json(status))
        yield patch(HOST, host, {"status": change}, subresource="status")


def _cause(member: Member, snapshot: Snapshot) -> str:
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
