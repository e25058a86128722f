"""The JSON Schema for editors."""

import json
import re
import runpy
from pathlib import Path

import pytest
from jsonschema.validators import validator_for

from agent.runtime.documents import load_documents

FOLDER = Path(__file__).parents[3] / "packaging/schema"
SCHEMA = json.loads((FOLDER / "upgrade.json").read_text())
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


def faults(document):
    """The fields at fault. An error about an object quotes the field that it lacks, or should not have."""
    for error in validator_for(SCHEMA)(SCHEMA).iter_errors(document):
        about_object = error.validator in ("required", "additionalProperties")
        yield error.message.split("'")[1] if about_object else error.path[-1]


def test_it_is_current():
    generated = runpy.run_path(FOLDER / "generate.py")["text"]()

    assert json.loads(generated) == SCHEMA, "run `PYTHONPATH=. .venv/bin/python packaging/schema/generate.py`"


@pytest.mark.parametrize(("sample", "at_fault"), SAMPLES)
def test_samples(sample, at_fault):
    (document,) = load_documents(HEAD + sample, "sample")

    assert set(faults(document)) == set(at_fault)


def test_it_has_nothing_that_an_editor_cannot_read():
    assert not re.search(r"x-kubernetes|\(\?[a-zP]", json.dumps(SCHEMA))
