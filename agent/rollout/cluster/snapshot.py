"""What the coordinator has seen of the cluster. Any part of it may be stale."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property

from agent.api import core
from agent.api.core import Lease, Node, Pod
from agent.api.freeze import Freeze
from agent.api.host import Host, HostStatus, Role
from agent.api.meta import GROUP, Object
from agent.api.slots import Ledger, read_ledger
from agent.api.upgrade import Gate, Release, Upgrade
from agent.releases.version import Minor, Version
from agent.rollout.cluster.podindex import PodIndex

ROLE_LABEL = f"{GROUP}/role"

# Each host, with the id of its last slot that has been freed.
TurnsEnded = tuple[tuple[str, int], ...]


def _cannot_run_agent(node: Node) -> bool:
    labels = node.metadata.labels
    return (
        labels.get("kubernetes.io/os", "linux") != "linux"
        or labels.get("type") == "virtual-kubelet"
        or "-vk-" in node.status.node_info.kubelet_version
        or any(taint.get("key") == "virtual-kubelet.io/provider" for taint in node.spec.taints)
    )


@dataclass(frozen=True)
class Member:
    """One machine: its Host, and its Node if it has one."""

    host: Host
    node: Node | None

    @cached_property
    def name(self) -> str:
        return self.host.name

    @property
    def status(self) -> HostStatus:
        return self.host.status

    @property
    def controller(self) -> bool:
        return self.host.spec.controller

    @property
    def role_label(self) -> str:
        return "controller" if self.controller else "worker"

    @property
    def labels(self) -> dict[str, str]:
        of_node = self.node.metadata.labels if self.node else {}
        return {**of_node, **self.host.metadata.labels, ROLE_LABEL: self.role_label}

    @cached_property
    def version(self) -> Version | None:
        """The version that its agent sees running."""
        return Version.of(self.status.version)

    @property
    def kubelet(self) -> Minor | None:
        return Minor.of(self.node.status.node_info.kubelet_version) if self.node else None

    @property
    def arch(self) -> str:
        return self.status.machine.arch if self.status.machine else ""

    @property
    def needs_node(self) -> bool:
        machine = self.status.machine
        return not self.controller or (machine is not None and machine.role not in (None, Role.CONTROLLER))

    @cached_property
    def trouble(self) -> str:
        """Why it counts as down. Empty if it does not."""
        status = self.status
        if status.phase.in_flight:
            return f"it is {status.phase}"
        if self.node and not self.node.ready:
            return "its Node is not Ready"
        if status.agent is None or status.unknown:
            return "" if self.node and not self.controller else status.unknown or "it has no agent"
        if self.node is None and self.needs_node:
            return "it has no Node"
        if status.healthy or (status.starting and not self.controller):
            return ""
        # The other controllers stand in for a scheduler or a controller manager, which `system.py` judges.
        if status.only_program_down and self.controller:
            return ""
        return status.problem or "k0s is not healthy"


@dataclass(frozen=True)
class Workloads:
    """Pods and what governs them. They are watched only while a run needs them."""

    pods: tuple[Pod, ...] | PodIndex = ()
    # By uid.
    owners: dict[str, core.PodOwner] = field(default_factory=dict)
    budgets: tuple[core.DisruptionBudget, ...] = ()
    # By `namespace/name`.
    claims: dict[str, core.VolumeClaim] = field(default_factory=dict)
    attachments: tuple[core.VolumeAttachment, ...] = ()
    volumes: dict[str, core.PersistentVolume] = field(default_factory=dict)

    @cached_property
    def _index(self) -> PodIndex:
        return self.pods if isinstance(self.pods, PodIndex) else PodIndex(self.pods)

    @property
    def by_node(self) -> dict[str, list[Pod]]:
        return self._index.by_node

    @property
    def ready_by_owner(self) -> Counter[str]:
        return self._index.ready_by_owner

    @property
    def unready(self) -> Iterable[Pod]:
        return self._index.unready.values()


@dataclass(frozen=True)
class System:
    """What k0s runs for the cluster. Empty where the control plane is someone else's."""

    daemon_sets: tuple[core.StackWorkload, ...] = ()
    deployments: tuple[core.StackWorkload, ...] = ()
    # The names of the leaders' Leases that nobody renews.
    unled: frozenset[str] = frozenset()


@dataclass(frozen=True)
class GateReading:
    gate: Gate
    # As it was before the reading began.
    turns_ended: TurnsEnded
    # Why the gate is closed. Empty if it is open.
    closed: str


@dataclass(frozen=True)
class Listing:
    """One reading of a list of releases."""

    at: datetime
    releases: tuple[Release, ...] = ()
    # Why it could not be read.
    problem: str = ""


@dataclass(frozen=True)
class DeprecatedApi:
    """An API that has been requested, and that a later Kubernetes no longer serves."""

    # Such as flowcontrol.apiserver.k8s.io/v1beta3.
    api_version: str
    resource: str
    removed_in: Minor
    # 0 if it was only read.
    writes: int = 0

    def __str__(self) -> str:
        return f"{self.resource} of {self.api_version}"


@dataclass(frozen=True)
class ApiUsage:
    """What one API server's metrics say of deprecated APIs."""

    server: str
    # None if its metrics have never been read.
    apis: tuple[DeprecatedApi, ...] | None = None
    # Why the last reading failed, if it did.
    problem: str | None = None


@dataclass(frozen=True)
class Refusal:
    status: int
    message: str

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True)
class Snapshot:
    """Objects are by name, unless it says otherwise."""

    now: datetime
    lease: Lease
    upgrades: dict[str, Upgrade] = field(default_factory=dict)
    hosts: dict[str, Host] = field(default_factory=dict)
    nodes: dict[str, Node] = field(default_factory=dict)
    # The Roles and RoleBindings that the agent made, by `namespace/name`.
    roles: dict[str, core.RbacRole] = field(default_factory=dict)
    role_bindings: dict[str, Object] = field(default_factory=dict)
    worker_configs: dict[str, core.ConfigMap] = field(default_factory=dict)
    # The names in the live Leases that k0s's controllers hold.
    live_controllers: tuple[str, ...] = ()
    # Set if the control plane is someone else's: the minor that its API server reports.
    hosted: Minor | None = None
    # This and all below it are read only while a run is unfinished or a slot is held.
    workloads: Workloads = field(default_factory=Workloads)
    cluster_config: core.Untyped | None = None
    charts: dict[str, core.Untyped] = field(default_factory=dict)
    autopilot_plan: core.Untyped | None = None
    # The Plans of Rancher's system-upgrade-controller.
    rancher_plans: tuple[core.Untyped, ...] = ()
    gate_readings: tuple[GateReading, ...] = ()
    # What the API server said to writes that it refused, by `Write.key`.
    refusals: dict[str, Refusal] = field(default_factory=dict)
    system: System = System()
    # These two are always read. When each Host's status last changed, by the reader's clock.
    heard: dict[str, datetime] = field(default_factory=dict)
    # By the name in each Lease of k0s's controllers, whether it is being renewed.
    controller_leases: dict[str, bool] = field(default_factory=dict)
    # Always read too, since kured's lock must be given back after the last slot.
    daemon_sets: tuple[core.PodOwner, ...] = ()
    # So are the rest. By URL, the lists that Upgrades follow, once they have been read.
    listings: dict[str, Listing] = field(default_factory=dict)
    # By Upgrade, who last changed its spec.
    editors: dict[str, str] = field(default_factory=dict)
    # None stands for not read. The other upgraders that are armed, and the history's ConfigMap if there is one.
    upgraders: tuple[str, ...] | None = None
    history: tuple[core.ConfigMap, ...] | None = None
    freezes: dict[str, Freeze] = field(default_factory=dict)
    # The uids of Freezes that the Lease lists, and that a direct read of the API server has shown to be gone.
    deleted_freezes: frozenset[str] = frozenset()
    # The ConfigMap with the record of decisions and failed releases, if it exists.
    decisions: core.ConfigMap | None = None
    # Read only before the first restart of a run to a later minor. None until the first reading has ended.
    api_usage: tuple[ApiUsage, ...] | None = ()

    @property
    def stamp(self) -> datetime:
        """The time in whole seconds, as objects store it."""
        return self.now.replace(microsecond=0)

    @cached_property
    def ledger(self) -> Ledger:
        return read_ledger(self.lease)

    @cached_property
    def turns_ended(self) -> TurnsEnded:
        """It changes when a slot is freed, and not while one is opened or closed."""
        # An order with no step only follows the host's journal, which a worker can raise at will.
        last = {name: host.spec.order.id if host.spec.order.step else 0 for name, host in self.hosts.items()}
        held = {slot.host: slot.id - 1 for slot in self.ledger.slots}
        return tuple(sorted((last | held).items()))

    @cached_property
    def members(self) -> dict[str, Member]:
        names = sorted(
            name for name, host in self.hosts.items() if host.status.agent or name not in self.left_out
        )
        return {name: Member(self.hosts[name], self.nodes.get(name)) for name in names}

    @cached_property
    def left_out(self) -> frozenset[str]:
        """Nodes that can never run the agent. A Node writes its own labels, so one with an agent stays in."""
        foreign = (name for name, node in self.nodes.items() if _cannot_run_agent(node))
        return frozenset(
            name for name in foreign if not (name in self.hosts and self.hosts[name].status.agent)
        )

    @cached_property
    def controllers(self) -> list[Member]:
        return [member for member in self.members.values() if member.controller]

    @cached_property
    def workers(self) -> list[Member]:
        return [member for member in self.members.values() if not member.controller]
