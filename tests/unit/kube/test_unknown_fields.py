"""An Upgrade whose spec has a field or a value of a newer agent's."""

import json

import pytest

from agent.api.errors import BadInput
from agent.api.meta import to_json
from agent.api.upgradekinds import UPGRADE, refuse_unknown_fields

KNOWN = {
    "version": "v1.34.3+k0s.0",
    "hosts": {"selector": {"matchLabels": {"any/label": "a"}}},
    "config": {"spec": {"anything": {"goes": [{"here": None}]}}},
    "binaries": [{"arch": "amd64", "url": "https://mirror.example/k0s"}],
    "workers": {"maxUnavailable": "25%"},
}


def decoded(spec, **more):
    return UPGRADE.decode(json.dumps({"metadata": {"name": "k0s"}, "spec": spec, **more}).encode())


@pytest.mark.parametrize(
    ("more", "named"),
    [
        ({"approval": False}, "spec.approval"),
        ({"approval": {}}, "spec.approval"),
        ({"drain": {"spare": ["db"]}}, "spec.drain.spare"),
        ({"binaries": [{**KNOWN["binaries"][0], "os": "linux"}]}, "spec.binaries[0].os"),
    ],
)
def test_an_unknown_field_is_named_wherever_it_stands(more, named):
    with pytest.raises(BadInput) as refused:
        refuse_unknown_fields(decoded(KNOWN | more))

    assert f"does not know {named}, so" in refused.value.cause


@pytest.mark.parametrize("more", [{}, {"approvals": []}, {"approval": None}])
def test_free_form_values_empty_defaults_and_a_newer_status_are_not_marked(more):
    assert decoded(KNOWN | more, status={"newer": 1}) == decoded(KNOWN)


def test_the_mark_is_in_no_part_that_is_written_back():
    marked, plain = to_json(decoded(KNOWN | {"approval": True})), to_json(decoded(KNOWN))

    assert [marked[part] for part in plain] == list(plain.values())


def test_such_an_upgrade_hides_no_other(serve, connect):
    items = [{"metadata": {"name": "a"}, "spec": {"approval": True}}, {"metadata": {"name": "b"}}]

    assert [each.name for each in connect(serve({"items": items})).list(UPGRADE)] == ["a", "b"]


RUN = {"id": 1, "inputs": "a", "started": "2027-01-01T00:00:00Z", "trigger": "Edit"}


@pytest.mark.parametrize(
    ("newer", "named"),
    [
        ({"spec": {"backup": "Hourly"}}, "'Hourly' of spec.backup"),
        (
            {"spec": {"hosts": {"selector": {"matchExpressions": [{"key": "a", "operator": "Gt"}]}}}},
            "'Gt' of spec.hosts.selector.matchExpressions[0].operator",
        ),
        ({"status": {"run": RUN | {"phase": "Soaking"}}}, "'Soaking' of status.run.phase"),
    ],
)
def test_an_unknown_enum_value_stops_only_its_own_upgrade(serve, connect, newer, named):
    items = [{"metadata": {"name": "a"}, **newer}, {"metadata": {"name": "b"}, "spec": KNOWN}]

    stopped, other = connect(serve({"items": items})).list(UPGRADE)

    refuse_unknown_fields(other)
    with pytest.raises(BadInput) as refused:
        refuse_unknown_fields(stopped)
    assert f"does not know the value {named}, so" in refused.value.cause
