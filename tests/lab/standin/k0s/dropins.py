"""containerd's managed config, and what each release makes of the drop-ins.

The lab's containerd is always 1.7. From 1.36, what containerd 2 would read is translated for it.
"""

import json
import tomllib
from pathlib import Path

from . import images
from .common import Failure, merged, write
from .layout import Layout
from .release import since

CONFIG = Path("/etc/k0s/containerd.toml")
FOLDER = Path("/etc/k0s/containerd.d")
_MANAGED = "# k0s_managed=true"
_CRI = "io.containerd.grpc.v1.cri"
_IMAGES = "io.containerd.cri.v1.images"
_RUNTIME = "io.containerd.cri.v1.runtime"


def files() -> list[Path]:
    return sorted(FOLDER.glob("*.toml"))


def configure(layout: Layout, profile: dict) -> Path:
    """Write the config unless the user has, and give the file that containerd is to read."""
    if CONFIG.exists() and CONFIG.read_text().splitlines()[:1] != [_MANAGED]:
        return CONFIG
    sandbox = images.uri(profile.get("pauseImage") or images.defaults()["pause"])
    return (_version_3 if since("1.36") else _version_2)(layout, sandbox)


def rejection(path: Path) -> str:
    """Why the pre-flight check of 1.36 and later rejects a drop-in, if it does."""
    try:
        settings = tomllib.loads(path.read_text())
    except tomllib.TOMLDecodeError as error:
        return f"failed to parse TOML: {error}"
    reasons = []
    if settings.get("version", 3) != 3:
        reasons.append(f"unsupported configuration version: expected 3, got {settings['version']}")
    if _CRI in settings.get("plugins", {}):
        reasons.append(f'configuration contains a [plugins."{_CRI}"] section')
    return "\n".join(reasons)


def _read(path: Path) -> dict:
    try:
        return tomllib.loads(path.read_text())
    except tomllib.TOMLDecodeError as error:
        raise Failure(f"can't handle containerd config import {path}: {error}") from None


def _version_2(layout: Layout, sandbox: str) -> Path:
    """k0s merges the files that have the old CRI table. containerd imports the others, and ignores their tables."""
    settings, imports = {"version": 2, "plugins": {_CRI: {"sandbox_image": sandbox}}}, []
    for path in files():
        if _CRI in (found := _read(path)).get("plugins", {}):
            settings = merged(settings, found)
        else:
            imports.append(str(path))
    generated = layout.run / "containerd-cri.toml"
    write(generated, _tables(settings))
    write(CONFIG, f"{_MANAGED}\n{_tables({'version': 2, 'imports': [*imports, str(generated)]})}")
    return CONFIG


def _version_3(layout: Layout, sandbox: str) -> Path:
    """k0s merges nothing: containerd imports every file."""
    plugins = {_IMAGES: {"pinned_images": {"sandbox": sandbox}}}
    managed = {"version": 3, "imports": [str(FOLDER / "*.toml")], "plugins": plugins}
    write(CONFIG, f"{_MANAGED}\n{_tables(managed)}")
    settings = {"version": 2, "plugins": {_CRI: {"sandbox_image": sandbox}}}
    for path in files():
        settings = merged(settings, _for_containerd_1(_read(path)))
    translated = layout.run / "containerd-translated.toml"
    write(translated, _tables(settings))
    return translated


def _for_containerd_1(settings: dict) -> dict:
    plugins = settings.setdefault("plugins", {})
    # containerd 2 migrates the old table unless the file says that it is of version 3.
    old = plugins.pop(_CRI, {})
    cri = merged({} if settings.get("version") == 3 else old, plugins.pop(_RUNTIME, {}))
    cri.pop("disable_cgroup", None)
    if folders := cri.get("cni", {}).pop("bin_dirs", None):
        cri["cni"]["bin_dir"] = folders[0]
    for key, value in plugins.pop(_IMAGES, {}).items():
        if key == "pinned_images":
            cri = merged(cri, {"sandbox_image": value.get("sandbox")})
        elif key in ("snapshotter", "discard_unpacked_layers", "disable_snapshot_annotations"):
            cri = merged(cri, {"containerd": {key: value}})
        else:
            cri = merged(cri, {key: value})
    return settings | {"version": 2, "plugins": plugins | {_CRI: cri}}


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
