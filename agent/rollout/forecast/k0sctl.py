"""What to change in k0sctl.yaml, so that a later `k0sctl apply` does not undo a run.

k0sctl refuses to apply if its leader runs a newer version than the file's, and otherwise reinstalls every host
that differs. It uploads a `k0sBinaryPath` whenever the file differs, whatever its version. It overwrites k0s.yaml
with `spec.k0s.config` if there is one, and otherwise starts from the leader's.
"""

from collections.abc import Collection, Iterator

from agent.api.host import Host
from agent.api.meta import Json
from agent.api.units import some
from agent.api.upgrade import UpgradeSpec


def k0sctl_changes(spec: UpgradeSpec, hosts: Collection[Host], changed: Collection[str]) -> tuple[str, ...]:
    """Return the edits that k0sctl.yaml needs, as advice. `changed` names the hosts that the run brings to
    the spec.
    """
    # A cluster with no controller has a hosted control plane, so k0sctl did not create it.
    if not any(host.spec.controller for host in hosts):
        return ()
    changes = []
    if spec.version:
        changes.append(
            f"set spec.k0s.version to {spec.version}, and point any k0sBinaryPath or k0sDownloadURL at it"
        )
        others = (host for host in hosts if host.name not in changed)
        if left := sorted(host.name for host in others if host.status.version != spec.version):
            changes.append(f"k0sctl would then upgrade {some(left)} too, since it has one version for all")
    if spec.config:
        # List only the field names: the values may be passwords, and this text is printed in CI logs.
        if fields := some(_fields(spec.config.spec or {}), 12):
            changes.append(f"if it has spec.k0s.config, copy these from the Upgrade's spec.config: {fields}")
        if removed := some((f"spec.{path}" for path in spec.config.remove or ()), 12):
            changes.append(f"if it has spec.k0s.config, remove these there too: {removed}")
    return tuple(changes)


def _fields(config: Json, path: str = "spec") -> Iterator[str]:
    for key, value in config.items():
        yield from _fields(value, f"{path}.{key}") if value and isinstance(value, dict) else [f"{path}.{key}"]
