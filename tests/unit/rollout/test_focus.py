"""The simulation holds each focused decision against a whole one. These give it clusters with hosts to leave out."""

import random

import pytest

from agent.api import kinds
from agent.api.meta import NAMESPACE
from agent.api.upgrade import Phase
from agent.api.upgradekinds import UPGRADE
from agent.coordinator import loop
from agent.rollout.decide import decide_turns
from agent.rollout.executor.rollout import ZONE_LABEL
from agent.rollout.focus import Focus
from tests.sim import focus as check
from tests.sim.calm import calm
from tests.sim.cluster import NEW, OLD, SimCluster
from tests.sim.scenario import GATE, Scenario
from tests.sim.storm import Storm


def rolling(zones=1, **spec):
    """Just after the first grant that follows the canary."""
    names = [f"w{number:02}" for number in range(12)]
    cluster = SimCluster(" ".join(["c1", *names]), c1=NEW)
    for number, name in enumerate(names):
        cluster.label(name, {ZONE_LABEL: f"z{number % zones}"})
    cluster.apply(**{"version": NEW, "workers": {"maxUnavailable": 2}, **spec})
    return cluster.until(lambda: cluster.restarts and len(cluster.slots) == 2)


def focus_on(cluster):
    focus = Focus.of(decide_turns(cluster.snapshot())[1])
    assert focus
    return focus


def play_focused(cluster, focus, until=lambda: False):
    """With no whole decision, for as long as the focus holds. Gives the most hosts that one has looked at."""
    most = 0
    while not until() and (found := focus.decide(cluster.snapshot())):
        (writes, focus), before = found, (cluster.api.revision, cluster.steps)
        for write in filter(None, [*writes, *map(cluster.run_agent, cluster.machines)]):
            cluster.send(write)
        cluster.run_kubernetes()
        most = max(most, len(focus.notable))
        if (cluster.api.revision, cluster.steps) == before:
            break
    return most


@pytest.mark.parametrize("more", [{}, {"gates": [GATE]}, {"workers": {"maxUnavailable": "20%"}}])
def test_focused_decisions_alone_take_every_worker_through_in_order(more):
    cluster = rolling(zones=2, **more)

    most = play_focused(cluster, focus_on(cluster))

    assert {each.version for each in cluster.machines.values()} == {NEW}
    zones = [int(name[1:]) % 2 for name in cluster.restarts]
    assert (zones, most <= 6) == (sorted(zones), True)
    assert cluster.settle().status.phase is Phase.COMPLETE and cluster.at_rest


@pytest.mark.parametrize(
    "event",
    [
        lambda cluster: cluster.freeze(),
        lambda cluster: cluster.request(skip=("w09",)),
        lambda cluster: cluster.apply(paused=True),
        lambda cluster: cluster.apply("other", version=NEW),
        lambda cluster: cluster.api.remove(UPGRADE, "k0s"),
        lambda cluster: cluster.api.remove(kinds.HOST, "w11", NAMESPACE),
        lambda cluster: cluster.join("w99"),
        lambda cluster: cluster.leave("w11"),
        lambda cluster: cluster.api.put(kinds.HOST, "w11", {"status": {"journal": 9}}, NAMESPACE),
    ],
)
def test_what_is_out_of_the_ordinary_is_left_to_a_whole_decision(event):
    cluster = rolling()
    focus = focus_on(cluster)
    assert focus.decide(cluster.snapshot())

    event(cluster)

    assert focus.decide(cluster.snapshot()) is None


def test_workers_that_go_down_far_from_their_turn_use_the_budget_up():
    cluster = rolling()
    focus, going = focus_on(cluster), len(cluster.restarts)
    cluster["w10"].ill = cluster["w11"].ill = True

    play_focused(cluster, focus)

    assert len(cluster.restarts) == going


@pytest.mark.parametrize("seed", range(8))
def test_in_a_storm_it_sends_nothing_that_a_whole_decision_would_not(seed, monkeypatch):
    dice, decided, real = random.Random(seed), [], Focus.decide
    monkeypatch.setattr(Focus, "decide", lambda *args: decided.append(real(*args)) or decided[-1])
    cluster = rolling(zones=dice.choice((1, 2, 3)), healthTimeout="30s")
    for _ in range(3):
        storm = Storm(cluster.fork(), Scenario("workers", " ".join(cluster.machines), OLD, {}, []), dice)
        storm.blow(40)
        calm(storm, abort=True)

    assert any(decided)


def test_the_simulation_notices_a_focus_that_overlooks_a_change(monkeypatch):
    cluster = rolling()
    monkeypatch.setattr("agent.rollout.focus._changed_names", lambda was, now: iter(()))
    cluster["w10"].ill = cluster["w11"].ill = True
    monkeypatch.setattr(check, "require", lambda holds, *said: holds or pytest.fail("focus"))

    with pytest.raises(pytest.fail.Exception, match="focus"):
        cluster.settle()


def test_a_large_cluster_gets_a_whole_decision_from_time_to_time(monkeypatch):
    cluster, clock = rolling(), [0.0]

    def monotonic():
        clock[0] += 1
        return clock[0]

    monkeypatch.setattr(loop.time, "monotonic", monotonic)
    wholes = {}
    for large in (13, 14):
        monkeypatch.setattr(loop, "LARGE", large)
        one, wholes[large] = loop.DecisionPacer(), []
        for _ in range(45):
            one.decide(cluster.snapshot())
            wholes[large].append(one.whole)

    assert (sum(wholes[13]), all(wholes[14])) == (3, True)
