"""The JSON Schema for editors."""

import json
import re
import runpy
from pathlib import Path

import pytest

from agent.api.documents import load_documents

FOLDER = Path(__file__).parents[3] / "packaging/schema"
SCHEMA = json.loads((FOLDER / "upgrade.json").read_text())
TYPES = {"object": dict, "array": list, "string": str, "integer": int, "boolean": bool}
HEAD = "apiVersion: k0s-agent.dev/v1alpha1\nkind: Upgrade\nmetadata: {name: k0s, labels: {a: b}}\n"
SAMPLES = [
    ("spec: {version: v1.34.3+k0s.0}", []),
    ("spec: {version: 1.34.3+k0s.0, workers: {maxUnavailable: 2}, drain: {enabled: false}}", []),
    ("spec: {workers: {maxUnavailable: 25%}, hosts: {selector: {matchLabels: {pool: a}}}}", []),
    ("spec: {binaries: [{arch: AMD64, url: 'https://mirror.example/k0s'}]}", []),
    ("spec: {config: {spec: {telemetry: {enabled: false}, network: {kuberouter: {mtu: 1400}}}}}", []),
    ("spec: {directories: [{path: /srv/a, mode: '0750', mustContain: [ca.crt]}]}", []),
    ("", ["spec"]),
    ("spec: {verison: v1.34.3+k0s.0}", ["verison"]),
    ("spec: {version: v1.34, probation: 90, paused: 'no'}", ["version", "probation", "paused"]),
    ("spec: {workers: {maxUnavailable: 0%}}", ["maxUnavailable"]),
    ("spec: {binaries: [{arch: amd64}]}", ["url"]),
    ("spec: {hosts: {selector: {matchExpressions: [{key: a, operator: Is}]}}}", ["operator"]),
]


def faults(value, schema, name=""):
    """The fields at fault, by the keywords that these samples need."""
    kinds = schema.get("type", list(TYPES)) if schema else []
    if (
        type(value) not in [TYPES[kind] for kind in ([kinds] if isinstance(kinds, str) else kinds)]
        or value not in schema.get("enum", [schema.get("const", value)])
        or (isinstance(value, str) and not re.search(schema.get("pattern", ""), value))
    ):
        yield name
    elif isinstance(value, list):
        for item in value:
            yield from faults(item, schema["items"], name)
    elif isinstance(value, dict):
        yield from (key for key in schema.get("required", ()) if key not in value)
        for key, item in value.items():
            inner = schema.get("properties", {}).get(key, schema.get("additionalProperties", True))
            yield from () if inner is True else faults(item, inner, key)


def test_it_is_current():
    generated = runpy.run_path(FOLDER / "generate.py")["text"]()

    assert json.loads(generated) == SCHEMA, "run `PYTHONPATH=. .venv/bin/python packaging/schema/generate.py`"


@pytest.mark.parametrize(("sample", "at_fault"), SAMPLES)
def test_samples(sample, at_fault):
    (document,) = load_documents(HEAD + sample, "sample")

    assert list(faults(document, SCHEMA)) == at_fault


def test_it_has_nothing_that_an_editor_cannot_read():
    assert not re.search(r"x-kubernetes|\(\?[a-zP]", json.dumps(SCHEMA))
