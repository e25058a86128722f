"""The table of what a turn does to each kind of pod."""

from datetime import UTC, datetime, timedelta

import msgspec
import pytest

from agent.api import kinds
from agent.api.core import (
    DisruptionBudget,
    Lease,
    Node,
    PersistentVolume,
    PodOwner,
    StackWorkload,
    VolumeClaim,
)
from agent.api.upgrade import Drain
from agent.rollout.cluster.snapshot import Cluster, System, Workloads
from agent.rollout.drain.fates import NodeDrain
from tests.sim.api import merge
from tests.sim.pods import NAMESPACE, pod

NOW = datetime(2027, 1, 1, tzinfo=UTC)
READY = {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}
DOWN = {"status": {"conditions": []}}
CORDONED = {"spec": {"unschedulable": True}}
TAINTED = {"spec": {"taints": [{"key": "node-role.kubernetes.io/control-plane", "effect": "NoSchedule"}]}}
NEVER = {"restartPolicy": "Never"}
WAIT_FOR = {"waitFor": {"matchLabels": {"app": "p"}}}
ON_W1 = {
    "nodeSelectorTerms": [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["w1"]}]}]
}
PULLING = {
    "phase": "Pending",
    "conditions": [],
    "containerStatuses": [{"state": {"waiting": {"reason": "ErrImagePull"}}}],
}


def data(path="/data", *volumes, **empty_dir):
    return {
        "volumes": [{"name": "data", "emptyDir": empty_dir}, *volumes],
        "containers": [{"volumeMounts": [{"name": "data", "mountPath": path}]}],
    }


def fates(owner="ReplicaSet", spec=None, *, drain=None, other=READY, replicas=1, allowed=None, **more):
    """The pod's action and cause when containers keep running, and when they stop."""
    owners = [{"kind": owner, "name": "o", "uid": "1", "controller": True}] if owner else []
    metadata = {"name": "p", "namespace": NAMESPACE, "ownerReferences": owners, **more.get("metadata", {})}
    body = merge(pod("w1", "p"), {"metadata": metadata, "spec": spec or {}, "status": more.get("status", {})})
    selecting = {"metadata": {"namespace": NAMESPACE}, "spec": {"selector": {"matchLabels": {"app": "p"}}}}
    budget = selecting | {"status": {"disruptionsAllowed": allowed}}
    nodes = {"w1": READY | more.get("own", {})} | ({"w2": READY | other} if other else {})
    snapshot = Cluster(
        NOW,
        Lease(),
        nodes={name: msgspec.convert(n | {"metadata": {"name": name}}, Node) for name, n in nodes.items()},
        workloads=Workloads(
            (kinds.POD.decode(msgspec.json.encode(body)),),
            {"1": msgspec.convert({"spec": {"replicas": replicas}}, PodOwner)} if replicas else {},
            () if allowed is None else (msgspec.convert(budget, DisruptionBudget),),
            claims={f"{NAMESPACE}/local": msgspec.convert({"spec": {"volumeName": "pv"}}, VolumeClaim)},
            volumes={
                "pv": msgspec.convert({"spec": {"nodeAffinity": {"required": ON_W1}}}, PersistentVolume)
            },
        ),
        system=System(deployments=(msgspec.convert(selecting, StackWorkload),) if more.get("k0s") else ()),
    )
    policy, urgent = msgspec.convert(drain or {}, Drain), more.get("rollback", False)
    drains = (NodeDrain("w1", snapshot, policy, stop, urgent, NOW) for stop in (False, True))
    return tuple(f"{fate.action} {fate.cause}" for each in drains for fate in each.fates)


def both(fate):
    return (fate, fate)


TABLE = {
    "a Job's": (fates("Job"), ("Stay Job", "Wait Job")),
    "a Job's with a budget": (fates("Job", NEVER, allowed=1), ("Stay Job", "Wait Job")),
    "a Job's on the only Node": (fates("Job", other=None), ("Stay Job", "Wait Job")),
    "a Job's with no drain": (fates("Job", drain={"enabled": False}), both("Stay Job")),
    "a Job's that has ended": (fates("Job", status={"phase": "Succeeded"}), ()),
    "a Job's that cannot start": (fates("Job", status=PULLING), ("Stay Job", "Stay NotStarted")),
    "a Job's that came despite the cordon": (
        fates(
            "Job",
            {"tolerations": [{"operator": "Exists"}]},
            metadata={"creationTimestamp": NOW + timedelta(seconds=1)},
        ),
        ("Stay Job", "Wait Job"),
    ),
    "a Job's under force": (fates("Job", data(), drain={"force": True}), both("Evict Job")),
    "a Job's in a rollback": (fates("Job", rollback=True), both("Stay Job")),
    "waitFor": (fates(drain=WAIT_FOR), ("Stay WaitFor", "Wait WaitFor")),
    "waitFor, ending slowly": (
        fates(drain=WAIT_FOR, metadata={"deletionTimestamp": NOW + timedelta(hours=1)}),
        ("Stay WaitFor", "Wait WaitFor"),
    ),
    "waitFor under force": (fates(drain=WAIT_FOR | {"force": True}), both("Evict WaitFor")),
    "a CI runner": (fates(None, NEVER), ("Stay RunsOnce", "Wait RunsOnce")),
    "an instance manager": (fates("InstanceManager", NEVER, allowed=0), ("Stay RunsOnce", "Evict RunsOnce")),
    "an instance manager on the only Node": (
        fates("InstanceManager", NEVER, allowed=0, other=None),
        ("Stay RunsOnce", "Stay OnlyNode"),
    ),
    "the only replica's data": (fates(spec=data()), both("Stay OnlyCopy")),
    "a StatefulSet's data": (fates("StatefulSet", data(), replicas=3), both("Stay OnlyCopy")),
    "data of an operator's only pod": (fates("Cluster", data(), replicas=None), both("Stay OnlyCopy")),
    "data under force": (fates(None, data(), drain={"force": True}), both("Stay OnlyCopy")),
    "data beside /tmp": (fates(spec=data("/tmpl")), both("Stay OnlyCopy")),
    "one of two replicas": (fates(spec=data(), replicas=2), both("Evict Movable")),
    "files in /tmp": (fates(spec=data("/tmp")), both("Evict Movable")),
    "files under /var/run": (fates(spec=data("/var/run/app/")), both("Evict Movable")),
    "files in memory": (fates(spec=data(medium="Memory")), both("Evict Movable")),
    "a persistent volume": (
        fates(spec=data("/data", {"name": "v", "persistentVolumeClaim": {"claimName": "v"}})),
        both("Evict Movable"),
    ),
    "k0s's own": (fates(spec=data(), k0s=True), both("Evict Movable")),
    "data that may go": (fates(spec=data(), drain={"deleteEmptyDirData": True}), both("Evict Movable")),
    "files that may not go": (
        fates(spec=data("/tmp"), drain={"deleteEmptyDirData": False}),
        both("Hold EmptyDir"),
    ),
    "files that may not go, in a rollback": (
        fates(spec=data(), drain={"deleteEmptyDirData": False}, rollback=True),
        both("Stay EmptyDir"),
    ),
    "the other Node is tainted": (fates(other=TAINTED), ("Stay NoOtherNode", "EvictLast NoOtherNode")),
    "the other Node is cordoned": (fates(other=CORDONED), ("Stay NoOtherNode", "Hold NoOtherNode")),
    "the other Node is down": (fates(other=DOWN), ("Stay NoOtherNode", "Hold NoOtherNode")),
    "the other Node is down, in a rollback": (
        fates(other=DOWN, rollback=True),
        ("Stay NoOtherNode", "EvictLast NoOtherNode"),
    ),
    "a local volume": (
        fates("StatefulSet", {"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "local"}}]}),
        ("Stay NoOtherNode", "EvictLast NoOtherNode"),
    ),
    "no Node matches": (fates(spec={"nodeSelector": {"pool": "gone"}}), both("Hold Relabelled")),
    "a Job's on a relabelled Node": (
        fates("Job", {"nodeSelector": {"pool": "gone"}}),
        ("Hold Relabelled", "Wait Job"),
    ),
    "no owner, on a relabelled Node": (
        fates(None, {"nodeSelector": {"pool": "gone"}}),
        both("Stay Relabelled"),
    ),
    "its own Node stays cordoned": (fates(other=TAINTED, own=CORDONED), both("Stay NoNode")),
    "a DaemonSet's": (fates("DaemonSet", drain=WAIT_FOR | {"force": True}), both("Stay NodeBound")),
    "no owner": (fates(None), both("Stay NoOwner")),
    "on the only Node": (fates(other=None), both("Stay OnlyNode")),
    "any other": (fates(allowed=0), both("Evict Movable")),
    "any other in a rollback": (fates(allowed=1, rollback=True), both("Evict Movable")),
    "held by a budget in a rollback": (fates(allowed=0, rollback=True), both("Stay Budget")),
}


@pytest.mark.parametrize("case", TABLE)
def test_a_turn_spares_what_it_should(case):
    found, expected = TABLE[case]
    assert found == expected
