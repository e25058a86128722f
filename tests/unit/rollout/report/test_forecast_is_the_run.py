"""On generated clusters, the forecast says what the simulated run then does, with the hosts' real decisions."""

import dataclasses
import random
from collections import Counter

import msgspec
import pytest

from agent.api import kinds
from agent.api.core import Pod
from agent.api.errors import BadInput
from agent.api.meta import Metadata, to_json
from agent.api.upgrade import Phase, Upgrade, UpgradeSpec
from agent.api.validation import checked
from agent.api.waits import Code
from agent.rollout.cluster.snapshot import GateReading, Workloads
from agent.rollout.forecast import play
from agent.rollout.forecast.configdiff import fields_written_by_runs
from agent.rollout.forecast.preview import preview
from agent.rollout.forecast.standins import with_upgrade
from tests.sim.api import merge
from tests.sim.cluster import NEW, NEWER, OLD, SimCluster
from tests.sim.pods import NAMESPACE, pod
from tests.sim.promises import ZONE_LABEL
from tests.sim.scenario import BACK, GATE
from tests.sim.upkeep import PROFILE, stamp

LAYOUTS = ("s1", "c1 w1", "c1 w1 w2", "b1 w1 w2 w3", "c1 c2 b3", "c1 b2 b3 w1", "c1 w1 w2 w3 w4 w5")
CHANGES = ("minor", "minor", "hops", "revert", "static", "dynamic", "both", "config again", "directories")
CHANGES += ("restart", "reboot", "profile")
FLAWS = (
    *[""] * 7,
    "ill",
    "no agent",
    "stopped",
    "budget",
    "budget",
    "gate",
    "autopilot",
    "stranger",
    "other run",
)
CONFIG = {"spec": {"telemetry": {"enabled": False}}}


def draw(seed):
    dice = random.Random(seed)
    change, names = CHANGES[seed % len(CHANGES)], dice.choice(LAYOUTS)
    cluster = SimCluster(names, BACK if change == "hops" else OLD)
    cluster.pace, cluster.etcd_leader = 3, dice.choice(cluster.etcd_members)
    spec = {
        "probation": dice.choice(("0s", "20s")),
        "workers": {"maxUnavailable": dice.choice((1, 1, 2, "50%")), "probation": dice.choice(("0s", "7s"))},
    }
    if change in ("minor", "hops", "both", "revert"):
        spec["version"] = OLD if change == "revert" else NEW
    if change in ("static", "dynamic", "both", "config again"):
        spec["config"] = CONFIG
    if change in ("directories", "config again"):
        spec["directories"] = [{"path": "/opt/a"}]
    if change in ("restart", "reboot", "profile"):
        cluster.upkeep = True
        for machine in cluster.machines.values():
            machine.signal = dice.random() < 0.6
            machine.crash_agent()
        wishes = {"restart": {"after": stamp(cluster.wait(60))}, "reboot": {"whenNeeded": True}}
        spec |= {change: wishes[change]} if change in wishes else {"config": PROFILE}
    if change == "dynamic":
        cluster.api.put(
            kinds.CLUSTER_CONFIG, "k0s", {"spec": {"telemetry": {"enabled": True}}}, "kube-system"
        )
        for machine in cluster.machines.values():
            machine.facts = msgspec.structs.replace(machine.facts, dynamic_config=machine.role.controls)
    if change in ("revert", "config again"):
        cluster.apply(**({"version": NEW} if change == "revert" else {"config": CONFIG})).settle()
    _furnish(cluster, spec, dice)
    _spoil(cluster, spec, dice.choice(FLAWS), dice.choice(names.split()))
    return cluster.settle(), spec


def _furnish(cluster, spec, dice):
    nodes = sorted(cluster.api.list(kinds.NODE))
    if len(nodes) > 1 and dice.random() < 0.5:
        cluster.apps.deploy("web", nodes[-2:], min_available=1)
    if dice.random() < 0.3:
        spec["workers"]["zoneOrder"] = ["b"]
        for name in nodes:
            cluster.label(name, {ZONE_LABEL: dice.choice("ab")})
    for machine in cluster.machines.values():
        machine.drain_hooks = "pass" if dice.random() < 0.2 else None
    options = {
        "maxDownloads": 1,
        "gates": [GATE],
        "windows": [{"start": "02:00", "end": "06:00"}],
        "hosts": {"names": dice.sample(sorted(cluster.machines), max(len(cluster.machines) - 1, 1))},
    }
    spec |= {name: value for name, value in options.items() if dice.random() < 0.2}


def _spoil(cluster, spec, flaw, name):
    if flaw == "ill":
        cluster[name].ill = True
    elif flaw == "stopped":
        cluster[name].stop_k0s()
    elif flaw == "no agent":
        cluster.join("w9").agent_runs = False
    elif flaw == "budget":
        cluster.apps.deploy("db", sorted(cluster.api.list(kinds.NODE))[:2][-1:], min_available=1)
    elif flaw == "gate":
        spec["gates"], cluster.gate_closed = [GATE], "a volume is degraded"
    elif flaw == "autopilot":
        cluster.api.put(kinds.AUTOPILOT_PLAN, "autopilot", {"status": {"state": "Schedulable"}})
    elif flaw == "stranger":
        cluster.live_controllers = ("c9",)
    elif flaw == "other run":
        cluster.apply("other", version=NEWER, paused=True, hosts={"names": [name]})


def seen(cluster, spec):
    """The Upgrade as it would be stored, and all that a forecast reads."""
    before = cluster.upgrade()
    spec = checked(msgspec.convert(merge(to_json(before.spec) if before else {}, spec), UpgradeSpec))
    pods, budgets = (tuple(cluster.api.list(kind).values()) for kind in (kinds.POD, kinds.BUDGET))
    return Upgrade(Metadata("k0s"), spec), dataclasses.replace(
        cluster.snapshot(),
        workloads=Workloads(pods, {}, budgets),
        cluster_config=cluster.api.list(kinds.CLUSTER_CONFIG).get("k0s"),
        autopilot_plan=cluster.api.get(kinds.AUTOPILOT_PLAN, "autopilot"),
        gate_readings=tuple(GateReading(gate, (), cluster.gate_closed) for gate in spec.gates),
    )


def run(cluster, spec):
    """Gives the restarts, each with the version that it started, and the seconds of probation."""
    restarts, seconds, starts = [], 0, {name: each.starts for name, each in cluster.machines.items()}
    cluster.apply(**spec)
    while True:
        for _ in cluster.turns():
            for name, machine in cluster.machines.items():
                if machine.starts != starts[name]:
                    starts[name] = machine.starts
                    restarts.append((name, machine.version))
        codes = {code for code, _ in cluster.waits}
        if cluster.busy:
            seconds += (pause := cluster.next_event())
            cluster.tick(pause)
        elif Code.WINDOW in codes:
            cluster.tick(3600)
        else:
            return restarts, seconds


@pytest.mark.parametrize("seed", range(120))
def test_the_forecast_has_the_restarts_the_waits_and_the_probation_of_the_run(seed):
    cluster, spec = draw(seed)
    upgrade, snapshot = seen(cluster, spec)

    restarts, seconds = run(cluster, spec)

    status = cluster.status
    if status.phase is Phase.HALTED and not restarts:
        with pytest.raises(BadInput) as raised:
            preview(upgrade, snapshot)
        assert raised.value.cause == status.message
        return
    found = preview(upgrade, snapshot)
    listed = [(each.host, each.version) for each in found.restarts[: found.blocked_after]]
    # Of workers that go together, the one with least to drain restarts first.
    arranged = list if spec["workers"]["maxUnavailable"] == 1 else Counter
    assert arranged(listed) == arranged(restarts)
    assert {(each.code, each.host) for each in found.blockers} == set(cluster.waits)
    assert bool(found.blockers) == (status.phase is not Phase.COMPLETE)
    if not found.blockers:
        assert found.least_seconds == pytest.approx(seconds, abs=len(restarts))
    # As a large cluster is played.
    hurried = play.play(
        "k0s", with_upgrade(snapshot, upgrade), fields_written_by_runs(snapshot), one_by_one=0
    )
    assert hurried.restarts == listed
    assert {(each.code, each.host) for each in hurried.stuck} == set(cluster.waits)
    assert found.blockers or hurried.seconds == found.least_seconds


def large(workers):
    """One real worker's objects, under many names, each with ten pods."""
    cluster = SimCluster("c1 c2 c3 w1")
    snapshot, names = cluster.snapshot(), [f"w{number:04}" for number in range(workers)]
    owner = ("ReplicaSet", Upgrade(Metadata("web", uid="web")))

    def named(model, name):
        return msgspec.structs.replace(model, metadata=msgspec.structs.replace(model.metadata, name=name))

    hosts = {name: host for name, host in snapshot.hosts.items() if name != "w1"}
    pods = (
        merge(pod(name, "web", owner), {"metadata": {"name": f"{name}-{number}", "namespace": NAMESPACE}})
        for name in names
        for number in range(10)
    )
    return dataclasses.replace(
        snapshot,
        hosts=hosts | {name: named(snapshot.hosts["w1"], name) for name in names},
        nodes={name: named(snapshot.nodes["w1"], name) for name in names},
        workloads=Workloads(tuple(msgspec.convert(each, Pod) for each in pods)),
    )


def test_a_thousand_hosts_take_few_decisions_and_keep_their_order_and_pace(monkeypatch):
    decisions, decide = [], play.decide
    monkeypatch.setattr(play, "decide", lambda snapshot: decisions.append(1) or decide(snapshot))
    spec = {"version": NEW, "probation": "60s", "workers": {"maxUnavailable": 7, "probation": "10s"}}

    found = preview(Upgrade(Metadata("k0s"), msgspec.convert(spec, UpgradeSpec)), large(1000))

    assert found.order == ("c1", "c2", "c3", *(f"w{number:04}" for number in range(1000)))
    # The controllers and the canary, then 999 workers in 143 rounds.
    assert (found.blockers, found.least_seconds) == ((), 4 * 60 + 143 * 10)
    assert len(decisions) < 100
