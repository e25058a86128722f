"""Tells a schedule as it happens: a line for each fault, each leg of a switch, and each change to an object."""

from agent.api import kinds
from agent.api.meta import GROUP
from agent.api.requests import REQUESTS_ANNOTATION
from agent.api.slots import read_ledger
from agent.api.upgradekinds import FREEZE, UPGRADE


def _upgrade(upgrade):
    status, run = upgrade.status, upgrade.status.run
    return {
        "wants": upgrade.spec.version,
        "requests": upgrade.metadata.annotations.get(REQUESTS_ANNOTATION),
        "run": run and " ".join((str(run.id), "to", *run.path, run.version)),
        "phase": status.phase,
        "says": status.message,
    }


def _host(host):
    spec, status = host.spec, host.status
    return {
        "step": spec.step and f"{spec.step.hash[:6]} {spec.step.version}",
        "order": str(spec.order.mark),
        "draining": spec.draining,
        "phase": status.phase,
        "runs": status.version,
        "healthy": status.healthy,
        "reports": status.step and status.step.hash[:6] + " done" * status.step.done,
        "answer": status.order and f"{status.order.outcome} {status.order.id}",
    }


def _node(node):
    ours = {key.partition("/")[2]: text for key, text in node.metadata.annotations.items() if GROUP in key}
    kubelet = node.status.node_info.kubelet_version
    return {"ready": node.ready, "kubelet": kubelet, "unschedulable": node.spec.unschedulable, **ours}


def _lease(lease):
    ledger = read_ledger(lease)
    return {
        "slots": [f"{each.host} {each.id}" for each in ledger.slots],
        "halts": [each.run for each in ledger.halts],
    }


_SUMMARIES = {
    UPGRADE: _upgrade,
    FREEZE: lambda freeze: {"phase": freeze.status.phase},
    kinds.HOST: _host,
    kinds.NODE: _node,
    kinds.LEASE: _lease,
    kinds.POD: lambda pod: {"on": pod.spec.node_name, "ready": pod.ready},
}


def follow(cluster, out):
    """Tell `out` how things stand, and from then on what changes. `@` gives an object's version."""
    known = {}

    def say(line):
        out(f"{cluster.uptime:7.0f} s  {line}")

    def changed(kind, name, stored):
        if kind not in _SUMMARIES:
            return
        old, new = known.get((kind, name), {}), _SUMMARIES[kind](stored) if stored else {}
        known[kind, name] = new
        news = [f"{key}={new.get(key)}" for key in old | new if old.get(key) != new.get(key)]
        told = f"@{stored.metadata.resource_version} {', '.join(news)}" if stored else "is gone"
        say(f"{kind.name} {name} {told}")

    for kind in _SUMMARIES:
        for name, stored in cluster.api.list(kind).items():
            changed(kind, name, stored)
    cluster.say = say
    # First, so that the write which breaks a promise is told before it is judged.
    cluster.api.watchers.insert(0, changed)
