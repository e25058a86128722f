"""Keeps worker config available while minors are mixed, for k0s releases in which only the leader writes it.

Such a leader writes its own minor's ConfigMaps and prunes all others. A kubelet of either minor may therefore
find none and never start, going forward or going back. So for that time the coordinator keeps a copy of each
profile's config, recreates whatever is missing, and grants kubelets the right to read it. It never changes an
object that k0s wrote, and removes its own once k0s's are enough.
"""

from collections.abc import Iterator

from agent.api.core import ConfigMap
from agent.api.kinds import CONFIG_MAP, ROLE, ROLE_BINDING
from agent.k0s.system import NAMESPACE, STACK_LABEL, worker_config_name, writes_config_without_leading
from agent.k0s.version import Minor, Version
from agent.rollout.cluster.inventory import binding
from agent.rollout.cluster.snapshot import Cluster
from agent.rollout.cluster.writes import OURS, Write, create, delete, patch

COMPONENT_LABEL = {"app.kubernetes.io/component": "worker-config"}
ROLE_NAME = "k0s-agent:worker-config"
_ROLE_KEY = f"{NAMESPACE}/{ROLE_NAME}"
_PROFILE_LABEL = "k0s.k0sproject.io/worker-profile"
_KEPT = "k0s-agent-kept-"


def bridge_writes(snapshot: Cluster, target: Version | None) -> Iterator[Write]:
    """Yield the writes that keep a worker ConfigMap available for each minor in use, or remove the copies afterwards.

    Some k0s releases delete the ConfigMaps of other minors, and a kubelet cannot start without its own. `target` is
    the version that a run is moving to, if any.
    """
    versions = {each for each in (target, *(member.version for member in snapshot.controllers)) if each}
    minors = {version.minor for version in versions}
    minors |= {member.kubelet for member in snapshot.members.values() if member.kubelet}
    built = _ROLE_KEY in snapshot.roles
    if len(minors) > 1 and (built or not all(map(writes_config_without_leading, versions))):
        yield from _keep_configs_available(snapshot, minors)
    elif built and snapshot.ledger.slots:
        # The host in the slot may yet go back to the minor that it has just left.
        yield from _keep_configs_available(snapshot, minors | _kept_minors(snapshot))
    elif len(minors) == 1 and all(member.version for member in snapshot.controllers):
        yield from _clean_up(snapshot, minors.pop())


def _minor_of(config: ConfigMap) -> Minor | None:
    return Minor.of(config.name.rpartition("-")[2])


def _is_ours(config: ConfigMap) -> bool:
    # k0s prunes only what carries its stack label, and puts that on whatever it takes over.
    return OURS.items() <= config.metadata.labels.items() and STACK_LABEL not in config.metadata.labels


def _kept_minors(snapshot: Cluster) -> set[Minor]:
    """Return the minors for which the coordinator holds a spare copy of a worker ConfigMap."""
    kept = (config for name, config in snapshot.worker_configs.items() if name.startswith(_KEPT))
    return {minor for config in kept if (minor := _minor_of(config))}


def _keep_configs_available(snapshot: Cluster, minors: set[Minor]) -> Iterator[Write]:
    """Yield the writes that give each worker profile a ConfigMap for each of these minors, which kubelets may read.

    A missing one is made from the best available copy. One that k0s wrote gets a spare, in case k0s deletes it.
    """
    configs = snapshot.worker_configs
    sources: dict[str, dict[Minor, ConfigMap]] = {}
    # Sort the ConfigMaps that k0s wrote last, so that they win over our copies.
    for config in sorted(configs.values(), key=lambda each: not _is_ours(each)):
        profile, minor = config.metadata.labels.get(_PROFILE_LABEL), _minor_of(config)
        if profile and minor:
            sources.setdefault(profile, {})[minor] = config
    names = sorted(worker_config_name(profile, minor) for profile in sources for minor in minors)
    yield from _grant(snapshot, names) if names else ()
    for profile, by_minor in sources.items():
        labels = {**OURS, **COMPONENT_LABEL, _PROFILE_LABEL: profile}
        for minor in sorted(minors):
            # A kubelet can read an older minor's config, but might not understand a newer one's.
            source = by_minor[max((each for each in by_minor if each <= minor), default=min(by_minor))]
            name = worker_config_name(profile, minor)
            kept = configs.get(_KEPT + name)
            if name not in configs:
                yield create(CONFIG_MAP, NAMESPACE, name, {"data": source.data}, labels)
            elif kept is None and not _is_ours(configs[name]):
                yield create(CONFIG_MAP, NAMESPACE, _KEPT + name, {"data": source.data}, labels)
            elif kept is not None and kept.data != source.data and not _is_ours(source):
                yield patch(CONFIG_MAP, kept, {"data": dict.fromkeys(kept.data) | source.data})


def _grant(snapshot: Cluster, names: list[str]) -> Iterator[Write]:
    """Yield the writes for a Role and RoleBinding that let kubelets read the named ConfigMaps."""
    rule = {
        "apiGroups": [""],
        "resources": ["configmaps"],
        "resourceNames": names,
        "verbs": ["get", "list", "watch"],
    }
    role = snapshot.roles.get(_ROLE_KEY)
    if role is None:
        yield create(ROLE, NAMESPACE, ROLE_NAME, {"rules": [rule]})
    elif role.rules != (rule,):
        yield patch(ROLE, role, {"rules": [rule]})
    if _ROLE_KEY not in snapshot.role_bindings:
        subjects = binding(ROLE_NAME, "Group", "system:bootstrappers", "system:nodes")
        yield create(ROLE_BINDING, NAMESPACE, ROLE_NAME, subjects)


def _clean_up(snapshot: Cluster, minor: Minor) -> Iterator[Write]:
    """Yield the deletion of our copies of worker ConfigMaps and their RBAC, once k0s has written those of `minor`."""
    configs = snapshot.worker_configs
    in_use = configs.get(worker_config_name("default", minor))
    if in_use is None or _is_ours(in_use):
        # No leader of this minor has written its config yet, nor the Role that goes with it.
        return
    yield from (delete(CONFIG_MAP, config) for config in configs.values() if _is_ours(config))
    for kind, held in ((ROLE_BINDING, snapshot.role_bindings), (ROLE, snapshot.roles)):
        if _ROLE_KEY in held:
            yield delete(kind, held[_ROLE_KEY])
