"""containerd and its configuration."""

import json
import os
import socket
import tomllib
from contextlib import ExitStack
from pathlib import Path

from . import bundles, supervisor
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
    archives = bundles.load_all(layout, None)

    def follow_folders(seen: list, archives: list) -> None:
        while True:
            pause(2)
            try:
                if bundles.WATCHED:
                    archives = bundles.load_all(layout, archives)
                if (current := fingerprint(_DROP_INS.glob("*.toml"))) != seen:
                    seen = current
                    _configure(layout, profile)
                    child.restart()
            except (Failure, OSError) as error:
                log(str(error), "error")

    background(follow_folders, drop_ins, archives)
