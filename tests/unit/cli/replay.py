"""Serves a simulated cluster through the tests' API server, so that agentctl sees what real agents would write."""

from agent.api import kinds
from agent.api.meta import NAMESPACE, to_json
from agent.api.slots import LEASE_NAME
from agent.api.upgradekinds import FREEZE, UPGRADE


def publish(cluster, api):
    served = {
        kind.plural: {name: to_json(each) for name, each in cluster.api.list(kind).items()}
        for kind in (UPGRADE, kinds.HOST, kinds.NODE, FREEZE)
    }
    # The simulation has no election.
    held = {"holderIdentity": "c1", "leaseDurationSeconds": 15, "renewTime": cluster.api.now.isoformat()}
    lease = to_json(cluster.api.get(kinds.LEASE, LEASE_NAME, NAMESPACE)) | {"spec": held}
    api.objects |= served | {"leases": {LEASE_NAME: lease}}


def moments(cluster):
    """Plays the cluster for ever, and yields after each round in which everyone has worked once."""
    while True:
        for count, _ in enumerate(cluster.turns(), 1):
            if count % (len(cluster.machines) + 1) == 0:
                yield
        cluster.tick(min(cluster.next_event() or 10, 10))
