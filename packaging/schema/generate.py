"""Writes upgrade.json, the JSON Schema that editors use, from the CRD that the types generate."""

import json
from pathlib import Path

from agent.api.meta import Json
from agent.api.schema import crds
from agent.api.upgradekinds import UPGRADE

PATH = Path(__file__).with_name("upgrade.json")


def text() -> str:
    crd = next(each for each in crds() if each["spec"]["names"]["kind"] == UPGRADE.name)
    served = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    schema = _plain(served)
    schema["required"] = ["apiVersion", "kind", "metadata", "spec"]
    schema["properties"] |= {
        "apiVersion": {"const": UPGRADE.api_version},
        "kind": {"const": UPGRADE.name},
        "metadata": served["properties"]["metadata"],
        "status": {"type": "object", "description": "Written by the coordinator."},
    }
    header = {"$schema": "http://json-schema.org/draft-07/schema#", "title": UPGRADE.name}
    return json.dumps(header | schema, indent=2) + "\n"


def _plain(schema: Json) -> Json:
    """Without what only Kubernetes understands, and with a misspelt field as an error."""
    dropped = ("format", "nullable")
    plain = {key: value for key, value in schema.items() if not key.startswith("x-") and key not in dropped}
    if schema.get("x-kubernetes-int-or-string"):
        plain["type"] = ["integer", "string"]
    # Editors use JavaScript's patterns, which have no such flag.
    if schema.get("pattern", "").startswith("(?i)"):
        del plain["pattern"]
    for key in ("items", "additionalProperties"):
        if key in schema:
            plain[key] = _plain(schema[key])
    if "properties" in schema:
        plain["properties"] = {name: _plain(field) for name, field in schema["properties"].items()}
        plain["additionalProperties"] = schema.get("x-kubernetes-preserve-unknown-fields", False)
    return plain


if __name__ == "__main__":
    PATH.write_text(text())
