"""One Host for every machine, and for each Node the rights to its own Host and no other."""

import re
from collections.abc import Iterator

from agent.api.host import HostSpec, HostStatus
from agent.api.kinds import HOST, ROLE, ROLE_BINDING
from agent.api.meta import GROUP, MANAGED_BY, NAMESPACE, Json, to_json
from agent.rollout.cluster.selection import names_of
from agent.rollout.cluster.snapshot import Snapshot
from agent.rollout.cluster.writes import Write, create, delete

_RBAC = "rbac.authorization.k8s.io"
_ROLE_PREFIX = "host:"
_OBJECT_NAME = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")


def strangers(snapshot: Snapshot) -> list[str]:
    """Controllers that k0s or etcd knows of, and for which no agent has registered."""
    registered = [member for member in snapshot.controllers if member.status.agent]
    seen = {name.lower() for name in snapshot.live_controllers}
    known: set[str] = set()
    for member in registered:
        known |= names_of(member)
        if etcd := member.status.etcd:
            known.add(etcd.member.lower())
            seen |= {name.lower() for name in etcd.members if name}
    return sorted(seen - known)


def _wanted(snapshot: Snapshot) -> dict[str, bool]:
    """The machines that need a Host, and whether each is known to be a controller."""
    wanted = {name: True for name in strangers(snapshot) if _OBJECT_NAME.fullmatch(name)}
    wanted |= {slot.host: not slot.has_node for slot in snapshot.ledger.slots}
    return wanted | {name: False for name in snapshot.nodes if name not in snapshot.left_out}


def unlisted(snapshot: Snapshot) -> dict[str, HostSpec]:
    """The machines that lack a Host, and the spec that each would get."""
    return {
        name: HostSpec(controller=controller)
        for name, controller in _wanted(snapshot).items()
        if name not in snapshot.hosts
    }


def missing_hosts(snapshot: Snapshot) -> Iterator[Write]:
    for name, spec in unlisted(snapshot).items():
        yield create(HOST, NAMESPACE, name, {"spec": to_json(spec)})


def stale_hosts(snapshot: Snapshot) -> Iterator[Write]:
    wanted = _wanted(snapshot)
    for name, host in snapshot.hosts.items():
        # A stopped controller and a removed one look alike, so only a person deletes one that registered.
        registered = host.spec.controller and (host.status.agent or MANAGED_BY not in host.metadata.labels)
        if name not in wanted and not registered and not host.metadata.deletion_timestamp:
            yield delete(HOST, host)


def no_agent_status() -> Json:
    return {
        "status": to_json(HostStatus(message="No agent has reported. Install and start k0s-agent there."))
    }


def rights_writes(snapshot: Snapshot) -> Iterator[Write]:
    # A controller's agent uses the admin kubeconfig, so its kubelet must not be able to speak for it.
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
