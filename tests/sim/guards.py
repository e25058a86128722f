"""Proof that the simulation can fail: with any one guard of the product removed, some schedule must notice."""

import re
from unittest import mock

from msgspec.structs import replace

from agent.host.decide import legs, orders, verdict
from agent.host.decide.orders import Answer
from agent.plan import writes
from agent.plan.drain import sequence
from agent.plan.gates import conditions
from agent.plan.report import status
from agent.plan.run.rollout import Rollout
from agent.plan.slots import protocol, turns
from agent.plan.slots.turns import Turns
from agent.plan.snapshot import Snapshot
from tests.sim.promises import Violation
from tests.sim.scenario import scenario
from tests.sim.schedule import SEEDS_PER_SCENARIO, Schedule


def _without_compare_and_swap(kind):
    def patch(of_kind, *arguments):
        write = writes.patch(of_kind, *arguments)
        if of_kind.name == kind:
            del write.body["metadata"]["resourceVersion"]
        return write

    return protocol, "patch", patch


def _without_gate(gate):
    return conditions, "GATES", tuple(each for each in conditions.GATES if each is not gate)


def _begin_at_once(*arguments, answer=orders.answer):
    reply = answer(*arguments)
    return Answer.BEGIN if reply is Answer.ACCEPT else reply


def _lift_any_cordon(*arguments, uncordon=protocol._uncordon):
    write = uncordon(*arguments)
    write.body["spec"] = {"unschedulable": None}
    return write


def _forget_waits(goal, known, phase, waits, now, waiting=status._waiting):
    return waiting(goal, known, phase, (), now)


def _without_spares(*arguments, step=Rollout._step):
    return replace(step(*arguments), spares=())


def _never_late(wait, now):
    return False


# By name: what to patch, and what may break.
GUARDS = {
    "every host is ready first": ((Turns, "preparing", False), "promise 1"),
    "every stop is staged first": ((Rollout, "_step", _without_spares), "promise 1"),
    "the Lease's compare-and-swap": (_without_compare_and_swap("Lease"), "promise 2|cordons|rest"),
    "the Node's compare-and-swap": (_without_compare_and_swap("Node"), "promise 2|cordons|rest"),
    "the Host's compare-and-swap": (_without_compare_and_swap("Host"), "promise 2|rest"),
    "accept before acting": ((orders, "answer", _begin_at_once), "promise 2"),
    "slots within the budget": ((turns, "worker_budget", lambda rollout: 99), "promise 2"),
    "other controllers are healthy": (_without_gate(conditions._other_controllers), "promise 2"),
    "workers that are down count": (_without_gate(conditions._budget), "promise 2"),
    "the skew policy": (_without_gate(conditions._skew), "skew"),
    "one zone at a time": ((turns, "zone_of", lambda member: ""), "zones"),
    "the download queue": ((turns, "queued", lambda rollout: {}), "downloads"),
    "windows": ((conditions, "window_wait", lambda *seen: None), "windows"),
    "gates": ((conditions, "gate_wait", lambda rollout: None), "gates"),
    "gates are read after each turn": ((Snapshot, "turns_ended", ()), "gates"),
    "before-drain hooks": ((sequence, "_hooks", lambda *seen: None), "hooks"),
    "the autoscaler is held off": ((protocol, "scale_down_held", lambda node: {}), "neighbours"),
    "only our cordon is lifted": ((protocol, "_uncordon", _lift_any_cordon), "cordons"),
    "an ill k0s is put back": (
        (verdict, "_unhealthy", lambda *seen: verdict._healthy(*seen[:3])),
        "promise 3",
    ),
    "no way back past a migration": ((legs, "no_way_back", lambda *seen: ""), "promise 3"),
    "done is observed": ((Rollout, "switched", lambda run, member: bool(run.report(member))), "promise 4"),
    "waits are shown": ((status, "_waiting", _forget_waits), "promise 5"),
    "a late wait stalls the run": ((status, "_stalls", _never_late), "promise 5"),
}
# A search takes this many seeds of each scenario, and so many scenarios.
SEEDS, SCENARIOS = 10, 1000


def catch(name, first=0):
    """The first seed from `first` on whose schedule breaks without that guard, as it should. None if none does."""
    removal, breaks = GUARDS[name]
    scenarios = range(first // SEEDS_PER_SCENARIO, first // SEEDS_PER_SCENARIO + SCENARIOS)
    seeds = (each * SEEDS_PER_SCENARIO + at for each in scenarios for at in range(SEEDS))
    scenario.cache_clear()
    try:
        with mock.patch.object(*removal):
            return next((seed for seed in seeds if seed >= first and _breaks(seed, breaks)), None)
    finally:
        scenario.cache_clear()


def _breaks(seed, promises):
    try:
        Schedule(seed).run()
    except Violation as violation:
        return bool(re.match(f"({promises}):", str(violation)))
    return False
