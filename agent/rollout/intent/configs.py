"""How the cluster's config and worker profiles compare with an Upgrade's, and what a rollback would take back."""

from collections.abc import Collection, Iterator

import msgspec
from msgspec.structs import replace

from agent.api.configpatch import REMOVED, Edit, edits, path_of, same
from agent.api.core import ConfigMap, Untyped
from agent.api.host import ConfigStatus
from agent.api.meta import GROUP, Data, Json, digest
from agent.api.profiles import profiles_in, undoing
from agent.api.run import ConfigSeries, ConfigUndo, Plan, Run, RunPhase
from agent.api.units import some
from agent.api.upgrade import UpgradeSpec
from agent.k0s.readers import for_cluster_config, worker_entries
from agent.k0s.system import worker_config_name
from agent.k0s.version import Minor, Version
from agent.k0s.workerconfig import DERIVED, derived, values_in
from agent.rollout.cluster.snapshot import Cluster, Member
from agent.rollout.intent.goal import Goal

# The values that an Upgrade has replaced in the ClusterConfig are kept in an annotation of that object. They are
# written in the same patch as the change, and only those who may read the ClusterConfig can read them.
RECORD_PREFIX = f"config.{GROUP}/"


class ConfigRecord(Data):
    """What one Upgrade has changed in the ClusterConfig, and how to undo that."""

    series: str = ""
    # The change that puts the old values back.
    undo: Json = {}
    # The run that last wrote the ClusterConfig, and the generation that it wrote over.
    run: str = ""
    generation: int = 0
    # By path, the defaults that the API server filled in for fields that a run had removed.
    defaults: Json = {}

    def outstanding(self, current: Untyped, change: Json) -> list[Edit]:
        """Return the edits that the change would still make.

        A removed field that has its default value counts as removed.
        """
        found = edits(current.spec, change)
        return [
            e for e in found if not (e.after is None and same(e.before, self.defaults.get(path_of(e.field))))
        ]


def config_record_of(upgrade: str, config: Untyped | None) -> ConfigRecord:
    """Return what this Upgrade has changed in the ClusterConfig, from its annotation. Empty if none is readable."""
    text = config.metadata.annotations.get(RECORD_PREFIX + upgrade, "{}") if config else "{}"
    try:
        return msgspec.json.decode(text, type=ConfigRecord)
    except (msgspec.DecodeError, RecursionError):
        return ConfigRecord()


def _is_dynamic(snapshot: Cluster) -> bool:
    """Whether k0s reads its cluster-wide config from the ClusterConfig object, and not only from k0s.yaml."""
    machines = (member.status.machine for member in snapshot.controllers)
    return bool(snapshot.hosted) or any(machine and machine.dynamic_config for machine in machines)


def needs_cluster_config(snapshot: Cluster) -> bool:
    """Whether the ClusterConfig must be read even while no run is under way."""
    return any(each.spec.config for each in snapshot.upgrades.values()) and _is_dynamic(snapshot)


def dynamic_part(change: Json, snapshot: Cluster) -> Json:
    """Return the part of the change that goes into the ClusterConfig. It is empty under static config."""
    return for_cluster_config(change) if _is_dynamic(snapshot) else {}


def unmet_in_cluster_config(upgrade: str, change: Json, snapshot: Cluster) -> tuple[str, ...]:
    """The paths of the ClusterConfig's fields that are not as the change asks."""
    if (current := snapshot.cluster_config) is None:
        return ()
    found = config_record_of(upgrade, current).outstanding(current, dynamic_part(change, snapshot))
    return tuple(path_of(each.field) for each in found)


def cluster_config_undo(upgrade: str, series: ConfigSeries | None, snapshot: Cluster) -> Json:
    """Return the change that restores the ClusterConfig to before this series of config runs. {} if none is saved."""
    record = config_record_of(upgrade, snapshot.cluster_config)
    return record.undo if series and record.series == series.id else {}


def open_series(last: Run | None) -> ConfigSeries | None:
    """Return the group of config runs that a rollback would undo after the run `last`.

    A series is one change of `spec.config` with its retries. None if there is none, or it has been rolled back.
    """
    if last is None or last.config_series is None:
        return None
    if last.phase is not RunPhase.COMPLETE:
        return last.config_series
    if last.config_undo:
        return None
    return replace(last.config_series, completed=True) if last.work.config else last.config_series


def series_for(goal: Goal, plan: Plan, last: Run | None, snapshot: Cluster) -> ConfigSeries | None:
    """Return the group of config runs that a new run joins, with the old worker profile values that it must save.

    A rollback undoes such a series as a whole. An edit after a Complete run begins a new series, and every other
    run continues the present one.
    """
    series = open_series(last)
    if not plan.work.config:
        return series
    if goal.spec.config is None:
        return None
    if series is None or last is None or (series.completed and last.inputs != goal.inputs):
        series = ConfigSeries(digest(goal.upgrade.metadata.uid, last.id if last else 0, snapshot.stamp))
    old, wanted = dict(series.old_profiles), profiles_in(goal.spec.config.change)
    for name, values in plan.old_profiles.items():
        new = wanted.get(name, {})
        altered = {
            key: was for key, was in values.items() if key == DERIVED or not same(was, new.get(key, was))
        }
        if altered:
            old[name] = _merge_old_values(altered, old.get(name, {}))
    return replace(series, old_profiles=old)


def undo_for(goal: Goal, snapshot: Cluster) -> ConfigUndo | None:
    """What `agentctl rollback --all` would put back. None if the Upgrade has left no change to undo."""
    last = goal.last_run
    if last is None or (series := open_series(last)) is None:
        return None
    reports = ((each, _config_report(each, goal.name)) for each in snapshot.controllers)
    files = {each.name: said.changed for each, said in reports if said and said.series == series.id}
    undo = ConfigUndo(
        files={name: fields for name, fields in files.items() if fields},
        cluster_config=unmet_in_cluster_config(
            goal.name, cluster_config_undo(goal.name, series, snapshot), snapshot
        ),
    )
    # A rollback that did not finish may have restored the config, and not yet the kubelets.
    return undo if undo != ConfigUndo() or last.config_undo else None


def _config_report(member: Member, upgrade: str) -> ConfigStatus | None:
    return next((each for each in member.status.configs if each.upgrade == upgrade), None)


def described(undo: ConfigUndo) -> Iterator[str]:
    """Describe which fields the undo restores and where, such as "api.sans in k0s.yaml on c1, c2"."""
    for fields in dict.fromkeys(undo.files.values()):
        hosts = sorted(name for name, own in undo.files.items() if own == fields)
        yield f"{some(fields, 12)} in k0s.yaml on {some(hosts)}"
    if undo.cluster_config:
        yield f"{some(undo.cluster_config, 12)} in the ClusterConfig"


def served_profiles(config: ConfigMap | None) -> Json:
    """Return the settings in the ConfigMap that k0s writes for a worker profile, and that workers read at start."""
    return values_in(config.data if config else {})


def served_entries(entries: Collection[str], snapshot: Cluster, oldest: bool = False) -> Json:
    """Return, by worker profile, these entries of the ConfigMap that k0s writes for it.

    `entries` names settings that k0s derives from the cluster's config, such as the pause image. k0s writes a
    ConfigMap for each minor. That of the controllers' newest minor is read, or with `oldest`, of their oldest.
    """
    start, _ = worker_config_name("*", Minor(0, 0)).split("*")
    names = {each.removeprefix(start).rpartition("-")[0] for each in snapshot.worker_configs if entries}
    return {
        name: derived(served_profiles(configs[0 if oldest else -1]), entries)
        for name in sorted(names)
        if (configs := maintained(name, snapshot))
    }


def maintained(profile: str, snapshot: Cluster) -> list[ConfigMap]:
    """Return a worker profile's ConfigMaps for the minors that controllers run now, oldest first.

    k0s keeps only those up to date.
    """
    minors = {snapshot.hosted, *(each.version and each.version.minor for each in snapshot.controllers)}
    return _of_minors(profile, minors, snapshot)


def profiles_in_use(profile: str, snapshot: Cluster) -> list[ConfigMap]:
    """Return the profile's ConfigMaps for every minor that a kubelet reads now, or would after a rollback."""
    members = snapshot.members.values()
    kept = (Version.of(k.version) for each in members for k in (each.status.kept, each.status.also_kept) if k)
    versions = filter(None, (*kept, *(each.version for each in members)))
    minors = {snapshot.hosted, *(each.kubelet for each in members), *(each.minor for each in versions)}
    return _of_minors(profile, minors, snapshot)


def _of_minors(profile: str, minors: set[Minor | None], snapshot: Cluster) -> list[ConfigMap]:
    names = (worker_config_name(profile, minor) for minor in sorted(filter(None, minors)))
    return [snapshot.worker_configs[name] for name in names if name in snapshot.worker_configs]


def old_profiles(spec: UpgradeSpec, last: Run | None, snapshot: Cluster) -> Json:
    """Return what workers are served now for the fields that the spec sets, so that the change can be undone.

    If the last run did not complete, its changes are unproven, so the old values that it recorded take
    precedence.
    """
    change = spec.config.change if spec.config else None
    present = served_entries(worker_entries(change), snapshot, oldest=True)
    for name, values in profiles_in(change).items():
        if configs := maintained(name, snapshot):
            present[name] = undoing(served_profiles(configs[0]), values) | present.get(name, {})
    earlier = last.old_profiles if last and last.result != "Complete" else {}
    return {name: _merge_old_values(values, earlier.get(name, {})) for name, values in present.items()}


def _merge_old_values(later: Json, earlier: Json) -> Json:
    """Combine two records of old values. Where both have a field, the earlier record counts."""
    sections = (
        key for key in later.keys() & earlier.keys() if _is_section(later[key]) and _is_section(earlier[key])
    )
    return later | earlier | {key: _merge_old_values(later[key], earlier[key]) for key in sorted(sections)}


def _is_section(value: object) -> bool:
    return isinstance(value, dict) and value != REMOVED
