"""What no single host can take back: a release whose system pods do not come up, and a worker profile."""

from msgspec.structs import replace

from agent.api.meta import MANAGER
from agent.api.units import some
from agent.api.upgrade import Run
from agent.releases.version import Version
from agent.rollout.cluster.snapshot import Member
from agent.rollout.executor import profiles
from agent.rollout.executor.rollout import Rollout
from agent.rollout.intent.goal import way_back
from agent.rollout.system.health import left_by
from agent.rollout.triggers.route import refused_rollback, versions_on

_MEND = "Fix the cause and run `agentctl retry`, or set spec.version to a release that works."


def system_fault(rollout: Rollout) -> str:
    """Why the run halts, and what to do if the controllers are not going to be taken back."""
    failure = rollout.system.failure
    if not failure or rollout.run.cause:
        return failure and f"{failure}. {_MEND}"
    if not (rollout.system.broken_by_release and rollout.system.moved):
        return f"{failure}. No controller's new version changed that. {_MEND}"
    if refusal := _refusal(rollout):
        return f"{failure}. The controllers were not taken back. {refusal}"
    return f"{failure}."


def next_run(rollout: Rollout, halted: Run) -> Run | None:
    """The run that takes the controllers or a worker profile back, if one is due and safe."""
    system = rollout.system
    if halted.rollback:
        return None
    if not (system.failure and system.broken_by_release and system.moved):
        return _profiles_back(rollout, halted)
    kept = system.moved[0].status.kept
    if kept is None or _refusal(rollout):
        return None
    hosts = tuple(member.name for member in system.moved)
    return replace(
        way_back(rollout.goal, rollout.snapshot.stamp, kept.version, hosts),
        reason="SystemDown",
        restarts=len(system.moved),
        cause=f"On {system.moved[0].version}, {system.failure}",
        system=left_by(halted),
        images=halted.images,
        asked_by=MANAGER,
        previous=versions_on(hosts, rollout.snapshot),
    )


def _profiles_back(rollout: Rollout, halted: Run) -> Run | None:
    goal = rollout.goal
    if not profiles.broken(rollout) or goal.paused or goal.requests.abort:
        return None
    run = way_back(goal, rollout.snapshot.stamp, "", halted.hosts)
    run = replace(run, reason=halted.reason, cause=halted.message.rstrip("."), system=left_by(halted))
    return replace(run, old_profiles=halted.old_profiles, asked_by=MANAGER)


def kubelets_ahead(workers: list[Member], version: Version) -> list[str]:
    return [each.name for each in workers if each.kubelet and each.kubelet > version.minor]


def _refusal(rollout: Rollout) -> str:
    goal, snapshot, moved = rollout.goal, rollout.snapshot, rollout.system.moved
    by_hand = f"`agentctl rollback HOST` for each of {some(member.name for member in moved)}"
    for member in moved:
        if refusal := refused_rollback(member, member.name):
            return f"{refusal} {_MEND}"
    kept = {Version.of(each.status.kept.version) for each in moved if each.status.kept}
    oldest = min(filter(None, kept), default=None)
    if oldest and (ahead := kubelets_ahead(snapshot.workers, oldest)):
        return (
            f"The kubelet of {some(ahead)} would be ahead of them. "
            f"To take every host back, workers first, set spec.version to {oldest}."
        )
    # A controller's Node or API server may be down while its etcd member is not, but that cannot be known here.
    if ill := next((each for each in snapshot.controllers if each.trouble), None):
        return f"etcd could lose its quorum, since {ill.name} is down ({ill.trouble}). Fix it, then run {by_hand}."
    if len(kept) > 1:
        return f"They have kept different versions. Run {by_hand}."
    if goal.paused or goal.requests.abort or any(each.name in goal.requests.skip for each in moved):
        return f"A person has paused or aborted the run, or skipped one of them. Run {by_hand}."
    return ""
