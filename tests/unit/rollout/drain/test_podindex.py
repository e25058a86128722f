import json
import random

from agent.api.kinds import POD
from agent.kube.cache import Cache
from agent.rollout.cluster.snapshot import PodIndex


def pod(name, dice):
    owner = {"kind": "ReplicaSet", "name": "app", "uid": dice.choice("ab"), "controller": True}
    return POD.decode(
        json.dumps(
            {
                "metadata": {"name": name, "namespace": "shop", "ownerReferences": [owner]},
                "spec": {"nodeName": dice.choice(("", "w1", "w2"))},
                "status": {"conditions": [{"type": "Ready", "status": dice.choice(("True", "False"))}]},
            }
        ).encode()
    )


def contents(index):
    by_node = {node: sorted(pods, key=lambda each: each.name) for node, pods in index.by_node.items()}
    return by_node, dict(index.ready_by_owner), dict(index.unready)


def test_an_index_that_follows_a_cache_equals_a_new_one_and_the_older_ones_stand():
    dice, cache = random.Random(0), Cache(None, POD, lambda: None)
    assert cache.changes() == ([], True)
    index = PodIndex()
    for _ in range(300):
        for name in dice.choices("pqrstu", k=dice.randrange(5)):
            cache.drop(f"shop/{name}") if dice.random() < 0.4 else cache.put(pod(name, dice))
        (changes, anew), older, was = cache.changes(), index, contents(index)
        index = index.changed(changes)

        assert (contents(index), anew) == (contents(PodIndex(cache.items().values())), False)
        assert contents(older) == was
        assert len(list(index)) == len(cache.items())
