"""Keeps one Host for every machine, and the RBAC that gives each worker access to its own Host only."""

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


def _wanted(snapshot: Snapshot) -> dict[str, bool]:
    """Return the machines that need a Host, each mapped to whether it is known to be a controller."""
    wanted = {name: True for name in strangers(snapshot) if _OBJECT_NAME.fullmatch(name)}
    wanted |= {slot.host: not slot.has_node for slot in snapshot.ledger.slots}
    return wanted | {name: False for name in snapshot.nodes if name not in snapshot.left_out}


def unlisted(snapshot: Snapshot) -> dict[str, HostSpec]:
    """Return the machines that have no Host yet, each with the spec that its Host would get."""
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
        # A stopped controller looks the same as a removed one, so once a controller has registered, its Host
        # is left for a person to delete.
        registered = host.spec.controller and (host.status.agent or MANAGED_BY not in host.metadata.labels)
        if name not in wanted and not registered and not host.metadata.deletion_timestamp:
            yield delete(HOST, host)


def no_agent_status() -> Json:
    return {
        "status": to_json(HostStatus(message="No agent has reported. Install and start k0s-agent there."))
    }


def rights_writes(snapshot: Snapshot) -> Iterator[Write]:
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
