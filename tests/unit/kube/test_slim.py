import json

import msgspec

from agent.api.core import Pod
from agent.api.kinds import POD


def body(name):
    owner = {"kind": "StatefulSet", "name": "db", "uid": "1", "controller": True}
    volumes = [
        {"name": "token", "projected": {}},
        {"name": "tmp", "emptyDir": {}},
        {"name": "cache", "ephemeral": {}},
        {"name": "data", "persistentVolumeClaim": {"claimName": "data"}},
    ]
    conditions = [{"type": "Initialized", "status": "True"}, {"type": "Ready", "status": "True"}]
    pod = {
        "metadata": {"name": name, "namespace": "shop", "labels": {"app": "db"}, "ownerReferences": [owner]},
        "spec": {
            "nodeName": "w1",
            "volumes": volumes,
            "tolerations": [{"operator": "Exists"}],
            "restartPolicy": "OnFailure",
            "containers": [{"volumeMounts": [{"name": each["name"], "mountPath": "/x"}]} for each in volumes],
        },
        "status": {"phase": "Running", "conditions": conditions},
    }
    return json.dumps(pod).encode()


def test_a_slim_pod_answers_as_the_whole_one_does():
    whole, slim = msgspec.json.decode(body("db-0"), type=Pod), POD.decode(body("db-0"))

    for asked in ("metadata", "ready", "ignores_cordon", "owner", "claims"):
        assert getattr(slim, asked) == getattr(whole, asked)
    assert (slim.spec.restart_policy, slim.spec.disk_mounts) == ("OnFailure", whole.spec.disk_mounts)
    assert [mount.name for each in slim.spec.containers for mount in each.volume_mounts] == ["tmp"]
    assert [volume.name for volume in slim.spec.volumes] == ["tmp", "cache", "data"]


def test_pods_of_one_owner_share_what_is_alike():
    one, other = POD.decode(body("db-0")), POD.decode(body("db-1"))

    assert one.status is other.status
    assert one.metadata.labels is other.metadata.labels
    assert one.spec.containers is other.spec.containers
    assert one.owner is other.owner
