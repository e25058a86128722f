from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.k0s.hazards import NEWEST_KNOWN
from agent.k0s.skew import KUBELET_MAY_LAG, official_stops, refused_move, route
from agent.k0s.version import Version


def v(text):
    return Version.parse(text if "+" in text else f"{text}+k0s.0")


def vs(text):
    return [v(each) for each in text.split()]


@pytest.mark.parametrize(
    ("running", "target", "etcd", "stops"),
    [
        ("1.33.4", "1.33.9", "3.5.21", ""),
        ("1.32.1", "1.33.4", "3.5.16", ""),
        ("1.30.2", "1.33.4", "3.5.13", "1.31.14 1.32.13"),
        ("1.32.1", "1.34.3", "3.5.16", "1.33.13+k0s.1"),
        ("1.33.4", "1.34.3", "3.5.21", "1.33.13+k0s.1"),
        ("1.33.4", "1.35.2", "3.5.21", "1.33.13+k0s.1 1.34.10"),
        ("1.33.13+k0s.1", "1.34.3", "3.5.33", ""),
        ("1.35.4", "1.37.1", "3.6.14", "1.36.3+k0s.2"),
        ("1.33.4", "1.34.3", "", ""),
        ("1.34.3", "1.33.4", "3.6.5", ""),
    ],
)
def test_the_official_way_has_each_minor_and_the_patch_that_etcd_needs(running, target, etcd, stops):
    assert official_stops(v(running), v(target), etcd) == vs(stops)


def test_there_is_a_stop_for_every_minor_that_the_agent_knows():
    stops = official_stops(v("1.25.0"), v("1.99.0"), "")

    assert [stop.minor.minor for stop in stops] == list(range(26, 38))
    assert stops[-1].minor >= NEWEST_KNOWN


@pytest.mark.parametrize(
    ("running", "target", "way"),
    [
        ("1.33.0", "1.34.0", "1.34.0"),
        ("1.31.0", "1.34.0", "1.32.1 1.33.9 1.34.0"),
        ("1.31.0", "1.33.10", "1.32.1 1.33.10"),
        ("1.34.0", "1.33.9", "1.33.9"),
    ],
)
def test_a_worker_stops_once_in_each_minor_between(running, target, way):
    stops = vs("1.27.1 1.28.1 1.29.1 1.30.1 1.31.1 1.32.1 1.33.1 1.33.9")

    assert route(v(running), v(target), stops, controller=False) == vs(way)


@given(st.integers(26, 35), st.integers(1, 9), st.booleans())
def test_an_official_route_is_legal_and_the_same_from_each_of_its_stops(minor, distance, controller):
    running, target = v(f"1.{minor}.0"), v(f"1.{min(minor + distance, 36)}.1")
    stops = official_stops(running, target, "3.5.21")

    way = route(running, target, stops, controller)

    for at, (one, other) in enumerate(pairwise([running, *way])):
        assert refused_move(one, other, controller) is None
        assert other.minor.minor - one.minor.minor <= KUBELET_MAY_LAG
        assert route(one, target, stops, controller) == way[at:]
