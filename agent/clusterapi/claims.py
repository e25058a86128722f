"""Decides which changes the agent can make in place.

Cluster API replaces the Machine for any other change.
"""

from dataclasses import dataclass

from agent.api.errors import AgentError
from agent.api.host import State
from agent.clusterapi.objects import CONTROLLER_CONFIG, Config, Group, MachineSpec
from agent.clusterapi.versions import allows, k0s_version
from agent.clusterapi.view import View
from agent.k0s.skew import refused_move
from agent.k0s.version import Version

_CONFIGS = {CONTROLLER_CONFIG, "K0sWorkerConfig", "K0sWorkerConfigTemplate"}


@dataclass(frozen=True)
class MachineTemplateState:
    """The Machine spec and bootstrap config of a Machine or MachineSet, either before a change or after it."""

    spec: MachineSpec
    config: Config

    @property
    def version(self) -> Version | None:
        return k0s_version(self.spec.version, self.config.spec.version)


@dataclass(frozen=True)
class Change:
    namespace: str
    # The Machine to update, or the MachineSet that currently owns the Machines to update.
    subject: Group
    current: MachineTemplateState
    desired: MachineTemplateState

    @property
    def goes_back(self) -> bool:
        old, new = self.current.version, self.desired.version
        return old is not None and new is not None and new < old

    @property
    def covers_config(self) -> bool:
        """Whether the bootstrap config's version changes to one that the host will in fact run."""
        old, new, version = (
            self.current.config.spec.version,
            self.desired.config.spec.version,
            self.desired.version,
        )
        return old != new and version is not None and (not new or allows(new, version))


def refusal(change: Change) -> str:
    """Return why the change cannot be made in place, judging by the request alone, or "" if it may be possible."""
    kinds = {side.spec.bootstrap.config_ref.kind for side in (change.current, change.desired)}
    if not kinds <= _CONFIGS:
        return "k0smotron does not bootstrap it"
    if change.desired.config.spec.provisioner.platform == "windows":
        return "the agent does not run on Windows"
    old, new = change.current.version, change.desired.version
    if old is None or new is None:
        return "its version is missing, or is not one of k0s"
    if new > old and refused_move(old, new, controller=CONTROLLER_CONFIG in kinds):
        return f"no host can go from {old} to {new} in one step"
    return ""


def refusal_by_hosts(change: Change, view: View) -> str:
    """Return why the workload cluster's hosts rule out an in-place change, or "" if they do not.

    Raise if that cannot be known yet.
    """
    if not any(member.status.agent for member in view.members.values()):
        return "no k0s-agent runs in the workload cluster"
    version = str(change.desired.version)
    machines = (e for e in view.machines if change.subject in (e.owner, Group("Machine", e.name)))
    for member in filter(None, map(view.host_of, machines)) if change.goes_back else ():
        status = member.status
        if status.unknown or (status.phase.in_flight and status.phase is not State.STRANDED):
            raise AgentError(
                f"{member.name} is {status.state}, so it is not known yet whether it can go back"
            )
        kept = status.kept_of(version)
        if (kept is None or kept.danger) and not (
            member.version and member.version <= Version.parse(version)
        ):
            return f"{member.name} has not kept {version}, or cannot go back to it without harm"
    return ""
