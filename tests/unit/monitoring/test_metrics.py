import socket
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent import __version__
from agent.api.host import HostStatus, Outcome, State, StepStatus, Turn, as_unknown
from agent.api.run import Run
from agent.api.upgrade import Condition, Phase
from agent.api.waits import Code
from agent.runtime.metrics.cluster import MOST_NAMED_HOSTS
from agent.runtime.metrics.readings import Readings
from tests.monitoring.samples import NEW, NOW, OLD, STALLED, report, snapshot, troubled, wait


def scrape(readings):
    """By metric, then by the values of the labels, joined with spaces."""
    found = {}
    for family in readings.collect():
        for sample in family.samples:
            series = found.setdefault(sample.name.removeprefix("k0s_agent_"), {})
            series[" ".join(sample.labels.values())] = sample.value
    return found


def of_host(seen):
    readings = Readings(lambda: None)
    readings.take(seen, 0, {})
    return scrape(readings)


def of_cluster(seen):
    return scrape(Readings(lambda: seen))


def nonzero(series):
    return {labels: value for labels, value in series.items() if value}


def test_a_daemon_that_has_seen_nothing_claims_nothing():
    assert scrape(Readings(lambda: None)) == {"build_info": {__version__: 1}, "coordinator": {"": 0}}


def test_every_metric_of_a_run_that_went_wrong():
    found = scrape(troubled())
    del found["state_age_seconds"], found["state_seconds_total"]

    assert {name: nonzero(series) for name, series in found.items()} == {
        "build_info": {__version__: 1},
        "coordinator": {"": 1},
        "host_info": {"c1": 1},
        "running_version_info": {OLD: 1},
        "last_version_info": {OLD: 1},
        "target_version_info": {NEW: 1},
        "k0s_healthy": {"": 1},
        "api_reachable": {"": 1},
        "state": {"Blocked": 1},
        "preflight": {"disk Fail": 1, "api Pass": 1},
        "wait": {"CheckFailed": 1},
        "wait_overdue": {"": 1},
        "rollbacks_total": {"": 2},
        "rolled_back_on_request": {},
        "certificate_expiry_timestamp_seconds": {"admin": 1e9},
        "upgrade_phase": {"k0s Halted": 1},
        "upgrade_hosts": {"k0s done": 1, "k0s behind": 2, "k0s skipped": 1, "k0s drift": 1},
        "upgrade_stalled": {"k0s": 1},
        "upgrade_frozen": {"k0s": 1},
        "freezes": {"": 1},
        "freeze_in_force": {"holidays ada year end ": 1},
        "freeze_until_timestamp_seconds": {"holidays": NOW.timestamp() + 86400},
        "upgrade_waits": {"k0s Draining": 2},
        "upgrade_wait_overdue": {"k0s w1 Draining": 1},
        "host_left_behind": {"k0s c1 behind": 1, "k0s w1 behind": 1, "k0s w2 skipped": 1, "k0s w3 drift": 1},
        "hosts": {"Blocked": 1, "Stranded": 1, "NoAgent": 1, "Idle": 1, "Unknown": 1},
        "upgrade_info": {f"k0s {NEW}": 1},
        "upgrade_ready": {},
        "upgrade_next_due_timestamp_seconds": {f"k0s {NEW}": 1577836800},
        "upgrade_source_usable": {"k0s": 1},
        "upgrade_halted": {f"k0s {NEW} TurnFailed": 1},
        "host_unhealthy": {"c1": 1},
        "host_needs_attention": {"w1 Stranded": 1, "w2 NoAgent": 1, "w4 Unknown": 1},
        "slots": {"": 1},
        "reboot_needed": {"": 1},
        "hosts_needing_reboot": {"": 1},
        "host_needs_reboot": {"w3": 1},
    }


def test_a_host_with_no_k0s_has_no_version_and_goes_by_its_hostname():
    found = of_host(report("", "no API", version="", wait=wait(Code.NO_K0S, overdue=False)))

    assert found["host_info"] == {socket.gethostname().lower(): 1}
    assert not {"running_version_info", "target_version_info"} & found.keys()
    assert found["k0s_healthy"] == found["api_reachable"] == found["wait_overdue"] == {"": 0}


@pytest.mark.parametrize("step", [None, StepStatus("a change of config")])
def test_with_no_new_version_to_go_to_the_target_is_what_runs(step):
    assert of_host(report(step=step))["target_version_info"] == {OLD: 1}


def test_time_is_counted_to_the_state_that_it_was_spent_in(monkeypatch):
    readings = Readings(lambda: None)
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr("agent.runtime.metrics.readings.time", clock)
    now = 100
    for state, seconds in ((State.IDLE, 5), (State.STAGING, 7), (State.IDLE, 1), (State.IDLE, 2)):
        readings.take(report(phase=state), 0, {})
        now += seconds

    found = scrape(readings)

    assert nonzero(found["state_seconds_total"]) == {"Idle": 8, "Staging": 7}
    assert found["state_age_seconds"] == {"": 3}


def test_hosts_that_wait_their_turn_in_a_moving_run_are_not_left_behind():
    seen = snapshot({"w1": State.PREPARED}, phase=Phase.ROLLING, behind=("w1",))
    assert "host_left_behind" not in of_cluster(seen)


def test_a_host_that_has_left_the_cluster_is_not_left_behind():
    assert "host_left_behind" not in of_cluster(snapshot({}, conditions=STALLED, behind=("w1",)))


def test_a_host_that_fell_silent_is_unknown_whatever_it_was_doing():
    states = {
        state: as_unknown(HostStatus(state), "silent", NOW) for state in (State.PROBATION, State.STRANDED)
    }

    found = of_cluster(snapshot(states))

    assert nonzero(found["hosts"]) == {"Unknown": 2}
    assert found["host_needs_attention"].keys() == {
        "Probation Unknown",
        "Stranded Unknown",
        "Stranded Stranded",
    }
    assert "host_unhealthy" not in found


@pytest.mark.parametrize(("holds", "generation", "ready"), [("True", 0, 1), ("False", 0, 0), ("True", -1, 0)])
def test_a_complete_upgrade_is_ready_only_by_its_present_condition(holds, generation, ready):
    conditions = (Condition("Ready", holds, "", "", 0, NOW),)
    seen = snapshot({}, phase=Phase.COMPLETE, conditions=conditions, observed_generation=generation)

    assert of_cluster(seen)["upgrade_ready"] == {"k0s": ready}


@pytest.mark.parametrize(
    ("run", "code"),
    [
        (Run(1, "", NOW, ended=NOW, message="no", reason="Aborted"), "Aborted"),
        (Run(1, "", NOW, ended=NOW, message="no", reason='free "text"'), "Other"),
        (Run(1, "", NOW, ended=NOW, message="an earlier halt", reason="Aborted"), "InvalidSpec"),
        (None, "InvalidSpec"),
    ],
)
def test_a_halt_carries_the_code_of_its_own_cause(run, code):
    seen = snapshot({}, phase=Phase.HALTED, message="no", run=run, invalid=code == "InvalidSpec")

    assert of_cluster(seen)["upgrade_halted"] == {f"k0s {NEW} {code}": 1}


def test_the_last_version_outlasts_a_k0s_that_has_stopped():
    readings = Readings(lambda: None)
    readings.take(report(), 0, {})
    readings.take(report(version=""), 0, {})

    found = scrape(readings)

    assert (found["last_version_info"], "running_version_info" in found) == ({OLD: 1}, False)


def test_a_large_cluster_is_counted_in_full_and_named_in_part():
    states = {f"w{number}": State.NO_AGENT for number in range(1000)}
    seen = snapshot(states | {"z": State.STRANDED}, conditions=STALLED, behind=tuple(states), drift=("z",))

    found = of_cluster(seen)

    assert found["hosts"]["NoAgent"] == found["upgrade_hosts"]["k0s behind"] == 1000
    assert len(found["host_left_behind"]) == len(found["host_needs_attention"]) == MOST_NAMED_HOSTS + 1
    assert found["host_left_behind"]["k0s z drift"] == found["host_needs_attention"]["z Stranded"] == 1


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.text().map(lambda text: f'"}}\n{text}'))
def test_no_text_of_a_status_reaches_a_label(text):
    # A run's waits are copied from the status that each worker writes for itself.
    seen = snapshot({}, text, progress=text, waits=(wait(text, text),), drift=(text,))
    readings = Readings(lambda: seen)
    readings.take(report(version=text, message=text, step=StepStatus(text, text), wait=wait(text)), 0, {})

    found = scrape(readings)

    assert not [labels for series in found.values() for labels in series if text in labels]
    assert (found["wait"], found["upgrade_wait_overdue"]) == ({"Other": 1}, {"k0s  Other": 1})
    assert found["upgrade_hosts"]["k0s done"] == 0
    assert "slots" not in found


@pytest.mark.parametrize(("local", "value"), [((False, True), 1), ((True, False), 0), ((), 0)])
def test_a_rollback_counts_as_asked_for_until_the_hosts_next_turn(local, value):
    readings = Readings(lambda: None)
    turns = tuple(Turn(NOW, NOW, Outcome.ROLLED_BACK, NEW, OLD, local=each) for each in local)
    readings.take(report(turns=turns), len(turns), {})

    (family,) = (each for each in readings.collect() if each.name == "k0s_agent_rolled_back_on_request")
    assert family.samples[0].value == value
