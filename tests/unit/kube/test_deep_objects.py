"""An Upgrade that is nested too deeply for Python is refused, and hides no other."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.api import kinds
from agent.api.errors import BadInput
from agent.api.upgradekinds import UPGRADE
from agent.api.validation import checked
from agent.kube.cache import Cache
from agent.rollout.cluster.snapshot import Cluster
from agent.rollout.intent.goal import Goal
from tests.lab.base import wait_for

_JSON = st.recursive(
    st.text('[]{}"\\a', max_size=4) | st.none(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text('}"\\', max_size=2), inner, max_size=3)
    ),
)


def upgrade(name, depth):
    nested = '{"a":' * depth + "1" + "}" * depth
    return f'{{"metadata":{{"name":"{name}","resourceVersion":"6"}},"spec":{{"config":{{"spec":{nested}}}}}}}'


@pytest.mark.parametrize("depth", [70, 400, 1200, 9000])
def test_it_is_listed_beside_the_others_and_is_invalid(serve, connect, depth):
    page = f'{{"items":[{upgrade("deep", depth)},{upgrade("plain", 2)}]}}'.encode()
    deep, plain = connect(serve(page)).list(UPGRADE)

    assert checked(plain.spec).config.spec == {"a": {"a": 1}}
    with pytest.raises(BadInput, match="is nested more than 64 levels deep"):
        checked(deep.spec)
    assert "is nested more" in Goal.of(deep, Cluster(None, None, {}, {})).invalid


def test_a_watch_goes_on_past_it(serve, connect, cleanup):
    server = serve({"metadata": {"resourceVersion": "5"}, "items": []})
    cache = Cache(connect(server), UPGRADE, lambda: None)
    cache.start()
    cleanup.callback(cache.stop)

    events = (f'{{"type":"ADDED","object":{upgrade(*each)}}}\n' for each in (("deep", 9000), ("plain", 2)))
    server.next_watch().send("".join(events).encode())
    assert wait_for("both", lambda: len(cache.items()) == 2) and not cache.problem


@settings(derandomize=True, deadline=None, database=None)
@given(_JSON)
def test_only_what_lies_too_deep_is_cut_whatever_the_strings_hold(value):
    def cut(value, depth):
        if not isinstance(value, list | dict):
            return value
        if depth == 3:
            return []
        items = value.items() if isinstance(value, dict) else enumerate(value)
        inner = {key: cut(item, depth + 1) for key, item in items}
        return inner if isinstance(value, dict) else list(inner.values())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kinds, "CUT_AT", 3)
        assert json.loads(kinds._shallow(json.dumps(value).encode())) == cut(value, 1)
