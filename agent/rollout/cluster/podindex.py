"""An index of the cluster's pods by Node, by owner and by readiness."""

from collections import Counter
from collections.abc import Iterable, Iterator
from copy import copy
from itertools import chain

from agent.api.core import Pod


class PodIndex:
    """An immutable index of pods. `changed` derives the next index without looking at the unchanged pods."""

    def __init__(self, pods: Iterable[Pod] = ()) -> None:
        self.by_node: dict[str, list[Pod]] = {}
        self.ready_by_owner: Counter[str] = Counter()
        # The pods that are not Ready, by `namespace/name`.
        self.unready: dict[str, Pod] = {}
        for pod in pods:
            self.by_node.setdefault(pod.spec.node_name, []).append(pod)
            self._count(pod, 1)

    def __iter__(self) -> Iterator[Pod]:
        return chain.from_iterable(self.by_node.values())

    def changed(self, changes: Iterable[tuple[Pod | None, Pod | None]]) -> "PodIndex":
        """Return a new index with the changes applied.

        Each change pairs the pod object that this index holds with its new state. The first is None for a new
        pod, and the second is None for a deleted pod.
        """
        new = copy(self)
        new.by_node, new.unready = dict(self.by_node), dict(self.unready)
        new.ready_by_owner = self.ready_by_owner.copy()
        for old, pod in changes:
            if old:
                others = [each for each in new.by_node.pop(old.spec.node_name) if each is not old]
                new.by_node |= {old.spec.node_name: others} if others else {}
                new._count(old, -1)
            if pod:
                new.by_node[pod.spec.node_name] = [*new.by_node.get(pod.spec.node_name, ()), pod]
                new._count(pod, 1)
        return new

    def _count(self, pod: Pod, sign: int) -> None:
        if not pod.ready:
            if sign > 0:
                self.unready[pod.key] = pod
            else:
                del self.unready[pod.key]
        elif owner := pod.owner:
            self.ready_by_owner[owner.uid] += sign
            if not self.ready_by_owner[owner.uid]:
                del self.ready_by_owner[owner.uid]
