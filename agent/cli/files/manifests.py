"""Reads Upgrades from manifests, and prints them again."""

import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agent.api import constraints
from agent.api.emptyhosts import LAST_APPLIED_ANNOTATION, faults_as_written
from agent.api.errors import BadInput
from agent.api.kinds import AUTOPILOT_PLAN, UPDATE_CONFIG, UPGRADE, Kind
from agent.api.meta import API_VERSION, GROUP, Data, Json, Metadata, Object, to_json
from agent.api.requests import EDITOR_ANNOTATION, REQUESTER_ANNOTATION, REQUESTS_ANNOTATION
from agent.api.units import some
from agent.api.upgrade import Upgrade, UpgradeSpec
from agent.api.validation import checked, text_fault
from agent.cli.output import suggested
from agent.formats.documents import convert, load_written, nearest, read_stream, read_text, refusal
from agent.formats.documents import dump_yaml as dump_yaml
from agent.formats.written import Bare, plain

# What `kubectl get -o yaml` prints, and a manifest has no say in.
_STORED_METADATA = (
    *("creationTimestamp", "deletionGracePeriodSeconds", "deletionTimestamp", "finalizers", "generation"),
    *("managedFields", "namespace", "ownerReferences", "resourceVersion", "selfLink", "uid"),
)
_STORED_ANNOTATIONS = (
    LAST_APPLIED_ANNOTATION,
    REQUESTS_ANNOTATION,
    EDITOR_ANNOTATION,
    REQUESTER_ANNOTATION,
)


class _Metadata(Data):
    name: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class _Manifest(Data):
    api_version: str
    kind: str
    metadata: _Metadata = _Metadata()
    spec: UpgradeSpec = UpgradeSpec()
    status: Any = None


def load_upgrades(path: str) -> list[Upgrade]:
    """The Upgrades in a file, or in standard input for `-`, checked. Other kinds are passed over."""
    source, objects = load_objects(path)
    ours = [each for each in objects if _meant_as_upgrade(each)]
    if not ours:
        if any(map(is_plan, objects)):
            raise BadInput(
                f"{source} holds an Autopilot Plan, not an Upgrade",
                f"Convert it with {suggested('agentctl', 'import', path)}.",
            )
        if any(map(is_update_config, objects)):
            raise BadInput(
                f"{source} holds an Autopilot UpdateConfig, not an Upgrade",
                f"Convert it with {suggested('agentctl', 'import', path)}.",
            )
        raise BadInput(f"{source} holds no Upgrade{found_instead(objects)}")
    upgrades = [
        _upgrade(each, source if len(ours) == 1 else f"{source}, Upgrade {at} of {len(ours)}")
        for at, each in enumerate(ours, 1)
    ]
    if twice := [name for name, count in Counter(each.name for each in upgrades).items() if count > 1]:
        raise BadInput(f"{source} has more than one Upgrade named {some(twice)}", "Give each its own name.")
    return upgrades


def manifest(upgrade: Upgrade) -> Json:
    """What a person would apply, with defaults filled in."""
    given = Metadata(upgrade.name, labels=upgrade.metadata.labels, annotations=upgrade.metadata.annotations)
    written = {"metadata": to_json(given), "spec": to_json(upgrade.spec)}
    return {"apiVersion": API_VERSION, "kind": UPGRADE.name, **written}


def load_objects(path: str) -> tuple[str, list[Json]]:
    """The name to call the file by, and the Kubernetes objects in it as written, with Lists unpacked."""
    source = "standard input" if path == "-" else path
    text = read_stream(sys.stdin.buffer, source) if path == "-" else read_text(Path(path))
    return source, list(_objects(load_written(text, source), f"{source}, document"))


def is_plan(document: Json) -> bool:
    # Rancher's system-upgrade-controller has a Plan too.
    return _is(document, AUTOPILOT_PLAN)


def is_update_config(document: Json) -> bool:
    return _is(document, UPDATE_CONFIG)


def _is(document: Json, kind: Kind[Object]) -> bool:
    return document["kind"] == kind.name and _group(document) == kind.api_version.partition("/")[0]


def found_instead(objects: list[Json]) -> str:
    """Ends the sentence "… holds no X"."""
    kinds = dict.fromkeys(
        f"{each['kind']} ({plain(each.get('apiVersion')) or 'no apiVersion'})" for each in objects
    )
    return f", only {some(kinds)}" if objects else ": it is empty"


def _objects(documents: list[Any], place: str) -> Iterator[Json]:
    for at, document in enumerate(documents, 1):
        here = f"{place} {at}"
        if isinstance(document, list):
            yield from _objects(document, f"{here}, item")
        elif not isinstance(document, dict):
            raise BadInput(f"{here} is not a Kubernetes object", "Check that it is the right file.")
        elif not isinstance(document.get("kind"), str):
            typo = nearest("kind", document.keys() - {"kind"})
            raise BadInput(
                f"{here} has no `kind`" + (f": is `{typo}` meant to be that?" if typo else ""),
                "Every object needs apiVersion, kind, metadata and spec.",
            )
        elif document["kind"].endswith("List") and isinstance(document.get("items"), list):
            yield from _objects(document["items"], f"{here}, item")
        else:
            yield document


def _group(document: Json) -> str:
    return str(plain(document.get("apiVersion"))).partition("/")[0]


def _meant_as_upgrade(document: Json) -> bool:
    """True also with a slip in its kind or its apiVersion, so that it is refused and not passed over."""
    kind: str = document["kind"]
    return kind.lower() == "upgrade" or (_group(document) == GROUP and kind != "Host")


def _upgrade(document: Json, source: str) -> Upgrade:
    if isinstance(metadata := document.get("metadata"), dict):
        for key in _STORED_METADATA:
            metadata.pop(key, None)
    found = convert(document, _Manifest, source)
    faults = [*filter(None, _envelope_faults(found)), *_ambiguities(document.get("spec") or {})]
    try:
        spec = checked(found.spec)
    except BadInput as error:
        raise refusal([*faults, error.cause], source) from None
    if faults:
        raise refusal(faults, source)
    annotations = {
        key: text for key, text in found.metadata.annotations.items() if key not in _STORED_ANNOTATIONS
    }
    return Upgrade(Metadata(found.metadata.name, labels=found.metadata.labels, annotations=annotations), spec)


def _envelope_faults(found: _Manifest) -> Iterator[str]:
    if found.api_version != API_VERSION:
        yield f"apiVersion must be {API_VERSION}, not {found.api_version!r}"
    if found.kind != UPGRADE.name:
        yield f"kind must be {UPGRADE.name}, not {found.kind!r}"
    name = found.metadata.name
    yield text_fault(constraints.NAME, name, "metadata.name") if name else "metadata.name is missing"
    for key, value in found.metadata.labels.items():
        yield text_fault(constraints.LABEL_KEY, key, "a key of metadata.labels")
        yield text_fault(constraints.LABEL_VALUE, value, f"metadata.labels.{key}")


def _ambiguities(spec: Json) -> Iterator[str]:
    """Faults that show only in how the spec was written."""
    yield from faults_as_written(spec)
    for at, directory in enumerate(spec.get("directories") or ()):
        mode = directory.get("mode")
        # Kubernetes writes modes in decimal, so 504 may well be 0770. 750 is too large to be one of those.
        if isinstance(mode, Bare) and re.fullmatch("[1-5][0-9][0-9]", mode.text) and mode.value <= 0o777:
            yield (
                f"spec.directories[{at}].mode {mode.text} may be octal or decimal: "
                f'write it in octal and in quotes, such as "{int(mode.text):04o}" for decimal {mode.text}'
            )
