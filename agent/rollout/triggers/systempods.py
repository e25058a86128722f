"""The trigger for a run that restarts no host, and only watches k0s's system pods."""

from agent.api.meta import MANAGER
from agent.api.run import Plan, Rules, RunPhase, Trigger, Work
from agent.api.units import some
from agent.rollout.cluster.snapshot import Snapshot
from agent.rollout.intent.goal import Goal, rolled_back_locally
from agent.rollout.system import unproven


def rollout_resumed(goal: Goal, snapshot: Snapshot) -> Plan | None:
    """Plan a run to watch the rollout of system pods that a dead Node had held back.

    The run is due once that Node is Ready again or deleted. Until then, no pod needs watching.
    """
    last = goal.run
    if last is None or last.phase is not RunPhase.COMPLETE or last.rollback:
        return None
    # While a controller is down, it cannot be told whether the controllers still run the unproven release.
    if not all(each.version for each in snapshot.controllers):
        return None
    rollout = unproven.standing(last, snapshot)
    if rollout is None or not (nodes := unproven.returned(rollout, snapshot)):
        return None
    if goal.failure_after_completion or rolled_back_locally(goal, snapshot):
        return None
    settled = set(last.covered).intersection(goal.selection.hosts)
    return Plan(
        trigger=Trigger.SYSTEM_PODS,
        due=f"the system pods of {rollout.version} no longer wait for {some(nodes)}",
        asked_by=MANAGER,
        restart_after=last.restart_after,
        reboot_after=last.reboot_after,
        work=Work(),
        # Kubernetes replaces the pods whatever windows and freezes say.
        rules=Rules(scheduled=False, may_lower=False),
        settled=tuple(sorted(settled)),
        absent=tuple(name for name in last.absent if name in settled),
    )
