"""Whether a host can go back to a binary that it has kept."""

from agent.api.units import some
from agent.k0s.version import Version
from agent.rollout.cluster.snapshot import Member
from agent.rollout.executor.rollout import Rollout

_MEND = "Fix the cause and run `agentctl retry`, or set spec.version to a release that works."


def refused_rollback(member: Member, version: str = "") -> str:
    """Return why the host cannot go back to its kept binary of `version`, or "" if it can.

    If it has kept no such version, its previous binary is judged instead.
    """
    name, status, running = member.name, member.status, member.version
    kept = status.kept_of(version) or status.kept
    if status.unknown or status.agent is None:
        return f"The agent on {name} does not answer. Run `agentctl rollback --local` there."
    if kept is None or (running and (Version.of(kept.version) or running) >= running):
        return (
            f"{name} has kept no binary older than {running or 'its own'}, so it has nothing to go back to."
        )
    if kept.danger:
        return f"{name} cannot go back to {kept.version}: {kept.danger.rstrip('.')}."
    return ""


def kubelets_ahead(workers: list[Member], version: Version) -> list[str]:
    return [each.name for each in workers if each.kubelet and each.kubelet > version.minor]


def system_fault(rollout: Rollout) -> str:
    """Return the halt message for failed system pods, with a remedy unless the controllers go back
    automatically.
    """
    failure = rollout.system.failure
    if not failure or rollout.rules.repair:
        return failure and f"{failure}. {_MEND}"
    if not (rollout.system.broken_by_release and rollout.system.moved):
        return f"{failure}. No controller's new version changed that. {_MEND}"
    if refusal := refused_take_back(rollout):
        return f"{failure}. The controllers were not taken back. {refusal}"
    return f"{failure}."


def refused_take_back(rollout: Rollout) -> str:
    """Return why the controllers whose release broke the system pods cannot go back automatically, or ""."""
    goal, snapshot, moved = rollout.goal, rollout.snapshot, rollout.system.moved
    by_hand = f"`agentctl rollback HOST` for each of {some(member.name for member in moved)}"
    for member in moved:
        if refusal := refused_rollback(member):
            return f"{refusal} {_MEND}"
    kept = {Version.of(each.status.kept.version) for each in moved if each.status.kept}
    oldest = min(filter(None, kept), default=None)
    if oldest and (ahead := kubelets_ahead(snapshot.workers, oldest)):
        return (
            f"The kubelet of {some(ahead)} would be ahead of them. "
            "To take every host back, workers first, run `agentctl rollback --all`."
        )
    # A controller's Node or API server may be down while its etcd member is not, but that cannot be known here.
    if ill := next((each for each in snapshot.controllers if each.trouble), None):
        return f"etcd could lose its quorum, since {ill.name} is down ({ill.trouble}). Fix it, then run {by_hand}."
    if len(kept) > 1:
        return f"They have kept different versions. Run {by_hand}."
    if goal.requests.abort or any(each.name in goal.requests.skip for each in moved):
        return f"A person has aborted the run, or skipped one of them. Run {by_hand}."
    return ""
