"""A Helm repository on the lab's release server, with one chart in two versions."""

import io
import json
import tarfile

VERSIONS = ("1.0.0", "1.1.0")
_TEMPLATE = """\
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
data:
  version: {{ .Chart.Version | quote }}
"""


def serve_repository(lab):
    """Gives its entry for `spec.extensions.helm.repositories`."""
    entries = []
    for version in VERSIONS:
        about = {"apiVersion": "v2", "name": "demo", "version": version}
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w:gz") as archive:
            for name, text in {"Chart.yaml": json.dumps(about), "templates/map.yaml": _TEMPLATE}.items():
                member = tarfile.TarInfo(f"demo/{name}")
                member.size = len(text)
                archive.addfile(member, io.BytesIO(text.encode()))
        entries.append({**about, "urls": [lab.serve(f"demo-{version}.tgz", packed.getvalue())]})
    index = lab.serve("index.yaml", json.dumps({"apiVersion": "v1", "entries": {"demo": entries}}).encode())
    return {"name": "lab", "url": index.removesuffix("/index.yaml")}


def chart(name, version):
    return {"name": name, "chartname": "lab/demo", "version": version, "namespace": "default"}


def helm(**fields):
    return {"spec": {"extensions": {"helm": fields}}}
