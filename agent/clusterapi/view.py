"""A snapshot of one Cluster: its Machines in the management cluster, and its hosts in the workload cluster."""

from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from agent.api.upgrade import Phase, Upgrade
from agent.clusterapi.objects import PAUSED, Group, Machine, Owner
from agent.clusterapi.versions import agree
from agent.rollout.cluster.selection import GROUP_ANNOTATION, names_of
from agent.rollout.cluster.snapshot import Member

# The groups of a cluster take turns with a single Upgrade, so that a release that failed in one group is
# known to the next.
UPGRADE_NAME = "cluster-api"


@dataclass(frozen=True)
class View:
    now: datetime
    cluster: Owner
    machines: tuple[Machine, ...]
    # The control plane or MachineDeployment of each group that has a Machine with a pending update.
    owners: dict[Group, Owner]
    members: dict[str, Member]
    upgrade: Upgrade | None

    def host_of(self, machine: Machine) -> Member | None:
        if node := machine.status.node_ref.name:
            return self.members.get(node)
        # Two hosts may share an address, such as a load balancer's, so the names are tried first.
        addresses = (each.address for each in machine.status.addresses)
        for name in (machine.name, machine.spec.provider_id, *addresses):
            found = self._by_name.get(name.lower(), [])
            if len(found) == 1 and found[0].controller == machine.controls:
                return found[0]
        return None

    @cached_property
    def _by_name(self) -> dict[str, list[Member]]:
        index: dict[str, list[Member]] = {}
        for member in self.members.values():
            for name in names_of(member, claimed=False):
                index.setdefault(name, []).append(member)
        return index

    def machines_of(self, group: Group | None) -> list[Machine]:
        """Return the group's Machines, except those being deleted and workers that have not joined yet."""
        living = (e for e in self.machines if e.group == group and not e.metadata.deletion_timestamp)
        return [each for each in living if each.controls or each.status.node_ref.name or self.host_of(each)]

    def wanted(self, machine: Machine) -> bool:
        """Whether the Machine has a pending update to a version that its group still specifies.

        Cluster API does not withdraw a request when the group's version changes.
        """
        owner = self.owners.get(machine.group, Owner())
        return machine.asked and (not owner.version or agree(owner.version, machine.spec.version))

    def paused(self, machine: Machine) -> bool:
        owner = self.owners.get(machine.group, Owner())
        return self.cluster.paused or owner.paused or PAUSED in machine.metadata.annotations

    @property
    def holder(self) -> Group | None:
        """The group whose hosts the Upgrade names."""
        text = self.upgrade.metadata.annotations.get(GROUP_ANNOTATION, "") if self.upgrade else ""
        kind, _, name = text.partition("/")
        return Group(kind, name) if name else None

    @property
    def target(self) -> str:
        return (self.upgrade.spec.version or "") if self.upgrade else ""

    @property
    def named(self) -> tuple[str, ...]:
        hosts = self.upgrade.spec.hosts if self.upgrade else None
        return (hosts.names or ()) if hosts else ()

    @property
    def allowed(self) -> tuple[str, ...]:
        """The hosts that the Upgrade lets restart."""
        only = self.upgrade.spec.restart_only if self.upgrade else None
        return self.named if only is None else only

    @property
    def phase(self) -> Phase | None:
        """The Upgrade's phase, or None until the coordinator has observed its current spec."""
        return self.upgrade.status.phase if self.upgrade and self.upgrade.observed else None

    @property
    def unfinished(self) -> bool:
        return self.upgrade is not None and self.phase not in (Phase.COMPLETE, Phase.HALTED)

    @property
    def awaited(self) -> bool:
        """Whether a Machine of the group that holds the Upgrade is waiting for the Upgrade's version."""
        machines = self.machines_of(self.holder)
        return any(self.wanted(each) and agree(each.spec.version, self.target) for each in machines)
