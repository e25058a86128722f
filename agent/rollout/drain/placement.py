"""Whether any Node could take a pod again, once the run has lifted its cordons."""

import operator
from collections.abc import Iterable

from agent.api.core import Node, NodeRequirement, NodeTerm, Pod, Toleration
from agent.api.meta import Json
from agent.api.slots import CORDON_ANNOTATION
from agent.api.units import some

# These taints follow a Node's condition or its cordon, and pass with it.
_PASSING = ("node.kubernetes.io/", "node.cloudprovider.kubernetes.io/")


def why_homeless(pod: Pod, nodes: Iterable[Node]) -> str:
    """Empty if some Node could. Room and the other pods are left to the scheduler, since they change."""
    obstacles: set[str] = set()
    for node in nodes:
        if _selects(pod, node):
            if not (found := _obstacles(pod, node)):
                return ""
            obstacles.update(found)
    if obstacles:
        return f"it is kept off every Node that it may run on, by {some(sorted(obstacles))}"
    wanted = some(f"{key}={value}" for key, value in pod.spec.node_selector.items())
    rules = [f"node selector {wanted}" if wanted else "", "node affinity" if pod.spec.node_terms else ""]
    return f"no Node matches its {' and '.join(filter(None, rules))}" if any(rules) else ""


def _obstacles(pod: Pod, node: Node) -> list[str]:
    found = [
        f"the taint {each.get('key')}:{each.get('effect')}" for each in node.spec.taints if _bars(each, pod)
    ]
    # A cordon that someone else set stays after the turn.
    if (
        node.spec.unschedulable
        and CORDON_ANNOTATION not in node.metadata.annotations
        and not pod.ignores_cordon
    ):
        found.append(f"someone else's cordon of {node.name}")
    return found


def _selects(pod: Pod, node: Node) -> bool:
    terms = pod.spec.node_terms
    selected = pod.spec.node_selector.items() <= node.metadata.labels.items()
    return selected and (not terms or any(_fits(term, node) for term in terms))


def _fits(term: NodeTerm, node: Node) -> bool:
    held = [_holds(each, node.metadata.labels) for each in term.match_expressions]
    held += [_holds(each, {"metadata.name": node.name}) for each in term.match_fields]
    # An empty term matches no Node.
    return bool(held) and all(held)


def _holds(requirement: NodeRequirement, labels: dict[str, str]) -> bool:
    value = labels.get(requirement.key)
    match requirement.operator:
        case "In" | "NotIn":
            return (value in requirement.values) == (requirement.operator == "In")
        case "Exists" | "DoesNotExist":
            return (value is not None) == (requirement.operator == "Exists")
        case "Gt" | "Lt":
            compare = operator.gt if requirement.operator == "Gt" else operator.lt
            try:
                return bool(compare(int(value or ""), int("".join(requirement.values))))
            except ValueError:
                return False
    # One that a later Kubernetes has added.
    return True


def _bars(taint: Json, pod: Pod) -> bool:
    if taint.get("effect") == "PreferNoSchedule" or taint.get("key", "").startswith(_PASSING):
        return False
    return not any(_tolerates(each, taint) for each in pod.spec.tolerations)


def _tolerates(toleration: Toleration, taint: Json) -> bool:
    named = toleration.key in ("", taint.get("key")) and toleration.effect in ("", taint.get("effect"))
    return named and (toleration.operator not in ("", "Equal") or toleration.value == taint.get("value", ""))
