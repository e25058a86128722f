"""Shrinks pods in memory, because the coordinator holds every pod of the cluster.

Pods share the values that they have in common, and drop the fields that the agent never reads.
"""

import sys
from collections.abc import Hashable
from functools import lru_cache
from typing import TypeVar, cast

from msgspec.structs import replace

from agent.api.core import Container, Pod, PodSpec, PodStatus

H = TypeVar("H", bound=Hashable)

# A small cache is enough, since the API lists the pods of one owner together.
_REMEMBERED = 256
_NO_ANNOTATIONS: dict[str, str] = {}


@lru_cache(_REMEMBERED)
def _first_seen(value: Hashable) -> Hashable:
    return value


def _shared(value: H) -> H:
    return cast(H, _first_seen(value))


@lru_cache(_REMEMBERED)
def _labels(pairs: tuple[tuple[str, str], ...]) -> dict[str, str]:
    return {sys.intern(key): value for key, value in pairs}


def slim_pod(pod: Pod) -> Pod:
    metadata, spec, status = pod.metadata, pod.spec, pod.status
    metadata = replace(
        metadata,
        namespace=sys.intern(metadata.namespace),
        labels=_labels(tuple(metadata.labels.items())),
        annotations=_NO_ANNOTATIONS,
        owner_references=_shared(metadata.owner_references),
    )
    # A drain cares only about emptyDir volumes and claims.
    volumes = tuple(v for v in spec.volumes if v.empty_dir or v.ephemeral or v.persistent_volume_claim)
    # A pod with a Node needs only its Ready condition, and a pod without one needs only the scheduler's message.
    kept = "Ready" if spec.node_name else "PodScheduled"
    readiness = tuple(each for each in status.conditions if each.type == kept)
    selector, affinity = _labels(tuple(spec.node_selector.items())), _shared(spec.affinity)
    # Of the containers, only the mounts that may hold data are read.
    containers = _shared((Container(mounts),)) if (mounts := spec.disk_mounts) else ()
    node, restart_policy = sys.intern(spec.node_name), sys.intern(spec.restart_policy)
    spec = PodSpec(
        node, _shared(spec.tolerations), _shared(volumes), selector, affinity, restart_policy, containers
    )
    status = PodStatus(status.phase, readiness, container_statuses=() if pod.ready else status.containers)
    return Pod(metadata, spec, _shared(status))
