"""Keeps one Host for every machine, and limits how far the status that a host writes there is believed.

RBAC gives each worker access to its own Host only. A worker's status is cut down to what cannot harm other hosts,
and any status that is too old to be trusted is marked as Unknown.
"""

import re
from collections.abc import Iterator
from datetime import datetime, timedelta
from enum import Enum
from itertools import takewhile
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from agent.api.formats import LONGEST_HOURS
from agent.api.host import HEARTBEAT, Host, HostSpec, HostStatus, as_unknown
from agent.api.kinds import HOST, ROLE, ROLE_BINDING
from agent.api.meta import GROUP, MANAGED_BY, NAMESPACE, Json, replacing_patch, to_json
from agent.api.units import spoken
from agent.api.waits import Code, Wait
from agent.rollout.cluster.selection import names_of
from agent.rollout.cluster.snapshot import Cluster, Member
from agent.rollout.cluster.writes import Write, create, delete, patch

_RBAC = "rbac.authorization.k8s.io"
_ROLE_PREFIX = "host:"
_OBJECT_NAME = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")
# A worker's text is quoted in the Upgrade's status and on the Lease, which must still fit in the datastore.
LONGEST_TEXT = 2000
MOST_ENTRIES = 128
# The id of a host's next slot is derived from `status.journal`, and must fit the nine digits of a Node's mark.
HIGHEST_ID = 100_000_000
# The wait codes that a host may report, which `Code` lists first. A worker must not use the codes of a run,
# because they affect whether the run counts as Stalled.
_HOST_CODES = frozenset(takewhile(lambda code: code is not Code.OTHER_RUN, Code))
_CLOCK_SKEW = timedelta(minutes=5)
_LONGEST_WAIT = timedelta(hours=LONGEST_HOURS)
# A host counts as silent once it has missed two heartbeats, with a minute to spare.
SILENT_AFTER = timedelta(seconds=2 * HEARTBEAT + 60)
# When the kubelet or k0s stops, a live agent stops reporting `healthy` within this time.
CONTRADICTED_AFTER = timedelta(seconds=45)


def strangers(snapshot: Cluster) -> list[str]:
    """Return the names of controllers that k0s or etcd knows of, but for which no agent has registered."""
    registered = [member for member in snapshot.controllers if member.status.agent]
    seen = {name.lower() for name in snapshot.live_controllers}
    known: set[str] = set()
    for member in registered:
        known |= names_of(member)
        if etcd := member.status.etcd:
            known.add(etcd.member.lower())
            seen |= {name.lower() for name in etcd.members if name}
    return sorted(seen - known)


def _machines_needing_host(snapshot: Cluster) -> dict[str, bool]:
    """Return the machines that need a Host, each mapped to whether it is known to be a controller."""
    wanted = {name: True for name in strangers(snapshot) if _OBJECT_NAME.fullmatch(name)}
    wanted |= {slot.host: not slot.has_node for slot in snapshot.ledger.slots}
    return wanted | {name: False for name in snapshot.nodes if name not in snapshot.left_out}


def unlisted(snapshot: Cluster) -> dict[str, HostSpec]:
    """Return the machines that have no Host yet, each with the spec that its Host would get."""
    return {
        name: HostSpec(controller=controller)
        for name, controller in _machines_needing_host(snapshot).items()
        if name not in snapshot.hosts
    }


def missing_hosts(snapshot: Cluster) -> Iterator[Write]:
    for name, spec in unlisted(snapshot).items():
        yield create(HOST, NAMESPACE, name, {"spec": to_json(spec)})


def stale_hosts(snapshot: Cluster) -> Iterator[Write]:
    """Yield the deletion of each Host whose machine has left the cluster."""
    wanted = _machines_needing_host(snapshot)
    for name, host in snapshot.hosts.items():
        if name in wanted or host.metadata.deletion_timestamp:
            continue
        # A stopped controller has no Node or live Lease either, so only etcd can show that one was removed.
        registered = host.spec.controller and (host.status.agent or MANAGED_BY not in host.metadata.labels)
        if not registered or _has_left_etcd(Member(host, None), snapshot):
            yield delete(HOST, host)


def _has_left_etcd(controller: Member, snapshot: Cluster) -> bool:
    """Whether the controller runs no k0s, and every healthy controller lists etcd's members without it."""
    status = controller.status
    if status.agent is None or status.version or status.phase.in_flight:
        return False
    lists = [
        each.status.etcd.members for each in snapshot.controllers if each.status.healthy and each.status.etcd
    ]
    names = names_of(controller) | ({status.etcd.member.lower()} if status.etcd else set())
    present = {name.lower() for listed in (*lists, snapshot.live_controllers) for name in listed}
    return bool(lists) and names.isdisjoint(present)


def no_agent_status() -> Json:
    return {
        "status": to_json(HostStatus(message="No agent has reported. Install and start k0s-agent there."))
    }


def rights_writes(snapshot: Cluster) -> Iterator[Write]:
    """Yield the writes that give each worker a Role and a RoleBinding for its Host, and delete the unused ones."""
    # Controllers get no Role. Their agents use the admin kubeconfig, and their kubelets must not be able to
    # write their Host's status.
    workers = {f"{NAMESPACE}/{_ROLE_PREFIX}{each.name}": each.name for each in snapshot.workers if each.node}
    for key, name in workers.items():
        role = _ROLE_PREFIX + name
        if key not in snapshot.roles:
            rules = [
                {"apiGroups": [GROUP], "resources": [resource], "resourceNames": [name], "verbs": verbs}
                for resource, verbs in (("hosts", ["get", "list", "watch"]), ("hosts/status", ["patch"]))
            ]
            yield create(ROLE, NAMESPACE, role, {"rules": rules})
        if key not in snapshot.role_bindings:
            yield create(ROLE_BINDING, NAMESPACE, role, binding(role, "User", f"system:node:{name}"))
    for kind, held in ((ROLE_BINDING, snapshot.role_bindings), (ROLE, snapshot.roles)):
        for key, seen in held.items():
            if key.startswith(f"{NAMESPACE}/{_ROLE_PREFIX}") and key not in workers:
                yield delete(kind, seen)


def binding(role: str, kind: str, *subjects: str) -> Json:
    return {
        "roleRef": {"apiGroup": _RBAC, "kind": "Role", "name": role},
        "subjects": [{"apiGroup": _RBAC, "kind": kind, "name": name} for name in subjects],
    }


def bounded(host: Host, now: datetime) -> Host:
    """Return the Host with its status cut to safe sizes and plausible values.

    A controller's Host is returned unchanged, because its agent has admin rights anyway.
    """
    if host.spec.controller:
        return host
    # Only controllers report `pins` and `image_list`.
    status: HostStatus = _cut(replace(host.status, pins={}, image_list=None))
    wait = status.wait and _plausible(status.wait, now)
    return replace(host, status=replace(status, wait=wait, journal=min(status.journal, HIGHEST_ID)))


def _cut(value: Any) -> Any:
    """Shorten every string and tuple in the value, and replace unprintable characters with spaces."""
    if isinstance(value, msgspec.Struct):
        return replace(value, **{name: _cut(item) for name, item in asdict(value).items()})
    if isinstance(value, tuple):
        return tuple(map(_cut, value[:MOST_ENTRIES]))
    if isinstance(value, str) and not isinstance(value, Enum):
        text = value[:LONGEST_TEXT]
        return text if text.isprintable() else "".join(each if each.isprintable() else " " for each in text)
    return value


def _plausible(wait: Wait, now: datetime) -> Wait:
    """Return the wait with a code that a host may use, and without times that cannot be true.

    The coordinator then fills in the missing times from its own clock.
    """

    def within(moment: datetime | None, ahead: timedelta) -> datetime | None:
        return moment if moment and moment.tzinfo and now - _LONGEST_WAIT <= moment <= now + ahead else None

    return replace(
        wait,
        code=wait.code if wait.code in _HOST_CODES else Code.HOST_UNHEALTHY,
        since=within(wait.since, _CLOCK_SKEW),
        deadline=within(wait.deadline, _LONGEST_WAIT),
    )


def last_heard(host: Host, before: Host | None, heard: datetime | None, now: datetime) -> datetime:
    """Return when the Host's status was last written, by our own clock if we saw it change.

    The host's clock may be wrong. `before` is the previous read of the Host, and `heard` is what this function
    returned for that read.
    """
    if before and heard:
        return heard if before.status == host.status else now
    seen = host.status.seen
    return min(seen, now) if seen and seen.tzinfo else now


def unheard(snapshot: Cluster) -> dict[str, HostStatus]:
    """Return the Unknown status to store for each host whose own status can no longer be trusted, by host name."""
    causes = ((member, _reason_to_distrust(member, snapshot)) for member in snapshot.members.values())
    return {each.name: as_unknown(each.status, cause, snapshot.stamp) for each, cause in causes if cause}


def silence_writes(snapshot: Cluster) -> Iterator[Write]:
    """Yield the writes that mark silent hosts as Unknown.

    An agent that is alive after all sees the write, and restores its own status at once.
    """
    for name, status in unheard(snapshot).items():
        host = snapshot.hosts[name]
        change = replacing_patch(to_json(host.status), to_json(status))
        yield patch(HOST, host, {"status": change}, subresource="status")


def _reason_to_distrust(member: Member, snapshot: Cluster) -> str | None:
    """Return why the host's status can no longer be trusted, or None if it still can."""
    status = member.status
    heard = snapshot.heard.get(member.name) or status.seen
    if status.agent is None or status.unknown or heard is None or heard.tzinfo is None:
        return None
    age = snapshot.now - heard
    if age >= SILENT_AFTER:
        return f"its agent has not reported for over {spoken(SILENT_AFTER.total_seconds())}"
    return _contradiction(member, snapshot) if status.healthy and age >= CONTRADICTED_AFTER else None


def _contradiction(member: Member, snapshot: Cluster) -> str | None:
    """Return what Kubernetes shows against a host that last reported itself healthy, or None."""
    if member.node and member.node.unreachable:
        return "its kubelet has stopped reporting, and its agent is silent"
    leases = snapshot.controller_leases
    own = names_of(member) & leases.keys() if member.renews_leases else set()
    if own and not any(leases[name] for name in own):
        return "its k0s has stopped renewing its Lease, and its agent is silent"
    return None
