"""The cluster's side of `spec.config`: the ClusterConfig under dynamic config, and the Charts under either kind."""

import hashlib
from collections.abc import Iterator
from functools import reduce

from agent.api.configpatch import changed_fields, merged, split, wanted_charts
from agent.api.core import FieldManager
from agent.api.kinds import CLUSTER_CONFIG
from agent.api.meta import MANAGER, Json
from agent.api.waits import Code, Wait
from agent.rollout.cluster.writes import Note, Write, difference, patch, write_key
from agent.rollout.executor.rollout import Rollout

NAMESPACE = "kube-system"
NAME = "k0s"
_CHART_PREFIX = "k0s-addon-chart-"
# They wrote a field once and will not write it again: k0s fills the object from the file when it is first
# made, and the others are a person's one-off commands. Any other manager declares the field, and would undo us.
_PAST_WRITERS = (MANAGER, "k0s", "kubectl-create", "kubectl-edit", "kubectl-patch", "kubectl-replace")


def _dynamic_change(rollout: Rollout) -> Json:
    """The part of the change that goes into the ClusterConfig. Empty under static config."""
    machines = (member.status.machine for member in rollout.snapshot.controllers)
    dynamic = rollout.snapshot.hosted or any(machine and machine.dynamic_config for machine in machines)
    return split(rollout.spec.config.spec)[1] if rollout.spec.config and dynamic else {}


def faults(rollout: Rollout) -> Iterator[str]:
    wanted, current = rollout.spec.config, rollout.snapshot.cluster_config
    if wanted is None:
        return
    change = _dynamic_change(rollout)
    if change != wanted.spec and not rollout.controllers:
        yield "spec.config changes k0s.yaml, and the run has no controller. Add the controllers to spec.hosts."
    if not change or current is None:
        return
    refusal = rollout.snapshot.refusals.get(write_key(CLUSTER_CONFIG, NAMESPACE, NAME))
    if refusal and refusal.status in (400, 422):
        yield f"The API server refused spec.config: {refusal}"
    for path in [] if wanted.force else changed_fields(current.spec, change):
        for entry in current.metadata.managed_fields:
            if entry.manager not in _PAST_WRITERS and _manages(entry, path):
                yield (
                    f"spec.config would change spec.{'.'.join(path)} of the ClusterConfig, which {entry.manager!r} "
                    "manages. Change it there, or set spec.config.force."
                )


def _manages(entry: FieldManager, path: tuple[str, ...]) -> bool:
    fields = entry.fields_v1
    for name in ("spec", *path):
        if f"f:{name}" not in fields:
            return False
        fields = fields[f"f:{name}"]
    return True


def write_due(rollout: Rollout) -> Write | Wait | None:
    """None once the ClusterConfig has the change, or needs none."""
    change, current = _dynamic_change(rollout), rollout.snapshot.cluster_config
    if change and current is None:
        remedy = "Check that every controller runs with --enable-dynamic-config."
        return Wait(Code.CONFIG, f"there is no ClusterConfig {NAMESPACE}/{NAME}", remedy)
    if change and current and (fields := changed_fields(current.spec, change)):
        # Only what differs is sent, so no other field changes hands.
        body = {"spec": difference(current.spec, merged(current.spec, change))}
        changed = ", ".join(".".join(path) for path in fields)
        note = Note(rollout.goal.name, "ConfigChanged", f"changed {changed}")
        return patch(CLUSTER_CONFIG, current, body, note)
    return None


def settle(rollout: Rollout) -> Write | Wait | None:
    """What is left to do or see, once every host is done."""
    if rollout.spec.config is None:
        return None
    if rollout.profiles and not rollout.run.configured:
        return Wait(Code.PROFILE, "the kubelets are next", "None needed.")
    if due := write_due(rollout):
        return due
    listed = reduce(lambda part, key: part.get(key, {}), ("extensions", "helm"), rollout.spec.config.spec)
    values = {chart["name"]: chart.get("values") for chart in listed.get("charts", ())}
    for name, version in wanted_charts(rollout.spec.config.spec).items():
        if problem := _chart_problem(rollout, name, version, values[name]):
            remedy = f"See `kubectl -n {NAMESPACE} describe chart {_CHART_PREFIX}{name}`, and the leader's k0s log."
            return Wait(Code.CHART, f"chart {name} {problem}", remedy)
    return None


def _chart_problem(rollout: Rollout, name: str, version: str, values: str | None) -> str:
    chart = rollout.snapshot.charts.get(_CHART_PREFIX + name)
    if chart is None:
        return "has no Chart object yet"
    spec, status = chart.spec, chart.status
    other_values = values and values.split() != spec.get("values", "").split()
    if version not in ("", spec.get("version")) or other_values:
        return "has not been given the change by k0s yet"
    if status.get("error"):
        return f"reports an error: {str(status['error'])[:500]}"
    reported = str(status.get("version", ""))
    if not reported or version.removeprefix("v") not in ("", reported.removeprefix("v")):
        return f"reports {f'version {reported}' if reported else 'no version'}, not {version or 'any'}"
    applied = hashlib.sha256(f"{spec.get('releaseName', '')}{spec.get('values', '')}".encode()).hexdigest()
    return "has not applied its values yet" if values and status.get("valuesHash") != applied else ""
