"""The run that may go: each host's step, and how far the host has come."""

from dataclasses import dataclass
from functools import cached_property

from agent.api.host import Outcome, Source, Step, StepStatus
from agent.api.meta import digest
from agent.api.slots import Slot
from agent.api.upgrade import Run, UpgradeSpec
from agent.plan.snapshot import Member, Snapshot
from agent.plan.upgrades import Goal, run_key
from agent.releases.official import ARCHITECTURES, is_official, official_source
from agent.releases.version import Version

ZONE_LABEL = "topology.kubernetes.io/zone"


def source_for(spec: UpgradeSpec, arch: str) -> Source | None:
    if not spec.version:
        return None
    official = official_source(spec.version, arch) if arch in ARCHITECTURES else None
    if not spec.binaries:
        return official
    for binary in spec.binaries:
        if binary.arch == arch:
            unpinned = not binary.sha256 and is_official(binary.url, spec.version, arch)
            return official if unpinned else Source(binary.url, binary.sha256)
    return None


def turn_order(member: Member) -> tuple[int, str, str]:
    """Controllers, with the etcd leader last so that it changes only once; then workers, zone by zone."""
    if member.controller:
        etcd = member.host.status.etcd
        return int(etcd is not None and etcd.leader), "", member.name
    return 2, member.labels.get(ZONE_LABEL, ""), member.name


def node_agrees(member: Member, version: str, kubernetes: str) -> bool:
    """A worker's status is only a claim, so the kubelet on its Node must be the one that the step brings."""
    if member.node is None:
        return not member.needs_node
    if not (target := Version.of(version)):
        return True
    kubelet = member.node.status.node_info.kubelet_version.partition("+")[0].removeprefix("v")
    return member.kubelet == target.minor and kubernetes.removeprefix("v") in ("", kubelet)


@dataclass(frozen=True)
class Rollout:
    goal: Goal
    run: Run
    snapshot: Snapshot

    @property
    def spec(self) -> UpgradeSpec:
        return self.goal.spec

    @cached_property
    def key(self) -> str:
        return run_key(self.goal.upgrade, self.run)

    @cached_property
    def target(self) -> Version | None:
        return Version.of(self.run.version)

    @cached_property
    def members(self) -> list[Member]:
        """In the order of their turns, less those that were skipped or have left the cluster."""
        present = (self.snapshot.members.get(name) for name in self.run.hosts)
        skipped = self.goal.requests.skip
        return sorted((each for each in present if each and each.name not in skipped), key=turn_order)

    @cached_property
    def slots(self) -> dict[str, Slot]:
        return {slot.host: slot for slot in self.snapshot.ledger.slots if slot.run == self.key}

    @cached_property
    def steps(self) -> dict[str, Step]:
        """By host. One that has not named its architecture yet has none."""
        kinds = {(member.arch, member.controller) for member in self.members if member.arch}
        resolved = {kind: self._step(*kind) for kind in kinds}
        return {each.name: resolved[each.arch, each.controller] for each in self.members if each.arch}

    def _step(self, arch: str, controller: bool) -> Step:
        binary = source_for(self.spec, arch)
        config = self.spec.config.spec if self.spec.config and controller else None
        needs = tuple(name for name, part in (("binary", binary), ("config", config)) if part)
        fingerprint = digest(self.key, binary, config is not None)
        return Step(
            fingerprint, self.goal.name, self.run.id, self.run.version, binary, config=config, needs=needs
        )

    def report(self, member: Member) -> StepStatus | None:
        """What the host says of its step in this run. What it says of any other step counts for nothing."""
        step, reported = self.steps.get(member.name), member.host.status.step
        return reported if step and reported and reported.hash == step.hash else None

    def has_directories(self, member: Member) -> bool:
        wanted = self.goal.directories
        return wanted is None or any(
            (each.upgrade, each.hash, each.ready) == (wanted.upgrade, wanted.hash, True)
            for each in member.host.status.directories
        )

    def switched(self, member: Member) -> bool:
        """Whether it is seen running what the step asks for."""
        report, status = self.report(member), member.host.status
        return (
            report is not None
            and report.done
            and not status.phase.in_flight
            and self.run.version in ("", status.version)
            and node_agrees(member, self.run.version, report.kubernetes)
        )

    def restarted(self, member: Member) -> bool:
        """Whether it took an order of this run, and got as far as touching k0s."""
        step, order = self.steps.get(member.name), member.host.status.order
        return bool(step and order and order.step == step.hash and order.outcome is not Outcome.REFUSED)

    @cached_property
    def begun(self) -> bool:
        return any(self.restarted(member) for member in self.members)

    @cached_property
    def pending(self) -> list[Member]:
        """Those that still need a turn, or hold one."""
        return [each for each in self.members if each.name in self.slots or not self.switched(each)]

    @cached_property
    def behind(self) -> list[str]:
        pending = {member.name for member in self.pending}
        return [each.name for each in self.members if each.name in pending or not self.has_directories(each)]
