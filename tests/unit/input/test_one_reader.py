"""Every way in reads YAML alike. The values are those of sigs.k8s.io/yaml v1.4.0, on go-yaml v2."""

import pytest

from agent.api.configpatch import same
from agent.host.files.k0sconfig import patched_text
from agent.host.files.yamledit import edited
from agent.runtime.documents import convert, load_documents, load_written, read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("entry", "value"),
    [
        ("x: 0X1F", 31),
        ("x: -0X1F", -31),
        ("x: 0B11", 3),
        ("x: 0O17", 15),
        ("x: 1e999", "1e999"),
        ("x: &a !!str 1", "1"),
        ("x:\t1", 1),
        ("x: \t0X1F\t# why", 31),
        ("x:\t[1,\t2]", [1, 2]),
        ("x:\t\n    z:\tno", {"z": False}),
    ],
)
def test_the_checks_and_the_editor_read_the_same_value(tmp_path, encoding, newline, entry, value):
    path = tmp_path / "k0s.yaml"
    path.write_text(f"spec:\n  {entry}\n", encoding, newline=newline)

    assert same(load_documents(read_text(path), "f"), [{"spec": {"x": value}}])
    assert patched_text(path, {"x": value}) is None
    assert load_documents(patched_text(path, {"x": 7}), "f") == [{"spec": {"x": 7}}]


def test_an_edit_keeps_the_tabs_around_a_value():
    assert edited("a:\t0X1F\t# why\nb:\t0X1F\n", {"a": 1, "b": 31}) == "a:\t1\t# why\nb:\t0X1F\n"


def test_the_editor_finds_a_key_by_its_spelling_as_the_checks_do():
    assert edited("on: 1\n", {"on": 2}) == "on: 2\n"


def test_a_typed_field_takes_the_number_or_its_spelling():
    (written,) = load_written("a:\t0X1F\n", "f")

    assert convert(written, dict[str, int], "f") == {"a": 31}
    assert convert(written, dict[str, str], "f") == {"a": "0X1F"}
