"""Changes to worker profiles. A kubelet's turn waits until the new profile is served, and a bad one is withdrawn.

A host that rolls back fetches the profile again. Undoing the change at its source may take a restart of every
controller, which cannot happen while that host holds its slot. So the coordinator first puts the old values
into the ConfigMap, which k0s leaves alone until its config changes. After the halt, another run restores the
config.
"""

from collections.abc import Iterator
from itertools import chain

import msgspec

from agent.api.configpatch import PROFILES, merged, parse_path, removed_fields
from agent.api.core import ConfigMap
from agent.api.kinds import CONFIG_MAP
from agent.api.meta import GROUP, Json
from agent.api.profiles import lacking
from agent.api.units import some
from agent.api.waits import Code, Wait
from agent.k0s.system import NAMESPACE, worker_config_name
from agent.rollout.cluster.snapshot import Member
from agent.rollout.cluster.writes import Note, Write, patch
from agent.rollout.executor.rollout import Rollout
from agent.rollout.intent.configs import KUBELET, maintained, profiles_in_use, served_profiles
from agent.rollout.intent.failures import release_failed

_CHECKSUM = "k0s.k0sproject.io/stack-checksum"
# This annotation holds k0s's checksum from when the old values were put back. While the two match, k0s has
# not rewritten the ConfigMap.
_WITHDRAWN = f"{GROUP}/withdrawn-at"


def profile_of(member: Member) -> str:
    return member.status.upkeep.profile if member.status.upkeep else ""


def unserved(rollout: Rollout, member: Member) -> Wait | None:
    step, name = rollout.steps.get(member.name), profile_of(member)
    wanted, version = (
        ((step and step.profiles) or {}).get(name),
        rollout.destination(member) or member.version,
    )
    if not (wanted and version):
        return None
    config = worker_config_name(name, version.minor)
    if not (fields := lacking(served_profiles(rollout.snapshot.worker_configs.get(config)), wanted)):
        return None
    remedy = (
        "k0s drops a field that it does not know, so check the spelling. Check too that the run includes every "
        f"controller, and that they run {version.minor}."
    )
    return Wait(
        Code.PROFILE, f"{NAMESPACE}/{config} does not have the new {some(fields)} yet", remedy, member.name
    )


def broken(rollout: Rollout) -> list[Member]:
    """Return the hosts that use a changed profile and whose k0s failed in this run."""
    changed = rollout.run.old_profiles
    present = (rollout.snapshot.members.get(name) for name in rollout.run.hosts if changed)
    users = (each for each in present if each and profile_of(each) in changed)
    return [each for each in users if rollout.answer(each.host) and release_failed(each.host)]


def writes(rollout: Rollout, configured: bool) -> Iterator[Write]:
    """Yield the patches that put old values into the profiles' ConfigMaps, or the new ones back after a withdrawal.

    `configured` says that k0s's own config has the run's values.
    """
    run, snapshot = rollout.run, rollout.snapshot
    if rollout.rules.repair or broken(rollout):
        for name, values in run.old_profiles.items():
            for config in profiles_in_use(name, snapshot):
                note = Note(
                    rollout.goal.name, "ProfileWithdrawn", f"{config.name} has its old values again", True
                )
                yield from _give(config, values, _checksum(config), note)
    elif configured:
        for name, values in rollout.profiles.items():
            for config in profiles_in_use(name, snapshot):
                if config.metadata.annotations.get(_WITHDRAWN) == _checksum(config):
                    yield from _give(config, values, None, None)
    elif rollout.profiles and run.ready and not (run.halt or rollout.pause):
        yield from _for_older_minors(rollout)


def _for_older_minors(rollout: Rollout) -> Iterator[Write]:
    """Yield the patches that serve the new values to workers that go back to a minor which no controller runs.

    Those workers must go back before the controllers, and until then k0s does not write their ConfigMap.
    """
    snapshot = rollout.snapshot
    workers = [each for each in rollout.pending if not each.controller and rollout.goes_back(each)]
    for name, values in rollout.profiles.items():
        versions = {rollout.destination(each) for each in workers if profile_of(each) == name}
        needed = {worker_config_name(name, version.minor) for version in versions if version}
        for key in sorted(needed - {each.name for each in maintained(name, snapshot)}):
            if config := snapshot.worker_configs.get(key):
                yield from _give(config, values, None, None)


def _checksum(config: ConfigMap) -> str:
    return config.metadata.annotations.get(_CHECKSUM, "none")


def _give(config: ConfigMap, values: Json, mark: str | None, note: Note | None) -> Iterator[Write]:
    if lacking(served_profiles(config), values):
        data = {KUBELET: msgspec.json.encode(merged(served_profiles(config), values)).decode()}
        yield patch(CONFIG_MAP, config, {"metadata": {"annotations": {_WITHDRAWN: mark}}, "data": data}, note)


def may_go_back(rollout: Rollout) -> set[str]:
    """Return the failed hosts that may go on with their rollback, because the old profile values are served
    again.
    """
    waiting = {each.name for each in broken(rollout)}
    return set() if waiting and any(writes(rollout, False)) else waiting


def still_in_use(rollout: Rollout) -> Iterator[str]:
    """Yield a fault for each profile that the run would remove while a host uses it.

    A k0s whose worker profile is gone cannot start again.
    """
    config, undo = rollout.spec.config, rollout.run.config_undo
    if undo:
        fields = map(parse_path, chain(undo.cluster_config, *undo.files.values()))
        # k0s serves a default profile whether or not the config has one.
        gone = set(fields) - {(*PROFILES, "default")}
    else:
        gone = set(removed_fields(config.change)) if config else set()
    for name in sorted(field[-1] for field in gone if field[:-1] == PROFILES):
        if users := [each.name for each in rollout.snapshot.members.values() if profile_of(each) == name]:
            yield (
                f"The worker profile {name} cannot be removed while {some(users)} uses it. Give each such host "
                f"another profile, or remove single values, as in workerProfiles.{name}.values.maxPods."
            )


def left_out(rollout: Rollout) -> Iterator[str]:
    ours = {each.name for each in rollout.members}
    others = (
        each for each in rollout.snapshot.members.values() if rollout.profiles and each.name not in ours
    )
    if users := [each.name for each in others if profile_of(each) in rollout.profiles]:
        yield f"{some(users)}: not in this run, so the changed worker profile has no effect there until k0s restarts."
