"""Finds the pod outages that a host's turn would cause, and that must keep the turn from beginning."""

from collections import defaultdict

from agent.api.core import Pod
from agent.api.units import some
from agent.api.waits import Code, Wait
from agent.rollout.drain.fates import Action, Cause, NodeDrain
from agent.rollout.drain.pods import covering_budgets


def forbidden_outage(drain: NodeDrain) -> Wait | None:
    """Return a wait if the turn would take down pods that must stay up.

    The coordinator checks this before the cordon, and again until the host has accepted its order to restart.
    """
    return _relabelled(drain) or _no_other_node(drain) or _over_budget(drain)


def _relabelled(drain: NodeDrain) -> Wait | None:
    held = [
        fate.pod.key for fate in drain.fates if (fate.action, fate.cause) == (Action.HOLD, Cause.RELABELLED)
    ]
    if not held:
        return None
    reason = (
        f"a restarted kubelet would kill {some(held)}, "
        "since the Node no longer matches their node selector or node affinity"
    )
    remedy = "Give the Node its labels back, or delete these pods yourself."
    return Wait(Code.NO_OTHER_NODE, reason, remedy, drain.host)


def _no_other_node(drain: NodeDrain) -> Wait | None:
    held = [fate for fate in drain.fates if (fate.action, fate.cause) == (Action.HOLD, Cause.NO_OTHER_NODE)]
    if not held:
        return None
    obstacles = "; ".join(dict.fromkeys(fate.obstacle or "" for fate in held))
    reason = f"no other Node would take {some(fate.pod.key for fate in held)} while {obstacles}"
    remedy = (
        "Uncordon or repair that Node, or delete the Node if it is gone for good. "
        "To accept the outage, leave these pods out with drain.podSelector."
    )
    return Wait(Code.NO_OTHER_NODE, reason, remedy, drain.host)


def exceeded_budgets(drain: NodeDrain) -> dict[str, list[Pod]]:
    """Return the disruption budgets that would be exceeded by pods that stay and go down with the host.

    The result maps each budget's `namespace/name` to those pods. Pods that will be evicted are left to the
    Eviction API, because Rook and CloudNativePG relax a budget only once a drain begins.
    """
    if not drain.containers_stop or drain.urgent or drain.policy.disable_eviction:
        return {}
    down, allowed = defaultdict(list), {}
    for fate in drain.fates:
        if fate.cause in (Cause.ONLY_COPY, Cause.NO_NODE) and fate.pod.ready:
            for budget in covering_budgets(fate.pod, drain.snapshot.workloads):
                down[budget.key].append(fate.pod)
                allowed[budget.key] = budget.status.disruptions_allowed
    return {key: pods for key, pods in sorted(down.items()) if len(pods) > allowed[key]}


def _over_budget(drain: NodeDrain) -> Wait | None:
    if not (exceeded := exceeded_budgets(drain)):
        return None
    pods = some(dict.fromkeys(pod.key for pods in exceeded.values() for pod in pods))
    reason = (
        f"{pods} cannot move and would be down with this host, "
        f"which disruption budget {some(exceeded)} does not allow"
    )
    remedy = "Relax the budget, or move these pods and their data to another Node yourself."
    return Wait(Code.DISRUPTION_BUDGET, reason, remedy, drain.host)
