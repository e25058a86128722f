"""Reads Upgrades and Freezes from manifests and prints them as manifests, as `agentctl validate` does."""

import argparse
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, TypeVar

from agent.api import formats
from agent.api.core import ManagedMetadata
from agent.api.errors import BadInput, nearest, refusal
from agent.api.freeze import Freeze, FreezeSpec
from agent.api.kinds import AUTOPILOT_PLAN, UPDATE_CONFIG, Kind
from agent.api.meta import API_VERSION, GROUP, Data, Json, LabelKey, LabelValue, Metadata, Object, to_json
from agent.api.requests import (
    EDITOR_ANNOTATION,
    EXPEDITE_ANNOTATION,
    REQUESTER_ANNOTATION,
    REQUESTS_ANNOTATION,
)
from agent.api.rules import check, obeys
from agent.api.units import some
from agent.api.upgrade import Upgrade, UpgradeSpec
from agent.api.upgradekinds import FREEZE, UPGRADE
from agent.api.validation import LAST_APPLIED_ANNOTATION, checked, faults_as_written
from agent.cli.output import say_objects, suggested
from agent.runtime.documents import convert, load_written, read_stream, read_text
from agent.runtime.documents import dump_yaml as dump_yaml
from agent.runtime.yamltree import UnquotedScalar, plain

T = TypeVar("T", bound=Object)

# Metadata fields that `kubectl get -o yaml` prints, but that are ignored in a manifest.
_STORED_METADATA = (
    *("creationTimestamp", "deletionGracePeriodSeconds", "deletionTimestamp", "finalizers", "generation"),
    *("managedFields", "namespace", "ownerReferences", "resourceVersion", "selfLink", "uid"),
)
_STORED_ANNOTATIONS = (
    LAST_APPLIED_ANNOTATION,
    REQUESTS_ANNOTATION,
    EXPEDITE_ANNOTATION,
    EDITOR_ANNOTATION,
    REQUESTER_ANNOTATION,
)


class _Metadata(Data):
    name: Annotated[str, obeys(formats.NAME)] | None = None
    labels: dict[LabelKey, LabelValue] = {}
    annotations: dict[str, str] = {}


class _Envelope(Data):
    api_version: str
    kind: str
    metadata: _Metadata = _Metadata()
    status: Any = None

    @property
    def annotations(self) -> dict[str, str]:
        """The manifest's annotations, without those that kubectl and agentctl write on a stored object."""
        return {
            key: text for key, text in self.metadata.annotations.items() if key not in _STORED_ANNOTATIONS
        }


class _Manifest(_Envelope):
    spec: UpgradeSpec = UpgradeSpec()


class _FreezeManifest(_Envelope):
    spec: FreezeSpec = FreezeSpec()


def validate(args: argparse.Namespace) -> int:
    upgrades, freezes = load_manifests(args.file)
    print_manifests([*map(freeze_manifest, freezes), *map(manifest, upgrades)], args.json)
    return 0


def load_manifests(path: str) -> tuple[list[Upgrade], list[Freeze]]:
    """Read and validate the Upgrades and Freezes in a file (`-` is standard input), ignoring other kinds."""
    source, objects = load_objects(path)
    freezes = [each for each in objects if each["kind"].lower() == "freeze"]
    upgrades = [each for each in objects if _meant_as_upgrade(each)]
    if not (upgrades or freezes):
        for is_one, kind in ((is_plan, "Plan"), (is_update_config, "UpdateConfig")):
            if any(map(is_one, objects)):
                remedy = f"Convert it with {suggested('agentctl', 'import', path)}."
                raise BadInput(f"{source} holds an Autopilot {kind}, not an Upgrade", remedy)
        raise BadInput(f"{source} holds no Upgrade{found_instead(objects)}")
    return _read_each(upgrades, _upgrade, UPGRADE, source), _read_each(freezes, _freeze, FREEZE, source)


def _read_each(documents: list[Json], read: Callable[[Json, str], T], kind: Kind[T], source: str) -> list[T]:
    """Read each document of one kind with `read`, and refuse two objects of the same name."""
    found = [
        read(each, source if len(documents) == 1 else f"{source}, {kind.name} {at} of {len(documents)}")
        for at, each in enumerate(documents, 1)
    ]
    if twice := [name for name, count in Counter(each.name for each in found).items() if count > 1]:
        raise BadInput(
            f"{source} has more than one {kind.name} named {some(twice)}", "Give each its own name."
        )
    return found


def freeze_manifest(freeze: Freeze) -> Json:
    given = Metadata(freeze.name, labels=freeze.metadata.labels, annotations=freeze.metadata.annotations)
    spec = {key: value for key, value in to_json(freeze.spec).items() if value}
    return {"apiVersion": API_VERSION, "kind": FREEZE.name, "metadata": to_json(given), "spec": spec}


def manifest(upgrade: Upgrade) -> Json:
    """Return the Upgrade as a manifest to apply, with defaults filled in and without status."""
    given = Metadata(upgrade.name, labels=upgrade.metadata.labels, annotations=upgrade.metadata.annotations)
    written = {"metadata": to_json(given), "spec": to_json(upgrade.spec)}
    return {"apiVersion": API_VERSION, "kind": UPGRADE.name, **written}


def load_objects(path: str) -> tuple[str, list[Json]]:
    """Return a name for the file to use in messages, and its Kubernetes objects as written.

    The path `-` is standard input. A List is replaced by its items.
    """
    source = "standard input" if path == "-" else path
    text = read_stream(sys.stdin.buffer, source) if path == "-" else read_text(Path(path))
    return source, list(_objects(load_written(text, source), f"{source}, document"))


def is_plan(document: Json) -> bool:
    # The API group is checked too, because Rancher's system-upgrade-controller also has a kind named Plan.
    return _is(document, AUTOPILOT_PLAN)


def is_update_config(document: Json) -> bool:
    return _is(document, UPDATE_CONFIG)


def _is(document: Json, kind: Kind[Object]) -> bool:
    return document["kind"] == kind.name and _group(document) == kind.api_version.partition("/")[0]


def found_instead(objects: list[Json]) -> str:
    """Describe what the file does hold, as the ending of the error message "FILE holds no X"."""
    kinds = dict.fromkeys(
        f"{each['kind']} ({plain(each.get('apiVersion')) or 'no apiVersion'})" for each in objects
    )
    return f", only {some(kinds)}" if objects else ": it is empty"


def _objects(documents: list[Any], place: str) -> Iterator[Json]:
    """Yield the Kubernetes objects in the documents, looking inside lists. `place` names a document in errors."""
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
    """Return whether the document seems intended as an Upgrade, even with a typo in its kind or apiVersion.

    Such a document then fails validation, where it would otherwise be silently ignored.
    """
    kind: str = document["kind"]
    return kind.lower() == "upgrade" or (_group(document) == GROUP and kind.lower() not in ("host", "freeze"))


def _without_stored_metadata(document: Json) -> Json:
    if isinstance(metadata := document.get("metadata"), dict):
        for key in _STORED_METADATA:
            metadata.pop(key, None)
    return document


def _freeze(document: Json, source: str) -> Freeze:
    found = convert(_without_stored_metadata(document), _FreezeManifest, source)
    faults = _envelope_faults(found, FREEZE)
    check(found.spec, "spec", faults)
    if faults:
        raise refusal(faults, source)
    given = found.metadata
    return Freeze(
        ManagedMetadata(given.name or "", labels=given.labels, annotations=found.annotations), found.spec
    )


def _upgrade(document: Json, source: str) -> Upgrade:
    found = convert(_without_stored_metadata(document), _Manifest, source)
    faults = [*_envelope_faults(found, UPGRADE), *_ambiguities(document.get("spec") or {})]
    try:
        spec = checked(found.spec)
    except BadInput as error:
        raise refusal([*faults, error.cause], source) from None
    if faults:
        raise refusal(faults, source)
    given = found.metadata
    return Upgrade(Metadata(given.name or "", labels=given.labels, annotations=found.annotations), spec)


def _envelope_faults(found: _Envelope, kind: Kind[Object]) -> list[str]:
    """Return the errors in a manifest's apiVersion, kind and metadata."""
    faults = []
    if found.api_version != API_VERSION:
        faults.append(f"apiVersion must be {API_VERSION}, not {found.api_version!r}")
    if found.kind != kind.name:
        faults.append(f"kind must be {kind.name}, not {found.kind!r}")
    if found.metadata.name is None:
        faults.append("metadata.name is missing")
    check(found.metadata, "metadata", faults)
    return faults


def _ambiguities(spec: Json) -> Iterator[str]:
    """Yield errors that are visible only in the spec as written, and are lost once it is decoded."""
    yield from faults_as_written(spec)
    for at, directory in enumerate(spec.get("directories") or ()):
        mode = directory.get("mode")
        # Kubernetes writes file modes in decimal, so an unquoted 504 may mean 0770. A number such as 750 is
        # too large for a decimal mode, and so is not ambiguous.
        if (
            isinstance(mode, UnquotedScalar)
            and re.fullmatch("[1-5][0-9][0-9]", mode.text)
            and mode.value <= 0o777
        ):
            yield (
                f"spec.directories[{at}].mode {mode.text} may be octal or decimal: "
                f'write it in octal and in quotes, such as "{int(mode.text):04o}" for decimal {mode.text}'
            )


def print_manifests(manifests: list[Json], as_json: bool) -> None:
    if as_json:
        say_objects(manifests)
    else:
        # YAML is UTF-8, whatever the locale.
        sys.stdout.buffer.write("---\n".join(map(_document, manifests)).encode())
        sys.stdout.flush()


def _document(manifest: Json) -> str:
    """Return the manifest as YAML, with unprintable characters escaped so that a terminal cannot obey them.

    The YAML writer leaves some of them unescaped, but only inside double quotes, where escapes are valid.
    """
    return "".join(
        each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in dump_yaml(manifest)
    )
