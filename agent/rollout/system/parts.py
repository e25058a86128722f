"""The components that k0s runs for the cluster, as a list of parts that each say how well they work now."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from agent.api.core import Pod, StackWorkload
from agent.api.meta import digest
from agent.api.run import SystemPart
from agent.api.units import some
from agent.k0s import system
from agent.rollout.cluster.snapshot import Cluster


@dataclass(frozen=True)
class Part:
    name: str
    # A value that changes when a release changes the part: its pod template's digest, or the k0s version.
    revision: str = ""
    # An entry for each replica that does not work: its Node's name, or "" if it is bound to none.
    lacking: tuple[str, ...] = ()
    finding: str = ""
    # Why the part's rollout has not ended, regardless of missing replicas. Empty if it has ended.
    unfinished: str = ""
    # Whether k0s has yet to give the part the template of the release that all controllers run.
    outdated: bool = False
    # Whether one of the part's pods crashes or cannot pull its image, and is not merely starting.
    failing: bool = False
    # A number that rises as the part's rollout goes on.
    progress: int = 0

    def is_worse(self, before: SystemPart, away: Collection[str]) -> bool:
        """Whether the part works less well than `before`. Pods on the Nodes in `away` are not held against it."""
        here = Counter(host for host in self.lacking if host not in away)
        if self.outdated or here - Counter(before.lacking):
            return True
        # A pod that is excused can still use up maxUnavailable, and then the rollout never ends. So an
        # unfinished rollout counts only if no replica is missing.
        return bool(self.unfinished) and not (self.lacking or before.unfinished)


def parts(snapshot: Cluster, images: Mapping[str, Sequence[str]]) -> list[Part]:
    """Return every part, sorted by name. `images` holds the system images of each k0s version, where known."""
    seen, replaced = snapshot.system, _replaced_images(snapshot, images)
    found = [
        *(_workload("DaemonSet", each, snapshot, replaced) for each in seen.daemon_sets),
        *(_workload("Deployment", each, snapshot, replaced) for each in seen.deployments),
    ]
    if found:
        found.append(_lease(system.LEADER_LEASE, "no controller leads k0s", snapshot))
    return sorted([*found, *_scheduler_and_manager_parts(snapshot)], key=lambda part: part.name)


def cannot_schedule(snapshot: Cluster) -> str:
    """Why nothing would replace an evicted pod. Empty if something would."""
    programs = [program for member in snapshot.controllers for program in member.status.programs]
    for name in system.ELECTED:
        copies = [program for program in programs if program.name == name]
        if copies and all(each.problem for each in copies):
            return copies[0].problem
        if name in snapshot.system.unled and any(each.elected for each in copies):
            return f"no {name} leads"
    return ""


def _scheduler_and_manager_parts(snapshot: Cluster) -> Iterator[Part]:
    elected = set()
    for member in snapshot.controllers:
        status = member.status
        for program in status.programs:
            elected |= {program.name} if program.elected else set()
            # During its turn a host judges its own programs, and rolls back by itself.
            lacking = ("",) if program.problem and not status.phase.in_flight else ()
            finding = f"on {member.name}, {program.problem}"
            yield Part(f"{program.name} on {member.name}", status.version, lacking, finding, failing=True)
    yield from (_lease(name, f"no {name} leads", snapshot) for name in elected)


def _lease(name: str, finding: str, snapshot: Cluster) -> Part:
    return Part(f"Lease {name}", lacking=("",) if name in snapshot.system.unled else (), finding=finding)


def _replaced_images(snapshot: Cluster, images: Mapping[str, Sequence[str]]) -> set[str]:
    """Return the images of other releases, which the leader will replace.

    Empty while the controllers' versions differ, since either release may lead.
    """
    versions = {member.status.version for member in snapshot.controllers}
    current = images.get(versions.pop()) if len(versions) == 1 else None
    return {name for names in images.values() for name in names}.difference(current) if current else set()


def _workload(kind: str, workload: StackWorkload, snapshot: Cluster, replaced: set[str]) -> Part:
    spec, status, name = workload.spec, workload.status, f"{kind} {workload.name}"
    if kind == "DaemonSet":
        wanted = total = status.desired_number_scheduled
        updated, available = status.updated_number_scheduled, status.number_available
    else:
        wanted, total = spec.replicas, max(spec.replicas, status.replicas)
        updated, available = status.updated_replicas, status.available_replicas
    by_hand = spec.paused or spec.update_strategy.get("type") == "OnDelete"
    unfinished = ""
    if status.observed_generation < workload.metadata.generation:
        unfinished = "has not begun its rollout"
    elif updated < total and not by_hand:
        unfinished = f"has {total - updated} of {total} pods left to replace"
    short = max(wanted - available, 0)
    down = _unready(workload, snapshot) if short or unfinished else []
    if kind == "DaemonSet":
        hosts = sorted({pod.spec.node_name for pod in down})
    else:
        hosts = _silent_nodes_to_blame(down, available, snapshot)
    old = [image for image in workload.images if image in replaced]
    if old:
        finding = f"still has the image {old[0]}, which k0s has yet to replace"
    else:
        finding = f"has {available} of {wanted} pods available" if short else unfinished
        finding += f": {some(map(_described, down))}" if down else ""
    return Part(
        name,
        revision=digest(spec.template),
        lacking=(*hosts, *[""] * short)[:short],
        finding=f"{name} {finding}",
        unfinished=unfinished,
        outdated=bool(old),
        failing=any(pod.failure or pod.has_crashed for pod in down),
        progress=updated + available - total,
    )


def _unready(workload: StackWorkload, snapshot: Cluster) -> list[Pod]:
    pods = (pod for pod in snapshot.workloads.unready if pod.metadata.namespace == system.NAMESPACE)
    unready = (pod for pod in pods if pod.status.phase not in ("Succeeded", "Failed"))
    own = (pod for pod in unready if workload.spec.selector.matches(pod.metadata.labels))
    return sorted(own, key=lambda pod: (not pod.failure, pod.spec.node_name, pod.name))


def _silent_nodes_to_blame(down: list[Pod], available: int, snapshot: Cluster) -> list[str]:
    """Return the unreachable Nodes that explain a Deployment's unready pods, with one entry for each such pod.

    A Node explains the pods that are on it, or else one pod that cannot be scheduled, since CoreDNS's
    replicas each need a Node of their own. The latter does not excuse having no replica at all while some
    Node is Ready.
    """
    if not down:
        return []
    silent = {name for name, node in snapshot.nodes.items() if node.unreachable}
    placed = [pod.spec.node_name for pod in down if not pod.metadata.deletion_timestamp]
    stuck = sorted(name for name in placed if name in silent)
    if not available and any(node.ready for node in snapshot.nodes.values()):
        return stuck
    return stuck + sorted(silent.difference(stuck))[: placed.count("")]


def _described(pod: Pod) -> str:
    if not pod.spec.node_name:
        return f"{pod.name} (not scheduled)"
    state = pod.failure or ("crashed" if pod.has_crashed else "not Ready")
    state = "terminating" if pod.metadata.deletion_timestamp else state
    return f"{pod.name} on {pod.spec.node_name} ({state})"
