"""What a run would do, worked out without writing anything."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime

from agent.api.core import Pod
from agent.api.errors import BadInput
from agent.api.meta import Data, Metadata
from agent.api.requests import Requests
from agent.api.units import some
from agent.api.upgrade import Upgrade
from agent.plan.drain import pods as drain
from agent.plan.gates.conditions import unsafe
from agent.plan.gates.windows import next_opening
from agent.plan.report.estimate import Estimate, estimate
from agent.plan.report.k0sctl import k0sctl_changes
from agent.plan.report.notes import warnings
from agent.plan.run.faults import first_fault
from agent.plan.run.rollout import Rollout
from agent.plan.run.route import itinerary, new_run, refused_start
from agent.plan.run.upgrades import Goal
from agent.plan.snapshot import Snapshot
from agent.releases.hazards import point_of_no_return, usual_etcd
from agent.releases.version import Minor, Version

Itinerary = Sequence[tuple[str, Version]]


class Restart(Data, frozen=True):
    host: str
    version: str


class Blocker(Data, frozen=True):
    """A disruption budget that would let none of these pods be evicted now."""

    budget: str
    hosts: tuple[str, ...]
    pods: tuple[str, ...]


class NoReturn(Data, frozen=True):
    """The restart after which the controllers cannot go back, since etcd has migrated."""

    host: str
    version: str
    etcd_from: str
    etcd_to: str


class Preview(Data, frozen=True):
    # The hosts that would restart, by their first turn, and those that need no restart.
    order: tuple[str, ...]
    done: tuple[str, ...]
    # The stops on the way, then the target.
    hops: tuple[str, ...]
    restarts: tuple[Restart, ...]
    # The hosts that would go back to the binary that they have kept.
    reverted: tuple[str, ...]
    blocking_budgets: tuple[Blocker, ...]
    no_return: tuple[NoReturn, ...]
    # How many of the restarts take the Kubernetes API down.
    api_outages: int
    # None if a slot could be granted now.
    next_window: datetime | None
    duration: Estimate | None
    k0sctl: tuple[str, ...]
    notes: tuple[str, ...]


def preview(upgrade: Upgrade, snapshot: Snapshot) -> Preview:
    """Raises BadInput with what would halt the run."""
    # By its name alone, so that no request or slot of an earlier run counts.
    goal = Goal.of(Upgrade(Metadata(upgrade.name), upgrade.spec), snapshot)
    if fault := goal.invalid or goal.selection.fault:
        raise BadInput(fault)
    rollout = Rollout(goal, new_run(goal, snapshot), snapshot)
    if fault := first_fault(rollout):
        raise BadInput(fault)
    restarts, members = itinerary(rollout), snapshot.members
    order = tuple(dict.fromkeys(name for name, _ in restarts))
    opening = next_opening(goal.spec.windows, snapshot.now)
    of_controllers = [(name, version) for name, version in restarts if members[name].controller]
    statuses = (each.status for each in snapshot.upgrades.values())
    past = (run for status in statuses for run in (status.run, *status.history) if run)
    return Preview(
        order=order,
        done=tuple(member.name for member in rollout.members if member.name not in order),
        hops=(*rollout.run.path, rollout.run.version) if restarts else (),
        restarts=tuple(Restart(name, str(version)) for name, version in restarts),
        reverted=tuple(name for name, to in restarts if to < (members[name].version or to)),
        blocking_budgets=tuple(_blockers(rollout, order)),
        no_return=tuple(_no_return(snapshot, of_controllers)),
        api_outages=len(of_controllers) if len(snapshot.controllers) <= 2 else 0,
        next_window=opening if opening > snapshot.now else None,
        duration=estimate(past, len(restarts)),
        k0sctl=k0sctl_changes(goal.spec, snapshot.hosts.values(), rollout.run.hosts),
        notes=tuple(_notes(rollout, order)),
    )


def refused_return(upgrade: Upgrade, host: str, snapshot: Snapshot) -> str:
    """What would halt the run that `agentctl rollback` asks for. Empty if nothing would."""
    goal = Goal.of(upgrade, snapshot)
    run, asked = upgrade.status.run, goal.requests.rollback
    going = asked or (some(run.hosts) if run and run.rollback and not run.ended else "")
    if going not in ("", host):
        return f"{going} is being rolled back, and one host goes at a time. See `agentctl why`."
    goal = replace(goal, requests=Requests(goal.requests.run, rollback=host))
    if not goal.rollback:
        return (
            goal.invalid
            or f"Upgrade {goal.name} was changed, and its new run has not begun. See `agentctl why`."
        )
    return refused_start(goal, snapshot) or first_fault(Rollout(goal, new_run(goal, snapshot), snapshot))


def _blockers(rollout: Rollout, order: Sequence[str]) -> Iterator[Blocker]:
    snapshot, options = rollout.snapshot, rollout.spec.drain
    if options.disable_eviction:
        return
    held = defaultdict(list)
    for pod in _leaving(rollout, order):
        for name in drain.blocking_budgets(pod, snapshot.workloads):
            held[f"{pod.metadata.namespace}/{name}"].append(pod)
    for budget, pods in sorted(held.items()):
        hosts = tuple(dict.fromkeys(pod.spec.node_name for pod in pods))
        yield Blocker(budget, hosts, tuple(pod.key for pod in pods))


def _leaving(rollout: Rollout, order: Sequence[str]) -> list[Pod]:
    """The pods that the drains would have to move, were they to begin now."""
    snapshot, options = rollout.snapshot, rollout.spec.drain
    if not drain.is_drained(options, snapshot):
        return []
    slots = (drain.slot_if_now(name, snapshot) for name in order)
    pods = (pod for slot in slots for pod in drain.pods_to_move(slot, options, snapshot.workloads))
    return [pod for pod in pods if not pod.metadata.deletion_timestamp]


def _no_return(snapshot: Snapshot, restarts: Itinerary) -> Iterator[NoReturn]:
    """Nothing is downloaded for a forecast, so each release is taken to have the official one's etcd."""
    running = {member.name: member.version for member in snapshot.controllers}
    etcd = {
        each.name: each.status.etcd_version or usual_etcd(each.version)
        for each in snapshot.controllers
        if each.version and (each.status.etcd_version or each.status.etcd)
    }
    # By etcd minor. The cluster migrates when its last member does, so a later restart replaces an earlier.
    points: dict[str, NoReturn] = {}
    for name, version in restarts:
        before, coming = running[name], usual_etcd(version)
        running[name] = version
        new_etcd = before is not None and before < version and usual_etcd(before) != coming
        if new_etcd and point_of_no_return(etcd.get(name, ""), coming):
            points[coming] = NoReturn(name, str(version), str(Minor.of(etcd[name])), coming)
            etcd[name] = coming
    yield from points.values()


def _costs_of_going_back(rollout: Rollout, order: Sequence[str]) -> Iterator[str]:
    hosts = defaultdict(list)
    for name in order:
        kept = rollout.snapshot.members[name].status.kept
        if kept and kept.caveat and kept.version == str(rollout.target):
            hosts[kept.caveat].append(name)
    drained = drain.is_drained(rollout.spec.drain, rollout.snapshot)
    hit = "The pods that a drain leaves start again." if drained else "With no drain, every pod starts again."
    yield from (f"On {some(names)}, {caveat}. {hit}" for caveat, names in hosts.items())


def _notes(rollout: Rollout, order: Sequence[str]) -> Iterator[str]:
    snapshot, spec = rollout.snapshot, rollout.spec
    if order:
        yield from warnings(rollout)
    yield from _costs_of_going_back(rollout, order)
    if spec.config:
        yield "Each controller whose k0s.yaml the config change alters restarts too."
    yield from (
        f"{each.name} has no agent, so the run would wait." for each in rollout.members if not each.arch
    )
    if order and (wait := unsafe(rollout, snapshot.members[order[0]])):
        yield f"{order[0]} would wait: {wait.reason}. {wait.remedy}"
    if held := drain.keeping_data(_leaving(rollout, order), spec.drain):
        yield f"drain.deleteEmptyDirData is false, so {some(pod.key for pod in held)} would block a drain."
    for other in snapshot.upgrades.values():
        if other.name != rollout.goal.name and other.status.run and not other.status.run.ended:
            yield f"It would wait for the run of Upgrade {other.name}."
    if spec.paused:
        yield "spec.paused is true: the hosts stage and check, and none restarts until it is false."
