import io
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from agent.api.configpatch import merged, same
from agent.api.errors import AgentError
from agent.host.files.k0sconfig import file_change, patched_text
from agent.host.files.yamledit import edited

CONFIG = """\
# Site config
---
apiVersion: k0s.k0sproject.io/v1beta1
kind: ClusterConfig
spec:
    api:
      port:   6443   # the usual
      address: '192.0.2.1'
      sans: [a, "b"]

    telemetry: {enabled: no}
    extensions:
      helm:
        charts:
        - name: ingress
          version: "1.9"  # pinned
          values: |
            # not a comment
            replicas: 2

        # the last one
        -   name: metrics
            version: 3.0.0
---
other: [document
"""


def charts(*entries):
    return {"extensions": {"helm": {"charts": list(entries)}}}


def load(text):
    yaml = YAML(typ="safe", pure=True)
    yaml.version = (1, 1)
    return yaml.load(text)


@pytest.fixture
def patch(tmp_path):
    def run(text, change):
        (tmp_path / "k0s.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return patched_text(tmp_path / "k0s.yaml", change)

    return run


@pytest.mark.parametrize("form", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
@pytest.mark.parametrize(
    ("change", "old", "new"),
    [
        ({"api": {"port": 7443}}, "6443", "7443"),
        ({"api": {"address": "192.0.2.2"}}, "192.0.2.1", "192.0.2.2"),
        ({"api": {"sans": ["a", "b", "c"]}}, '"b"]', '"b", "c"]'),
        ({"api": {"extraArgs": {"x": "yes"}}}, '"b"]\n', '"b"]\n      extraArgs:\n        x: "yes"\n'),
        ({"api": {"address": None}}, "      address: '192.0.2.1'\n", ""),
        ({"telemetry": {"enabled": True}}, "enabled: no", "enabled: true"),
        (charts({"name": "ingress", "version": "1.10"}), '"1.9"', '"1.10"'),
        (charts({"name": "metrics", "version": "3.10"}), "3.0.0", '"3.10"'),
        (charts({"name": "ingress", "values": "a: 1\n"}), "# not a comment\n            replicas: 2", "a: 1"),
        (charts({"name": "n1", "order": 1}), "3.0.0\n", "3.0.0\n        - name: n1\n          order: 1\n"),
    ],
)
def test_only_the_named_field_changes_in_the_text(patch, form, change, old, new):
    assert patch(form(CONFIG), change) == form(CONFIG.replace(old, new))


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("no", False),
        ("On", True),
        ("0750", 488),
        ("1_000", 1000),
        ("1:30", "1:30"),
        ("2030-01-01", "2030-01-01"),
    ],
)
def test_a_value_that_k0s_already_reads_so_is_no_change(patch, written, value):
    assert patch(f"spec:\n  x: {written}\n", {"x": value}) is None


@pytest.mark.parametrize(
    "text",
    [
        "spec:\n  a: &shared\n    x: 1\n    z: 1\n  b: *shared\n",
        "spec:\n  b: &shared\n    x: 1\n    z: 1\n  a: *shared\n",
        "spec:\n  a:\n    x: &shared 1\n  b: [*shared]\n",
        "spec:\n  a: &shared\n    x: 1\n  b:\n    <<: *shared\n    z: 1\n",
        "spec:\n  b: &shared\n    x: 1\n  a:\n    <<: *shared\n    z: 1\n",
        "spec:\n  b: &shared\n  - 1\n  a:\n    x: *shared\n",
        "spec:\n  a:\n    values: |\n      no line break at the end",
        "spec:\n  a:\n    values: |+\n      kept\n\n\n  b: 1\n",
        "spec:\n  a:   # nothing yet\n  b: 1\n",
        "kind: ClusterConfig\nspec:\n",
        "kind: ClusterConfig",
        '{"spec": {"a": {"x": 1}, "b": {}}}',
    ],
)
def test_anchors_and_odd_layouts_change_no_other_field(patch, text):
    change = {"a": {"x": 2, "new": ["yes"]}}
    before = load(text)

    assert load(patch(text, change)) == {**before, "spec": merged(before.get("spec") or {}, change)}


@pytest.mark.parametrize("text", [None, "", "# later", "---\n", "--- # later\n"])
def test_a_missing_or_empty_file_gives_a_minimal_config(tmp_path, text):
    if text is not None:
        (tmp_path / "k0s.yaml").write_text(text)
    result = patched_text(tmp_path / "k0s.yaml", {"api": {"port": 1}})

    assert result.startswith(text or "")
    assert load(result) == {
        "apiVersion": "k0s.k0sproject.io/v1beta1",
        "kind": "ClusterConfig",
        "metadata": {"name": "k0s"},
        "spec": {"api": {"port": 1}},
    }


def test_utf_16_is_read(patch):
    assert patch("spec:\n  x: 1\n".encode("utf-16"), {"x": 2}) == "spec:\n  x: 2\n"


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("spec:\n  password: hunter2: x\n", "line 2: not valid YAML"),
        ("spec:\n  a: 1\n  a: 2\n", "line 3: the key 'a' is a duplicate"),
        ("spec: *lost\n", "line 1: .* undefined alias 'lost'"),
        ("kind: Pod\n", "not a ClusterConfig"),
        ("spec: [1]\n", "spec is not a mapping"),
        (b"# caf\xe9\n", "not UTF-8"),
    ],
)
def test_a_broken_file_is_named_and_not_quoted(patch, text, reason):
    with pytest.raises(AgentError, match=rf"k0s\.yaml.*{reason}") as caught:
        patch(text, {"x": 1})
    assert "hunter2" not in str(caught.value)


def test_with_dynamic_config_the_files_cluster_wide_fields_stay(patch):
    change = {"api": {"port": 7443}, **charts({"name": "ingress", "version": "2.0"})}
    dynamic = SimpleNamespace(config_file="k0s.yaml", dynamic_config=True)
    static = SimpleNamespace(config_file="k0s.yaml", dynamic_config=False)

    assert patch(CONFIG, file_change(dynamic, change)) == CONFIG.replace("6443", "7443")
    assert patch(CONFIG, file_change(dynamic, charts({"name": "other"}))) is None
    assert file_change(static, change) == change


def test_a_worker_has_no_file_to_change():
    assert file_change(SimpleNamespace(config_file=None, dynamic_config=False), {"api": {"port": 1}}) == {}


KEYS = st.sampled_from(["a", "b", "on", "c d"])
TEXTS = st.sampled_from(["yes", "1.10", "0750", "", "a\nb\n", "a\n\n", " a\nb", "é😀\x85"]) | st.text(
    "a:# '\"\n-"
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(0, 9) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner),
    max_leaves=8,
)
DOCUMENTS = st.dictionaries(KEYS, VALUES, min_size=1)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(DOCUMENTS, DOCUMENTS, st.sampled_from([False, None, True]), st.sampled_from([(2, 2, 0), (4, 6, 3)]))
def test_any_edit_reads_back_as_wanted_in_another_reader(old, new, flow, indents):
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.version, yaml.default_flow_style = (1, 1), flow
    yaml.indent(*indents)
    yaml.dump(old, text)

    for wanted in (new, merged(old, new) or new):
        assert same(load(edited(text.getvalue(), wanted)), wanted)


def test_the_kind_that_k0sctl_writes_is_edited_and_stays(patch):
    assert patch("kind: Cluster\nspec:\n  x: 1\n", {"x": 2}) == "kind: Cluster\nspec:\n  x: 2\n"
