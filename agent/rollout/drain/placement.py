"""Predicts whether a Node would accept a pod's replacement.

Free resources and other pods are not considered. They change from moment to moment, so they are left to the
scheduler.
"""

import operator
from collections.abc import Iterable

from agent.api.core import Node, NodeRequirement, NodeTerm, PersistentVolume, Pod, Toleration
from agent.api.meta import Json
from agent.api.slots import CORDON_ANNOTATION

# Taints with these prefixes reflect a Node's condition or its cordon, and disappear together with it.
_TEMPORARY_TAINTS = ("node.kubernetes.io/", "node.cloudprovider.kubernetes.io/")
# Kubernetes removes these taints a moment after their cause has gone, so the cause is checked in their place.
_LAGGING = tuple(f"node.kubernetes.io/{name}" for name in ("unschedulable", "not-ready", "unreachable"))


def suits(node: Node, pod: Pod, volumes: Iterable[PersistentVolume] = ()) -> bool:
    """Whether the pod's selector, affinity, tolerations and volumes allow this Node while it is in service."""
    return (
        selects(pod, node)
        and all(_fits_any(volume.node_terms, node) for volume in volumes)
        and all(key.startswith(_TEMPORARY_TAINTS) for key in _untolerated_taints(node, pod))
    )


def selects(pod: Pod, node: Node) -> bool:
    """Whether the Node has the labels that the pod's node selector and node affinity ask for."""
    selected = pod.spec.node_selector.items() <= node.metadata.labels.items()
    return selected and _fits_any(pod.spec.node_terms, node)


def _fits_any(terms: tuple[NodeTerm, ...], node: Node) -> bool:
    return not terms or any(_fits(term, node) for term in terms)


def out_of_service(node: Node, pod: Pod, in_turn: bool) -> str | None:
    """Return why a Node that suits the pod would not accept it now, or None if it would."""
    if in_turn:
        return f"{node.name} is in its own turn"
    if not node.ready:
        return f"{node.name} is not Ready"
    if cordoned_by_others(node, pod):
        return f"{node.name} is cordoned"
    taints = (key for key in _untolerated_taints(node, pod) if key not in _LAGGING)
    return next((f"{node.name} has the taint {key}" for key in taints), None)


def cordoned_by_others(node: Node, pod: Pod) -> bool:
    """Return whether someone else's cordon keeps the pod off the Node. Such a cordon stays after the Node's turn."""
    ours = CORDON_ANNOTATION in node.metadata.annotations
    return node.spec.unschedulable and not ours and not pod.ignores_cordon


def _fits(term: NodeTerm, node: Node) -> bool:
    held = [_requirement_matches(each, node.metadata.labels) for each in term.match_expressions]
    held += [_requirement_matches(each, {"metadata.name": node.name}) for each in term.match_fields]
    # An empty term matches no Node.
    return bool(held) and all(held)


def _requirement_matches(requirement: NodeRequirement, labels: dict[str, str]) -> bool:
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
    # Assume that an unknown operator, which a later Kubernetes may add, matches.
    return True


def _untolerated_taints(node: Node, pod: Pod) -> list[str]:
    return [
        taint.get("key", "")
        for taint in node.spec.taints
        if taint.get("effect") != "PreferNoSchedule"
        and not any(_tolerates(each, taint) for each in pod.spec.tolerations)
    ]


def _tolerates(toleration: Toleration, taint: Json) -> bool:
    named = toleration.key in ("", taint.get("key")) and toleration.effect in ("", taint.get("effect"))
    return named and (toleration.operator not in ("", "Equal") or toleration.value == taint.get("value", ""))
