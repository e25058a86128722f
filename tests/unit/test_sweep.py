"""The sweep of `make faults` keeps up with the product, and its summary hides nothing."""

from agent.api.host import State
from tests.faults import results
from tests.faults.steps import EXCUSED, INITS, KINDS, ROLES, STATES, steps_of


def test_every_phase_and_state_is_either_swept_or_excused():
    assert set(STATES.values()) == set(State)
    assert sorted([*steps_of("controller"), *EXCUSED]) == sorted(STATES)


def test_every_role_is_cut_in_every_state_that_has_an_agent():
    for role in ROLES:
        assert {STATES[step] for step in steps_of(role)} == set(State) - {State.NO_AGENT, State.UNKNOWN}


def test_the_summary_takes_the_last_result_of_each_test_and_names_what_failed_or_was_not_cut(tmp_path):
    path = tmp_path / "faults.jsonl"
    results.append(path, "sweep", "worker-openrc-kill-Stop", {"recovered": False})
    results.append(path, "sweep", "worker-openrc-kill-Start", {"recovered": True})
    results.append(path, "cluster", "test_a", {"passed": False})
    results.append(path, "sweep", "worker-openrc-kill-Stop", {"recovered": True})
    results.append(path, "sweep", "worker-openrc-kill-Start", {"recovered": False})

    summary = results.summary(path)

    assert (summary["failed"], summary["schedules"]) == (["worker-openrc-kill-Start", "test_a"], 0)
    due = len(INITS) * len(KINDS) * sum(len(steps_of(role)) for role in ROLES)
    assert (len(summary["cuts"]), len(summary["cutsNotMade"])) == (2, due - 2)
