"""A sample of the simulation, and proof that it can fail: it notices each guard that is removed."""

import json
from collections import Counter

import pytest

from agent.host import orders
from agent.host.orders import Answer
from agent.host.switch import verdict
from agent.plan import gates, slots, status, turns, writes
from agent.plan.rollout import Rollout
from agent.plan.turns import Turns
from tests.sim.__main__ import main
from tests.sim.promises import Violation
from tests.sim.schedule import Schedule


def _without_compare_and_swap(kind):
    def patch(of_kind, *arguments):
        write = writes.patch(of_kind, *arguments)
        if of_kind.name == kind:
            del write.body["metadata"]["resourceVersion"]
        return write

    return slots, "patch", patch


def _without_gate(gate):
    return gates, "GATES", tuple(each for each in gates.GATES if each is not gate)


def _begin_at_once(*arguments, answer=orders.answer):
    reply = answer(*arguments)
    return Answer.BEGIN if reply is Answer.ACCEPT else reply


def _lift_any_cordon(*arguments, uncordon=slots._uncordon):
    write = uncordon(*arguments)
    write.body["spec"] = {"unschedulable": None}
    return write


def _forget_waits(goal, known, phase, waits, now, waiting=status._waiting):
    return waiting(goal, known, phase, (), now)


# By name: what to patch, what may break, and the seed at which the search starts. That seed only saves time:
# after a change to the decisions, a later one may be the first to show the break.
GUARDS = {
    "every host is ready first": ((Turns, "preparing", False), "promise 1", 6),
    "the Lease's compare-and-swap": (_without_compare_and_swap("Lease"), "promise 2|cordons|rest", 0),
    "the Node's compare-and-swap": (_without_compare_and_swap("Node"), "promise 2|cordons|rest", 0),
    "the Host's compare-and-swap": (_without_compare_and_swap("Host"), "promise 2|rest", 38),
    "accept before acting": ((orders, "answer", _begin_at_once), "promise 2", 26),
    "slots within the budget": ((turns, "worker_budget", lambda rollout: 99), "promise 2", 16),
    "other controllers are healthy": (_without_gate(gates._other_controllers), "promise 2", 0),
    "workers that are down count": (_without_gate(gates._budget), "promise 2", 84),
    "only our cordon is lifted": ((slots, "_uncordon", _lift_any_cordon), "cordons", 0),
    "an ill k0s is put back": (
        (verdict, "_unhealthy", lambda *seen: verdict._healthy(*seen[:3])),
        "promise 3",
        0,
    ),
    "done is observed": ((Rollout, "switched", lambda run, member: bool(run.report(member))), "promise 4", 0),
    "waits are shown": ((status, "_waiting", _forget_waits), "promise 5", 0),
}


def test_a_sample_of_schedules_keeps_the_promises():
    counts = sum((Schedule(seed).run() for seed in range(50)), Counter())

    assert min(counts[each] for each in ("Complete", "Halted", "restarts in a storm")) >= 5


def test_a_seed_always_plays_the_same():
    first, second = [], []
    Schedule(3, first.append).run()
    Schedule(3, second.append).run()

    assert first == second


@pytest.mark.parametrize(("removal", "breaks", "first"), GUARDS.values(), ids=GUARDS)
def test_the_simulation_fails_without_the_guard(monkeypatch, removal, breaks, first):
    monkeypatch.setattr(*removal)

    with pytest.raises(Violation, match=f"^({breaks}):"):
        for seed in range(first, first + 1000):
            Schedule(seed).run()


def test_the_command_prints_a_count(capsys):
    assert main(["--schedules", "2", "--jobs", "1"]) == 0

    counts = json.loads(capsys.readouterr().out)
    assert (counts["schedules"], counts["violations"]) == (2, 0)
