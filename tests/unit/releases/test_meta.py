"""Patches, hashes, selectors, durations and waits."""

from datetime import UTC, datetime, timedelta

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.api.directory import Directory
from agent.api.errors import BadInput
from agent.api.meta import Requirement, Selector, digest, merge_patch, replacing_patch, to_json
from agent.api.units import seconds, some, spoken
from agent.api.upgrade import UpgradeSpec
from agent.api.validation import checked
from agent.api.waits import Code, Wait
from agent.rollout.intent.goal import inputs_hash

KEYS = st.sampled_from("abc")
VALUES = st.recursive(
    st.sampled_from([0, 2, "", "x", [], [1]]), lambda inner: st.dictionaries(KEYS, inner), max_leaves=6
)
OBJECTS = st.dictionaries(KEYS, VALUES)

FULL = {
    "version": "v1.34.3+k0s.0",
    "binaries": [{"arch": "amd64", "url": "https://mirror.example/k0s", "sha256": "ab" * 32}],
    "hosts": {
        "names": ["w1"],
        "selector": {
            "matchLabels": {"edge": ""},
            "matchExpressions": [{"key": "pool", "operator": "In", "values": ["a"]}],
        },
    },
    "directories": [{"path": "/opt/a", "mode": "0750", "owner": "root", "mustContain": ["ca.crt"]}],
    "config": {"spec": {"api": {"sans": ["a"], "extraArgs": {"v": ""}}}, "force": True},
}
NOON = datetime(2026, 1, 5, 12, tzinfo=UTC)


def applied(target, patch):
    """RFC 7386."""
    if not isinstance(patch, dict):
        return patch
    target = target if isinstance(target, dict) else {}
    changed = {key: applied(target.get(key), value) for key, value in patch.items() if value is not None}
    return {key: value for key, value in target.items() if key not in patch} | changed


def hashed(**changes):
    return inputs_hash(checked(msgspec.convert(FULL | changes, UpgradeSpec)))


@settings(derandomize=True, database=None, deadline=None)
@given(OBJECTS, OBJECTS)
def test_a_patch_turns_the_old_into_the_new(old, new):
    assert applied(old, merge_patch(old, new)) == new
    assert bool(merge_patch(old, new)) == (old != new)
    # Whether or not the server has stored what `old` shows.
    assert applied(old, replacing_patch(old, new)) == applied({}, replacing_patch(old, new)) == new


def test_a_merge_patch_names_only_what_differs():
    old, new = {"a": {"b": 1, "c": 2}, "d": [1], "e": 3}, {"a": {"b": 1}, "d": [1, 2], "e": 3}
    assert merge_patch(old, new) == {"a": {"c": None}, "d": [1, 2]}


def test_json_has_camel_case_and_no_nulls():
    wait = Wait(Code.TURN, "why", "how", since=NOON)
    assert to_json({"w": (wait,), "gone": None}) == {
        "w": [{"code": "Turn", "reason": "why", "remedy": "how", "host": "", "since": "2026-01-05T12:00:00Z"}]
    }
    assert to_json(Selector()) == {"matchLabels": {}, "matchExpressions": []}


def test_stored_hashes_never_change():
    """Clusters hold these. With another value, upgrading the agent would start a run on every one of them."""
    assert digest((Directory("/opt/a"),), "x", 1, None) == "d76423ad91984096"
    assert hashed() == "11a67ca81dd525a0"
    assert inputs_hash(UpgradeSpec(version="v1.34.3+k0s.0")) == "7b89b93d20d8bc66"


def test_a_digest_ignores_the_order_of_keys_and_empty_fields_but_not_places():
    assert digest({"a": 1, "b": 2}) == digest({"b": 2, "a": 1, "c": "", "d": [], "e": {"f": None}})
    assert digest("a", "") != digest("", "a")


def test_each_input_starts_a_run():
    changes = [
        {},
        {"version": "v1.34.3+k0s.1"},
        {"binaries": [FULL["binaries"][0] | {"sha256": "cd" * 32}]},
        {"hosts": None},
        {"hosts": {"names": ["w1"]}},
        {"hosts": {"names": ["w1"], "selector": {}}},
        {"hosts": {"selector": {"matchLabels": {"edge": ""}}}},
        {"hosts": {"selector": {"matchLabels": {"gpu": ""}}}},
        {"directories": []},
        {"config": FULL["config"] | {"force": False}},
        {"config": {"spec": {"api": {"sans": ["a"]}}, "force": True}},
    ]
    assert len({hashed(**change) for change in changes}) == len(changes)


@pytest.mark.parametrize(
    "change",
    [
        {"paused": True, "probation": "1h", "healthTimeout": "1h", "prepareTimeout": "1h"},
        {"workers": {"maxUnavailable": 5}, "drain": {"enabled": False}},
        {"version": "1.34.3+k0s.0"},
        {"config": {"force": True, "spec": {"api": {"extraArgs": {"v": ""}, "sans": ["a"]}}}},
    ],
)
def test_pace_and_spelling_start_none(change):
    assert hashed(**change) == hashed()


@pytest.mark.parametrize(
    ("selector", "matched"),
    [
        (Selector(), ["a", "b", "none"]),
        (Selector({"pool": "a"}), ["a"]),
        (Selector({}, (Requirement("pool", "In", ("a",)),)), ["a"]),
        (Selector({}, (Requirement("pool", "NotIn", ("a",)),)), ["b", "none"]),
        (Selector({}, (Requirement("pool", "Exists"),)), ["a", "b"]),
        (Selector({}, (Requirement("pool", "DoesNotExist"),)), ["none"]),
        (Selector({"pool": "a"}, (Requirement("pool", "DoesNotExist"),)), []),
    ],
)
def test_selectors_match_as_in_kubernetes(selector, matched):
    hosts = {"a": {"pool": "a"}, "b": {"pool": "b"}, "none": {}}
    assert [name for name, labels in hosts.items() if selector.matches(labels)] == matched


@pytest.mark.parametrize(
    ("text", "length", "said"),
    [
        ("0s", 0, "0s"),
        ("250ms", 0.25, "0s"),
        ("90s", 90, "1m30s"),
        ("1.5h", 5400, "1h30m"),
        ("2h5s", 7205, "2h"),
    ],
)
def test_durations(text, length, said):
    assert (seconds(text), spoken(length)) == (length, said)


@pytest.mark.parametrize("text", ["", "90", "1w", "1h1d", "-1s", "1 s", "1s\n", "1.s"])
def test_what_is_not_a_duration(text):
    with pytest.raises(BadInput, match="is not a duration"):
        seconds(text)


def test_a_long_list_is_cut():
    assert (some("abc", 3), some("abcde", 3)) == ("a, b, c", "a, b, c and 2 more")


@pytest.mark.parametrize(
    ("code", "host", "began"), [(Code.DRAINING, "w1", 0), (Code.DRAINING, "w2", 50), (Code.BUDGET, "w1", 50)]
)
def test_a_wait_keeps_its_start_while_only_its_words_change(code, host, began):
    earlier = Wait(Code.DRAINING, "two pods", "", "w1").dated(None, NOON, 60)
    wait = Wait(code, "one pod", "", host).dated(earlier, NOON + timedelta(seconds=50.5), 60)
    assert wait.since == NOON + timedelta(seconds=began)
    assert [wait.overdue(wait.since + timedelta(seconds=age)) for age in (59, 60)] == [False, True]


def test_a_wait_keeps_a_deadline_of_its_own():
    assert Wait(Code.DRAINING, "", "", deadline=NOON).dated(None, NOON, 60).deadline == NOON


def test_a_duration_may_begin_with_days():
    assert [seconds(each) for each in ("7d", "1d12h", "0.5d")] == [604800, 129600, 43200]
