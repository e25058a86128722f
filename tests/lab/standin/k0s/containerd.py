"""containerd: its configuration, and the import of image bundles."""

import json
import os
import socket
import subprocess
import tomllib
from contextlib import ExitStack
from pathlib import Path

from . import supervisor
from .common import Failure, background, fingerprint, log, merged, pause, wait_for, write
from .layout import Layout

_CONFIG = Path("/etc/k0s/containerd.toml")
_DROP_INS = Path("/etc/k0s/containerd.d")
_MANAGED = "# k0s_managed=true"


def _toml(value) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value)


def _tables(table: dict, path: tuple = ()) -> str:
    text = f"[{'.'.join(map(json.dumps, path))}]\n" if path else ""
    nested = {key: value for key, value in table.items() if isinstance(value, dict)}
    text += "".join(
        f"{json.dumps(key)} = {_toml(value)}\n" for key, value in table.items() if key not in nested
    )
    return text + "".join(_tables(value, (*path, key)) for key, value in nested.items())


def _configure(layout: Layout, profile: dict) -> None:
    """Merge the drop-ins over defaults that work in a user namespace, unless the user wrote the config."""
    if _CONFIG.exists() and _MANAGED not in _CONFIG.read_text().splitlines():
        return
    cri = {
        "disable_apparmor": True,
        "disable_cgroup": True,
        "disable_hugetlb_controller": True,
        "restrict_oom_score_adj": True,
        "containerd": {"snapshotter": "native"},
        "cni": {"bin_dir": "/opt/cni/bin" if os.path.isdir("/opt/cni/bin") else "/usr/lib/cni"},
    }
    if pause_image := profile.get("pauseImage"):
        cri["sandbox_image"] = f"{pause_image['image']}:{pause_image['version']}"
    settings = {"version": 2, "plugins": {"io.containerd.grpc.v1.cri": cri}}
    for path in sorted(_DROP_INS.glob("*.toml")):
        try:
            settings = merged(settings, tomllib.loads(path.read_text()))
        except tomllib.TOMLDecodeError as error:
            raise Failure(f"can't handle containerd config import {path}: {error}") from None
    generated = layout.run / "containerd-cri.toml"
    write(generated, _tables(settings))
    write(_CONFIG, f'{_MANAGED}\nversion = 2\nimports = ["{generated}"]\n')


def _listens(layout: Layout) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(layout.containerd_socket)) == 0


def _import_bundles(layout: Layout, tried: list) -> None:
    """Import what is new in DATA/images. A failure is only logged, and tried again at the next start."""
    # Kept with containerd's own data, so that the two are lost together.
    record = layout.data / "containerd/imported-bundles.json"
    for bundle in fingerprint(path for path in layout.images.iterdir() if path.is_file()):
        if bundle in tried:
            continue
        tried.append(bundle)
        imported = json.loads(record.read_text()) if record.exists() else []
        if bundle in imported:
            continue
        ctr = supervisor.command("ctr", {"address": layout.containerd_socket, "namespace": "k8s.io"})
        done = subprocess.run([*ctr, "images", "import", "--no-unpack", bundle[0]], capture_output=True)
        if done.returncode:
            log(f"Failed to load OCI bundle {bundle[0]}: {done.stderr.decode().strip()}", "error")
        else:
            write(record, json.dumps([*imported, bundle]))


def start(stack: ExitStack, layout: Layout, profile: dict) -> None:
    for folder in (_DROP_INS, layout.images):
        folder.mkdir(parents=True, exist_ok=True)
    drop_ins = fingerprint(_DROP_INS.glob("*.toml"))
    _configure(layout, profile)
    options = {
        "root": layout.data / "containerd",
        "state": layout.run / "containerd",
        "address": layout.containerd_socket,
        "log-level": "warn",
        "config": _CONFIG,
    }
    child = stack.enter_context(
        supervisor.Child(layout, "containerd", supervisor.command("containerd", options))
    )
    wait_for("containerd is not ready", lambda: _listens(layout), interval=0.02)
    tried: list = []
    _import_bundles(layout, tried)

    def follow_folders(seen: list) -> None:
        while True:
            pause(2)
            try:
                _import_bundles(layout, tried)
                if (current := fingerprint(_DROP_INS.glob("*.toml"))) != seen:
                    seen = current
                    _configure(layout, profile)
                    child.restart()
            except (Failure, OSError) as error:
                log(str(error), "error")

    background(follow_folders, drop_ins)
