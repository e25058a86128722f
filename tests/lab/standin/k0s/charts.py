"""Chart objects and their status. No Helm runs, and nothing is installed."""

import hashlib
import os
import re
import time

from . import config
from .common import write
from .kube import Client
from .layout import Layout
from .release import since

KIND = ("helm.k0sproject.io/v1beta1", "Chart")
PATH = "/apis/helm.k0sproject.io/v1beta1/namespaces/kube-system/charts"
_FINALIZER = "helm.k0sproject.io/uninstall-helm-release"
_VERSION = re.compile(r"v?\d+(\.\d+){0,2}(-[\w.-]+)?(\+[\w.-]+)?")


def _chart(entry: dict) -> dict:
    values = (entry.get("values") or "").rstrip("\n")
    timeout = entry.get("timeout") or "0s"
    spec = {
        "chartName": entry["chartname"],
        "releaseName": entry["name"],
        "namespace": entry["namespace"],
        "timeout": timeout if isinstance(timeout, str) else f"{timeout}ns",
        # k0s's template puts a blank line before the values, and the hash covers it.
        "values": f"\n{values}\n" if values else "",
    }
    spec |= {field: entry[field] for field in ("version", "forceUpgrade") if entry.get(field) is not None}
    name = f"k0s-addon-chart-{entry['name']}"
    metadata = {"name": name, "namespace": "kube-system", "finalizers": [_FINALIZER]}
    return {"apiVersion": KIND[0], "kind": KIND[1], "metadata": metadata, "spec": spec}


def write_manifests(layout: Layout, spec: dict) -> None:
    """Every controller writes these, and the leader applies its own."""
    folder = layout.manifests / "helm"
    folder.mkdir(parents=True, exist_ok=True)
    wanted = {
        folder / f"{entry.get('order') or 0}_helm_extension_{entry['name']}.yaml": _chart(entry)
        for entry in spec["extensions"]["helm"].get("charts", [])
    }
    for path, chart in wanted.items():
        write(path, config.dump(chart))
    for path in set(folder.glob("*_helm_extension_*.yaml")) - set(wanted):
        path.unlink()


def _problem(spec: dict) -> str | None:
    name, version = spec.get("chartName", ""), spec.get("version")
    if name.startswith(("/", ".")) and not os.path.exists(name):
        return f"can't locate chart `{name}`: path not found"
    if version and not _VERSION.fullmatch(version):
        return f"can't locate chart `{name}`: improper constraint: {version}"
    return None


def _next_status(spec: dict, status: dict) -> dict:
    release = spec.get("releaseName", "")
    values_hash = hashlib.sha256((release + spec.get("values", "")).encode()).hexdigest()
    wanted = {
        "releaseName": release,
        "namespace": spec.get("namespace", ""),
        "version": spec.get("version") or "0.1.0",
        "valuesHash": values_hash,
    }
    if wanted.items() <= status.items():
        # In later releases, a spec that returns to what is installed does not clear an earlier error.
        return status if since("1.33") else {key: value for key, value in status.items() if key != "error"}
    if problem := _problem(spec):
        return status | {"error": problem, "valuesHash": values_hash}
    return wanted | {"appVersion": wanted["version"], "revision": status.get("revision", 0) + 1}


def reconcile(api: Client) -> None:
    for chart in api.call("GET", PATH)["items"]:
        metadata, status = chart["metadata"], chart.get("status", {})
        path = f"{PATH}/{metadata['name']}"
        if "deletionTimestamp" in metadata:
            others = [name for name in metadata.get("finalizers", []) if name != _FINALIZER]
            api.call("PATCH", path, {"metadata": {"finalizers": others}})
        elif (changed := _next_status(chart.get("spec", {}), status)) != status:
            updated = time.strftime("%Y-%m-%d %H:%M:%S +0000 UTC", time.gmtime())
            api.call("PUT", f"{path}/status", chart | {"status": changed | {"updated": updated}})
