"""Whole switches on a model of a host, with crashes, power cuts and a full disk at any point."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from agent.api.errors import AgentError
from agent.api.host import Order, Outcome, State
from agent.api.waits import Code
from agent.host.journal import Leg
from agent.host.switch.legs import MOST_BOOTS
from tests.unit.host.model import GOOD, NEVER, OLD_FILES, PROBATION, Model, Release

CRASHES, ILL = Release(exits_after=2), Release(healthy_after=NEVER)
BAD = [
    CRASHES,
    ILL,
    Release(exits_after=15),
    Release(ill_after=15),
    Release(healthy_after=NEVER, stops_in=NEVER),
    Release(healthy_after=NEVER, stops_in=NEVER, killable=False),
]
CONFIG_ONLY = ("old", "new")
STEPS = [
    {},
    {"new_files": ("new", "old")},
    {"new_files": CONFIG_ONLY},
    {"migration": "lone"},
    {"migration": "peers"},
]
MISHAPS = {
    "crash": lambda host: host.restart_agent(),
    "crash in the next act": lambda host: setattr(host, "interrupt", True),
    "away for minutes": lambda host: (host.wait(200), host.restart_agent()),
    "power cut, k0s first": lambda host: host.reboot(k0s_first=True),
    "power cut, agent first": lambda host: host.reboot(k0s_first=False),
    "disk full": lambda host: setattr(host, "disk_full", True),
    "disk freed": lambda host: setattr(host, "disk_full", False),
}


def live_through(mishaps, **layout):
    """`mishaps` lists a number of rounds, and what happens after them. Asserts all that must hold at the end."""
    with pytest.MonkeyPatch.context() as patch:
        host = Model(**layout).attach(patch).begin()
        for rounds, mishap in mishaps:
            for _ in range(rounds):
                host.round()
                if host.journal.state is State.STRANDED or not host.journal.attempt:
                    return judge(host, mishaps)
            MISHAPS[mishap](host)
        host.disk_full = False
        host.run_out()
        if host.runner.journal != host.journal:
            host.round()
        return judge(host, mishaps)


def judge(host, mishaps):
    outcome = host.journal.outcome.outcome if host.journal.outcome else Outcome.STRANDED
    calm = host.boots <= MOST_BOOTS and all(mishap != "disk full" for _, mishap in mishaps)
    if outcome is Outcome.SUCCEEDED:
        assert (host.files, host.runs, host.new) == (host.new_files, host.new_files, GOOD)
        assert host.healthy and host.age >= PROBATION
    elif outcome is Outcome.ROLLED_BACK:
        assert (host.files, host.runs) == (OLD_FILES, OLD_FILES)
        assert host.healthy
    elif outcome is Outcome.STRANDED:
        assert host.journal.state is State.STRANDED
        stuck = host.old != GOOD or not host.new.killable or host.boots > MOST_BOOTS
        assert stuck or host.migration == "lone", host.journal.message
    else:
        assert host.files == OLD_FILES
        assert host.active or host.spawn_at < NEVER or host.interrupt
    if calm and (host.new, host.old) == (GOOD, GOOD):
        assert outcome in (Outcome.SUCCEEDED, Outcome.REFUSED), host.journal.message
        assert host.stops <= 1 + host.boots, "a second restart for one order"
    return outcome


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(
    mishaps=st.lists(
        st.tuples(st.integers(0, 9) | st.integers(0, 45), st.sampled_from(list(MISHAPS))), max_size=6
    ),
    new=st.just(GOOD) | st.sampled_from(BAD),
    old=st.sampled_from([GOOD, GOOD, GOOD, CRASHES, ILL]),
    init=st.sampled_from(["systemd", "openrc"]),
    step=st.sampled_from(STEPS),
)
@example([(6, "disk full"), (8, "crash")], GOOD, GOOD, "systemd", {"new_files": CONFIG_ONLY})
def test_a_switch_always_ends_and_its_outcome_is_true(mishaps, new, old, init, step):
    live_through(mishaps, new=new, old=old, init=init, **step)


@pytest.mark.parametrize("mishap", [each for each in MISHAPS if each != "disk freed"])
@pytest.mark.parametrize("init", ["systemd", "openrc"])
def test_a_crashing_release_is_never_left_in_place_whenever_a_mishap_comes(mishap, init):
    outcomes = {
        live_through([(rounds, mishap), (9, "disk freed")], new=CRASHES, init=init) for rounds in range(24)
    }
    assert outcomes - {Outcome.REFUSED} == {Outcome.ROLLED_BACK}


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ({}, Outcome.SUCCEEDED),
        ({"migration": "lone"}, Outcome.SUCCEEDED),
        *(({"new": each}, Outcome.ROLLED_BACK) for each in BAD if each.killable),
        ({"new": ILL, "migration": "peers"}, Outcome.ROLLED_BACK),
        ({"new": ILL, "migration": "lone"}, Outcome.STRANDED),
        ({"new": ILL, "old": CRASHES}, Outcome.STRANDED),
        ({"new": BAD[-1]}, Outcome.STRANDED),
    ],
)
def test_the_outcome_with_no_mishap(layout, expected):
    assert live_through([], **layout) is expected


def test_host_5_a_rollback_keeps_the_log_of_the_k0s_that_failed_and_frees_the_reserve(monkeypatch):
    host = Model(new=CRASHES).attach(monkeypatch).begin()
    journal = host.run_out()
    assert journal.message == "k0s v1.34.3+k0s.0 exited (exit status 1). v1.33.8+k0s.1 is running again."
    assert (journal.outcome.log, journal.rollbacks, host.reserved) == (("the log of new",), 1, False)

    host.runner.forget_rollback()
    assert (host.journal.state, host.journal.outcome) == (State.IDLE, journal.outcome)


def test_a_failed_write_stops_progress_before_k0s_is_touched(monkeypatch):
    host = Model().attach(monkeypatch).begin()
    host.disk_full = True
    for _ in range(200):
        assert host.round()
    assert (host.stops, host.files) == (0, OLD_FILES)
    assert "No space left" in host.runner.problem.cause

    host.disk_full = False
    assert host.run_out().outcome.outcome is Outcome.REFUSED
    assert host.stops == 0


@pytest.mark.parametrize("leg", [Leg.STOP, Leg.START, Leg.VERIFY])
def test_a_failed_write_never_stops_a_rollback_but_only_what_is_saved_is_reported(monkeypatch, leg):
    host = Model(new_files=("new", "old")).attach(monkeypatch).begin()
    host.run_to(leg)
    host.disk_full = True
    assert "No space left" in host.run_out().message
    assert (host.runs, host.healthy) == (OLD_FILES, True)
    assert host.runner.saved.attempt.leg is leg

    host.disk_full = False
    assert host.round() is None
    assert (host.runner.saved.state, host.journal.state) == (State.ROLLED_BACK, State.ROLLED_BACK)
    assert host.runner.problem is None


def test_a_full_disk_does_not_make_the_agent_start_a_migration(monkeypatch):
    host = Model(new_files=("new", "old"), migration="lone").attach(monkeypatch).begin()
    host.run_to(Leg.STOP)
    host.disk_full = True
    assert host.run_out().state is State.ROLLED_BACK
    assert host.etcd == "3.5.0"


def test_an_order_that_cannot_be_journalled_is_not_begun_and_the_fault_clears_by_itself(monkeypatch):
    host = Model().attach(monkeypatch)
    host.disk_full = True
    host.begin().round()
    assert (host.runner.journal.order_id, host.runner.journal.attempt) == (0, None)
    assert host.runner.problem

    host.disk_full = False
    host.round()
    assert host.runner.problem is None


def test_a_refusal_uses_up_the_order(monkeypatch):
    host = Model().attach(monkeypatch)
    host.runner.refuse(Order(4, False, "step-1"), "disk: full")
    assert (host.journal.order_id, host.journal.outcome.outcome) == (4, Outcome.REFUSED)


def test_a_silent_init_system_is_a_wait_with_a_deadline_that_stands(monkeypatch):
    def silent(*_):
        raise AgentError("systemctl timed out")

    host = Model().attach(monkeypatch).begin()
    host.facts = silent
    for _ in range(3):
        host.round()
        assert (host.runner.hold.code, host.runner.hold.deadline) == (Code.K0S_DOWN, 130)
