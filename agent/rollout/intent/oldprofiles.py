"""The worker profiles that the cluster serves, and the record from which a change to them is taken back."""

import msgspec

from agent.api.core import ConfigMap
from agent.api.meta import Json
from agent.api.profiles import profiles_in, undoing
from agent.api.run import Run
from agent.api.upgrade import UpgradeSpec
from agent.k0s.version import Minor, Version
from agent.k0s.workerconfig import config_map_name
from agent.rollout.cluster.snapshot import Snapshot

KUBELET = "kubeletConfiguration"


def served(config: ConfigMap | None) -> Json:
    try:
        return msgspec.json.decode(config.data.get(KUBELET, "{}") if config else "{}", type=Json)
    except (msgspec.DecodeError, RecursionError):
        return {}


def maintained(profile: str, snapshot: Snapshot) -> list[ConfigMap]:
    """The profile's ConfigMaps that a controller still writes, oldest minor first."""
    minors = {snapshot.hosted, *(each.version and each.version.minor for each in snapshot.controllers)}
    return _of_minors(profile, minors, snapshot)


def in_use(profile: str, snapshot: Snapshot) -> list[ConfigMap]:
    """Return the profile's ConfigMaps for every minor that a kubelet reads now, or would after a rollback."""
    members = snapshot.members.values()
    kept = (Version.of(k.version) for each in members for k in (each.status.kept, each.status.also_kept) if k)
    versions = filter(None, (*kept, *(each.version for each in members)))
    minors = {snapshot.hosted, *(each.kubelet for each in members), *(each.minor for each in versions)}
    return _of_minors(profile, minors, snapshot)


def _of_minors(profile: str, minors: set[Minor | None], snapshot: Snapshot) -> list[ConfigMap]:
    names = (config_map_name(profile, minor) for minor in sorted(filter(None, minors)))
    return [snapshot.worker_configs[name] for name in names if name in snapshot.worker_configs]


def old_profiles(spec: UpgradeSpec, last: Run | None, snapshot: Snapshot) -> Json:
    """Return the present values of the profile fields that the spec sets, so that the change can be undone.

    If the last run did not complete, its changes are unproven, so the old values that it recorded take
    precedence.
    """
    earlier = last.old_profiles if last and last.result != "Complete" else {}
    return {
        name: undoing(served(configs[0]), values) | earlier.get(name, {})
        for name, values in profiles_in(spec.config.change if spec.config else None).items()
        if (configs := maintained(name, snapshot))
    }
