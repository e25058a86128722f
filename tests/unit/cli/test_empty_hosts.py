"""A key under `spec.hosts` with nothing under it selects no host by accident."""

import json

import msgspec
import pytest

from agent.api.errors import BadInput
from agent.api.upgrade import Upgrade
from agent.api.validation import LAST_APPLIED_ANNOTATION, checked_upgrade

NEW = "v1.34.3+k0s.0"


def applied(hosts):
    return {"annotations": {LAST_APPLIED_ANNOTATION: json.dumps({"spec": {"version": NEW, "hosts": hosts}})}}


def stored(metadata, hosts):
    return msgspec.convert({"metadata": metadata, "spec": {"version": NEW, "hosts": hosts}}, Upgrade)


@pytest.mark.parametrize(
    ("written", "kept", "key"),
    [
        (None, None, "spec.hosts is empty"),
        ({"selector": {"matchLabels": None}}, {"selector": {}}, "matchLabels is empty"),
        ({"selector": {"matchExpressions": None}}, {"selector": {}}, "matchExpressions is empty"),
        ({"selector": {"matchLabels": {"pool": None}}}, {"selector": {}}, "matchLabels.pool is empty"),
    ],
)
def test_a_null_that_kubectl_dropped_is_refused(written, kept, key):
    with pytest.raises(BadInput, match=key):
        checked_upgrade(stored(applied(written), kept))


@pytest.mark.parametrize(
    ("metadata", "kept"),
    [
        ({}, None),
        (applied({"selector": {}}), {"selector": {}}),
        (applied(None), {"names": ["w1"]}),
        ({"annotations": {LAST_APPLIED_ANNOTATION: '{"spec": {}}'}}, None),
        ({"annotations": {LAST_APPLIED_ANNOTATION: "[" * 100_000}}, None),
    ],
)
def test_a_deliberate_choice_stands(metadata, kept):
    assert checked_upgrade(stored(metadata, kept)).version == NEW


def test_only_a_command_that_names_its_hosts_overrules_the_empty_key(api, agentctl):
    api.upgrade("Halted")
    api.put("upgrades", "k0s", {"metadata": applied(None)})

    refused = agentctl("upgrade", NEW, "--no-wait")
    assert (refused.status, api.writes) == (2, []) and "spec.hosts is empty" in refused.err

    assert agentctl("upgrade", NEW, "--all-hosts", "--no-wait").status == 0
    assert LAST_APPLIED_ANNOTATION not in api.objects["upgrades"]["k0s"]["metadata"]["annotations"]
