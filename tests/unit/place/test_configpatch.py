from copy import deepcopy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.api.configpatch import changed_fields, merged, same, wanted_charts
from agent.k0s.readers import Reader, read_by


def split(change):
    return read_by(Reader.CONTROLLER, change), read_by(Reader.LEADER, change)


def charts(*entries):
    return {"extensions": {"helm": {"charts": list(entries)}}}


@pytest.mark.parametrize(
    ("current", "change", "result", "fields"),
    [
        ({"api": {"port": 1, "a": 2}}, {"api": {"port": 3}}, {"api": {"port": 3, "a": 2}}, [("api", "port")]),
        ({"api": {"sans": ["a"]}}, {"api": {"sans": ["b"]}}, {"api": {"sans": ["b"]}}, [("api", "sans")]),
        ({"api": None}, {"api": {"port": 3}}, {"api": {"port": 3}}, [("api", "port")]),
        ({"a": 1, "b": 2}, {"a": None, "c": None}, {"b": 2}, [("a",)]),
        ({"a": 1}, {"a": True}, {"a": True}, [("a",)]),
        ({"a": {"b": 1}}, {"a": {}}, {"a": {"b": 1}}, []),
        (
            charts({"name": "a", "version": "1", "values": "x"}, {"name": "b"}),
            charts({"name": "c"}, {"name": "a", "version": "2"}),
            charts({"name": "a", "version": "2", "values": "x"}, {"name": "b"}, {"name": "c"}),
            [("extensions", "helm", "charts")],
        ),
        (charts({"name": "a", "order": 1}), charts({"name": "a"}), charts({"name": "a", "order": 1}), []),
        (
            {"workerProfiles": [{"name": "p", "values": {"a": 1}}]},
            {"workerProfiles": [{"name": "p", "values": {"b": 2}}]},
            {"workerProfiles": [{"name": "p", "values": {"a": 1, "b": 2}}]},
            [("workerProfiles",)],
        ),
        ({"x": [{"name": "a"}]}, {"x": [{"name": "b"}]}, {"x": [{"name": "b"}]}, [("x",)]),
    ],
)
def test_a_change_touches_only_what_it_names(current, change, result, fields):
    assert same(merged(current, change), result)
    assert changed_fields(current, change) == fields


def test_split_follows_k0s():
    local = {"api": {"port": 1}, "storage": {"type": "etcd"}, "installConfig": {"users": {}}}
    network = {"serviceCIDR": "10.96.0.0/12", "kuberouter": {"mtu": 1400}}

    assert split({**local, "network": network, "telemetry": {"enabled": False}}) == (
        {**local, "network": {"serviceCIDR": "10.96.0.0/12"}},
        {"network": {"kuberouter": {"mtu": 1400}}, "telemetry": {"enabled": False}},
    )
    assert split({"network": {"clusterDomain": "a"}}) == ({"network": {"clusterDomain": "a"}}, {})


def test_wanted_charts_are_those_that_the_change_sets():
    a, b = {"name": "a", "version": "1.2.3"}, {"name": "b"}
    assert wanted_charts(charts(a, b, {"name": "c", "$patch": "delete"})) == {"a": a, "b": b}
    assert wanted_charts({"extensions": None}) == {}


KEYS = st.sampled_from(["api", "network", "serviceCIDR", "x"])
VALUES = st.recursive(
    st.booleans() | st.integers(0, 2) | st.lists(st.integers(0, 2), max_size=2),
    lambda inner: st.dictionaries(KEYS, inner, min_size=1),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.dictionaries(KEYS, VALUES), st.dictionaries(KEYS, VALUES))
def test_a_change_is_pure_settles_at_once_and_equals_its_two_parts(current, change):
    before = deepcopy((current, change))
    result = merged(current, change)
    local, wide = split(change)

    assert (current, change) == before
    assert changed_fields(result, change) == []
    assert bool(changed_fields(current, change)) != same(current, result)
    assert same(merged(merged(current, local), wide), result)
