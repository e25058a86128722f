"""The CustomResourceDefinitions, generated from the types. `python -m agent.api.schema DIR` writes them."""

import sys
from pathlib import Path

from msgspec import inspect

from agent import __version__
from agent.api import formats, kinds
from agent.api.meta import GROUP, MANAGED_BY, MANAGER, Data, Json, Object
from agent.api.rules import joined, rule_of
from agent.api.specrules import no_nulls
from agent.api.upgradekinds import FREEZE, UPGRADE, enum_values
from agent.runtime.documents import dump_yaml

AGENT_VERSION_ANNOTATION = f"{GROUP}/agent-version"

# A worker writes its own status, so the schema limits its size. The limits are far above what an agent writes.
_LOOSE_BOUNDS: dict[str, Json] = {"string": {"maxLength": 256 << 10}, "array": {"maxItems": 10_000}}
_SCALARS: dict[type[inspect.Type], Json] = {
    inspect.StrType: {"type": "string"},
    inspect.BoolType: {"type": "boolean"},
    inspect.IntType: {"type": "integer", "format": "int64"},
    inspect.FloatType: {"type": "number"},
    inspect.DateTimeType: {"type": "string", "format": "date-time"},
}


def crds() -> list[Json]:
    return [_upgrade_crd(), _host_crd(), _freeze_crd()]


def _upgrade_crd() -> Json:
    schema = _root(UPGRADE.type, constrained=True)
    schema["required"] = ["spec"]
    _refuse_nulls(schema)
    # The Upgrade's name becomes part of a label key, which limits its length.
    schema["properties"]["metadata"]["properties"] = {
        "name": {"type": "string", "maxLength": formats.NAME.longest}
    }
    # Without this default, Flux and other users of kstatus would take a new Upgrade, which has no status, as ready.
    schema["properties"]["status"]["default"] = {"observedGeneration": -1}
    columns = [
        _column("Target", ".status.target"),
        _column("Next", ".status.follow.next") | {"priority": 1},
        _column("Running", ".status.version"),
        _column("Phase", ".status.phase"),
        _column("Progress", ".status.progress"),
        # The phase stays Complete when a host later drifts or falls silent.
        _column("Ready", '.status.conditions[?(@.type=="Ready")].status'),
        _column("Message", ".status.message"),
        _column("Age", ".metadata.creationTimestamp", type="date"),
    ]
    return _crd(UPGRADE, "Cluster", schema, columns)


def _host_crd() -> Json:
    # The Host needs no constraints, because it holds only parts of an Upgrade that has already been validated.
    schema = _root(kinds.HOST.type, constrained=False)
    schema["description"] = (
        "One machine of the cluster, named after its Node or else its hostname. "
        "The agents write this object, and you only read it."
    )
    _limit_sizes(schema["properties"]["status"])
    columns = [
        _column("Role", ".status.machine.role"),
        _column("Version", ".status.version"),
        _column("Target", ".spec.step.version"),
        _column("Phase", ".status.phase"),
        _column("Healthy", ".status.healthy", type="boolean"),
        _column("Message", ".status.message"),
        _column("Agent", ".status.agent.version") | {"priority": 1},
    ]
    return _crd(kinds.HOST, "Namespaced", schema, columns)


def _freeze_crd() -> Json:
    schema = _root(FREEZE.type, constrained=True)
    columns = [
        _column("Phase", ".status.phase"),
        _column("From", ".spec.from"),
        _column("Until", ".spec.until"),
        _column("Reason", ".spec.reason"),
    ]
    return _crd(FREEZE, "Cluster", schema, columns)


def _column(name: str, path: str, type: str = "string") -> Json:
    return {"name": name, "type": type, "jsonPath": path}


def _crd(kind: kinds.Kind[Object], scope: str, schema: Json, columns: list[Json]) -> Json:
    return {
        "apiVersion": kinds.CRD.api_version,
        "kind": kinds.CRD.name,
        "metadata": {
            "name": f"{kind.plural}.{GROUP}",
            "labels": {MANAGED_BY: MANAGER},
            "annotations": {AGENT_VERSION_ANNOTATION: __version__},
        },
        "spec": {
            "group": GROUP,
            "scope": scope,
            "names": {
                "kind": kind.name,
                "listKind": f"{kind.name}List",
                "plural": kind.plural,
                "singular": kind.name.lower(),
                "categories": [MANAGER],
            },
            "versions": [
                {
                    "name": kind.api_version.removeprefix(f"{GROUP}/"),
                    "served": True,
                    "storage": True,
                    "subresources": {"status": {}},
                    "additionalPrinterColumns": columns,
                    "schema": {"openAPIV3Schema": schema},
                }
            ],
        },
    }


def _root(type: type[Object], constrained: bool) -> Json:
    """Return the schema of a whole object. With `constrained`, it includes the validation rules of the fields."""
    schema = _schema(inspect.type_info(type), constrained)
    known = {"apiVersion": {"type": "string"}, "kind": {"type": "string"}, "metadata": {"type": "object"}}
    return schema | {"properties": known | {key: schema["properties"][key] for key in ("spec", "status")}}


def schema_of(type: type[Data]) -> Json:
    """Return the fields of any type, with their descriptions, in the form that a CRD has."""
    return _schema(inspect.type_info(type), constrained=False)


def _schema(info: inspect.Type, constrained: bool) -> Json:
    """Return a structural schema for the type.

    msgspec's own JSON schemas use `$ref` and `anyOf`, which Kubernetes does not accept.
    """
    match info:
        case inspect.Metadata():
            schema = _schema(info.type, constrained) | (info.extra_json_schema or {})
            return joined(schema, rule_of(info).schema()) if constrained else schema
        case inspect.StructType():
            schema = _object(info, constrained)
            return joined(schema, rule_of(info).schema()) if constrained else schema
        case inspect.UnionType():
            return _union(info, constrained)
        case inspect.DictType(value_type=inspect.AnyType()):
            return {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        case inspect.DictType():
            return {"type": "object", "additionalProperties": _schema(info.value_type, constrained)}
        case inspect.CollectionType():
            return {"type": "array", "items": _schema(info.item_type, constrained)}
    return _scalar(info)


def _scalar(info: inspect.Type) -> Json:
    if values := enum_values(info):
        return {"type": "string", "enum": values}
    return dict(_SCALARS[type(info)])


def _union(info: inspect.UnionType, constrained: bool) -> Json:
    """Return the schema of an optional type or an int-or-string, the only unions that these CRDs have."""
    options = [each for each in info.types if not isinstance(each, inspect.NoneType)]
    if {type(each) for each in options} == {inspect.IntType, inspect.StrType}:
        return {"x-kubernetes-int-or-string": True}
    (only,) = options
    return _schema(only, constrained)


def _object(info: inspect.StructType, constrained: bool) -> Json:
    schema: Json = {"description": " ".join(info.cls.__doc__.split())} if info.cls.__doc__ else {}
    schema["type"] = "object"
    if required := [field.encode_name for field in info.fields if field.required]:
        schema["required"] = required
    schema["properties"] = {field.encode_name: _field(field, constrained) for field in info.fields}
    return schema


def _field(field: inspect.Field, constrained: bool) -> Json:
    schema = _schema(field.type, constrained)
    # A pattern for a time allows more spellings than the format date-time would.
    if "pattern" in schema:
        schema.pop("format", None)
    # A default is only mentioned in the description. If the API server wrote it into a list entry, GitOps
    # tools would report drift.
    if "description" in schema and isinstance(field.default, str | int) and field.default != "":
        spelt = str(field.default).lower() if isinstance(field.default, bool) else field.default
        schema["description"] += f" Default: {spelt}."
    elif "description" in schema and isinstance(field.default, tuple) and field.default:
        schema["description"] += f" Default: [{', '.join(field.default)}]."
    # When server-side apply removes the last entry of a list that merges by entry, it sets the list to null
    # if another manager owns the list itself, as whoever wrote the list does. Only a default turns that null
    # back into a list.
    if "x-kubernetes-list-type" in schema:
        schema["default"] = []
    return schema


def _refuse_nulls(schema: Json) -> None:
    """Add a CEL rule, at every level of the schema that has a nullable field, that rejects a null there.

    Those fields are nullable only so that the API server does not drop a null before the rule sees it.
    """
    fields = schema.get("properties", {})
    if any(each.get("nullable") for each in fields.values()):
        schema |= joined(schema, no_nulls(fields))
    for each in fields.values():
        _refuse_nulls(each)


def _limit_sizes(schema: Json) -> None:
    """Add a maximum size to the strings and lists of the schema, in place."""
    if "enum" not in schema and "format" not in schema:
        schema |= _LOOSE_BOUNDS.get(schema["type"], {})
    for inner in [schema["items"]] if "items" in schema else schema.get("properties", {}).values():
        _limit_sizes(inner)


def write_crds(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for crd in crds():
        header = "# Generated by `python -m agent.api.schema packaging/crds`. Do not edit.\n"
        (folder / f"{crd['spec']['names']['plural']}.yaml").write_text(header + dump_yaml(crd))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: python -m agent.api.schema DIR")
    write_crds(Path(sys.argv[1]))
