"""A turn begins only inside a maintenance window."""

from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.api.upgrade import Window
from agent.rollout.intent.schedule import is_open, next_opening
from tests.sim.cluster import NEW, SimCluster

BERLIN = "Europe/Berlin"
MINUTE = timedelta(minutes=1)


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


# 2030-01-04 is a Friday. Berlin's clocks jump at 01:00 UTC, forwards on 2030-03-31 and back on 2030-10-27.
@pytest.mark.parametrize(
    ("window", "now", "opens"),
    [
        (Window("22:00", "23:00"), "2030-01-04 21:59:59", "2030-01-04 22:00"),
        (Window("22:00", "23:00"), "2030-01-04 22:59:59", "2030-01-04 22:59:59"),
        (Window("22:00", "23:00"), "2030-01-04 23:00", "2030-01-05 22:00"),
        (Window("00:00", "24:00", ("Fri",)), "2030-01-04 23:59", "2030-01-04 23:59"),
        (Window("22:00", "00:00", ("Fri",)), "2030-01-05 00:00", "2030-01-11 22:00"),
        (Window("22:00", "04:00", ("Fri",)), "2030-01-05 03:59", "2030-01-05 03:59"),
        (Window("22:00", "04:00", ("Fri",)), "2030-01-04 03:59", "2030-01-04 22:00"),
        (Window("01:00", "02:00", ("Sat",), "Pacific/Kiritimati"), "2030-01-04 00:00", "2030-01-04 11:00"),
        (Window("02:30", "04:00", None, BERLIN), "2030-03-31 00:00", "2030-03-31 01:00"),
        (Window("02:00", "03:00", ("Sun",), BERLIN), "2030-03-24 02:00", "2030-04-07 00:00"),
        (Window("02:15", "02:45", None, BERLIN), "2030-10-27 00:00", "2030-10-27 00:15"),
        (Window("02:15", "02:45", None, BERLIN), "2030-10-27 00:45", "2030-10-27 01:15"),
        (Window("01:00", "02:30", None, BERLIN), "2030-10-27 00:30", "2030-10-27 01:00"),
    ],
)
def test_the_next_opening(window, now, opens):
    assert next_opening([window], utc(now)) == utc(opens)


def test_of_several_windows_the_first_to_open_counts_and_with_none_any_time_will_do():
    now = utc("2030-01-04 12:00")

    assert next_opening([Window("15:00", "16:00"), Window("15:00", "16:00", None, BERLIN)], now).hour == 14
    assert next_opening([], now) == now


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    st.lists(
        st.sampled_from(["00:00", "01:45", "02:00", "02:15", "03:00", "23:30"]),
        min_size=2,
        max_size=2,
        unique=True,
    ),
    st.sampled_from(
        [
            (BERLIN, "2030-03-31"),
            (BERLIN, "2030-10-27"),
            ("Australia/Lord_Howe", "2030-04-06 15:00"),
            ("America/Santiago", "2030-09-08 04:00"),
        ]
    ),
    st.integers(-100, 12),
)
def test_around_a_clock_change_it_is_the_first_open_moment(times, change, quarters):
    windows, now = [Window(*times, None, change[0])], utc(change[1]) + quarters * 15 * MINUTE
    first = now
    while not is_open(windows, first):
        first += 15 * MINUTE

    assert next_opening(windows, now) == first


def test_a_run_prepares_then_waits_for_days_without_stalling():
    window = {"days": ["Fri"], "start": "22:00", "end": "04:00", "timeZone": BERLIN}
    cluster = SimCluster().apply(version=NEW, windows=[window]).settle()
    cluster.wait((utc("2030-01-04 20:59:59") - cluster.api.now).total_seconds())

    assert (
        cluster.status.message == "the next maintenance window opens on Fri 2030-01-04 at 22:00 Europe/Berlin"
    )
    assert (cluster.holding, cluster.restarts, cluster.at_rest) == ({"Reconciling"}, [], True)
    assert cluster.host("w1").status.phase == "Prepared"
    assert cluster.wait(1).status.phase == "Complete"


def test_a_turn_that_has_begun_outlasts_its_window_and_the_next_one_waits():
    cluster = SimCluster(c1=NEW).apply(version=NEW, windows=[{"start": "00:00", "end": "00:01"}])
    cluster.until(lambda: cluster.slots).wait(60)

    assert (cluster.restarts, cluster.waits, cluster.at_rest) == (["w1"], [("Window", "")], True)
