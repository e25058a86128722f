"""What changes with containerd 2, which k0s ships from 1.36 on, and how a drop-in is converted for it."""

from dataclasses import dataclass, field
from typing import Any

from agent.k0s.version import Minor, Version

OLD_CRI = "io.containerd.grpc.v1.cri"
IMAGES = "io.containerd.cri.v1.images"
RUNTIME = "io.containerd.cri.v1.runtime"
BYTE_ORDER_MARK = "\ufeff"

Key = tuple[str, ...]
Table = dict[str, Any]

_CRI, _IMAGES, _RUNTIME = (("plugins", name) for name in (OLD_CRI, IMAGES, RUNTIME))
_RUNTIMES = (*_CRI, "containerd", "runtimes", "*")
# Settings under these keys do not exist in version 3, unless `_MOVES` lists them.
_GONE: tuple[Key, ...] = (
    _CRI,
    ("plugins", "cri"),
    ("plugins", "io.containerd.runtime.v1.linux"),
    ("plugins", "io.containerd.snapshotter.v1.aufs"),
    ("plugins", "io.containerd.runtime.v2.task", "sched_core"),
)
# A removed setting can be dropped if it has its default value. These are the defaults that are not empty.
_DEFAULTS: dict[str, object] = {
    "disable_tcp_service": True,
    "stream_server_address": "127.0.0.1",
    "stream_server_port": "0",
    "stream_idle_timeout": "4h0m0s",
    "runtime": "runc",
    "shim": "containerd-shim",
}
_REMOVED_VALUES = {
    "runtime_type": ("io.containerd.runc.v1", "io.containerd.runtime.v1.linux"),
    "snapshotter": ("aufs",),
}


@dataclass
class Conversion:
    config: Table = field(default_factory=lambda: {"version": 3})
    # The settings that cannot be carried over, as dotted keys.
    refused: list[str] = field(default_factory=list)


def has_containerd_2(version: Version) -> bool:
    return version.minor >= Minor(1, 36)


def leaves_containerd_2(running: Version | None, target: Version | None) -> bool:
    if running is None or target is None:
        return False
    return has_containerd_2(running) and not has_containerd_2(target)


def lost_containers(running: Version | None, target: Version | None) -> str | None:
    """Describe what a downgrade does to containers where k0s manages containerd.

    Return None if they survive.
    """
    if not leaves_containerd_2(running, target):
        return None
    return "containerd 1 cannot take over the containers that containerd 2 started, and kills them"


def parsed(text: str) -> dict[str, Any]:
    """Parse a containerd config. Return an empty dict if it is not valid TOML."""
    import tomllib  # Late, since few hosts ever need it.

    try:
        return tomllib.loads(text.removeprefix(BYTE_ORDER_MARK))
    except (tomllib.TOMLDecodeError, RecursionError):
        return {}


def refusal(text: str) -> str | None:
    """Return why k0s 1.36 or its containerd would not start with this drop-in, or None if both would."""
    import tomllib

    try:
        config = tomllib.loads(text.removeprefix(BYTE_ORDER_MARK))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        return f"not TOML: {error}"
    version = config.get("version", 3)
    if version != 3 or not isinstance(version, int):
        return f"version = {version!r}"
    if OLD_CRI in _plugins(config):
        return f'a plugins."{OLD_CRI}" table'
    # k0s and containerd 1 ignore a byte order mark, but containerd 2 rejects it.
    return "a byte order mark" if text.startswith(BYTE_ORDER_MARK) else None


def only_for_containerd_2(text: str) -> bool:
    """Whether the config has settings that only containerd 2 reads, and that containerd 1 would ignore."""
    return not _plugins(parsed(text)).keys().isdisjoint((IMAGES, RUNTIME))


def _plugins(config: dict[str, Any]) -> dict[str, Any]:
    plugins = config.get("plugins")
    return plugins if isinstance(plugins, dict) else {}


def _keys(table: Key, names: str) -> list[Key]:
    """The full key of each of the dotted, space-separated `names` under a TOML table."""
    return [(*table, *name.split(".")) for name in names.split()]


def _moved(old: Key, new: Key, names: str) -> dict[Key, Key]:
    """Map the key of each named setting under the `old` table to its key under the `new` table."""
    return dict(zip(_keys(old, names), _keys(new, names), strict=True))


# Maps each version 2 key to its version 3 key. Nested keys move with their parent. `*` matches a name that
# the user chose, such as a runtime's.
_MOVES: dict[Key, Key] = {
    **_moved(
        _CRI,
        _IMAGES,
        """image_decryption image_pull_progress_timeout image_pull_with_sync_fs max_concurrent_downloads
        stats_collect_period registry.config_path registry.mirrors registry.auths registry.headers
        registry.configs.*.auth""",
    ),
    **_moved(
        (*_CRI, "containerd"), _IMAGES, "snapshotter disable_snapshot_annotations discard_unpacked_layers"
    ),
    **_moved(
        _CRI,
        _RUNTIME,
        """cdi_spec_dirs device_ownership_from_security_context disable_apparmor disable_hugetlb_controller
        disable_proc_mount drain_exec_sync_io_timeout enable_cdi enable_selinux enable_unprivileged_icmp
        enable_unprivileged_ports ignore_deprecation_warnings ignore_image_defined_volumes
        max_container_log_line_size netns_mounts_under_state_dir restrict_oom_score_adj selinux_category_range
        tolerate_missing_hugetlb_controller unset_seccomp_profile
        cni.conf_dir cni.conf_template cni.ip_pref cni.max_conf_num cni.setup_serially
        containerd.default_runtime_name containerd.ignore_blockio_not_enabled_errors
        containerd.ignore_rdt_not_enabled_errors""",
    ),
    **_moved(
        _RUNTIMES,
        (*_RUNTIME, "containerd", "runtimes", "*"),
        """base_runtime_spec cni_conf_dir cni_max_conf_num container_annotations options pod_annotations
        privileged_without_host_devices privileged_without_host_devices_all_devices_allowed runtime_path
        runtime_type snapshotter""",
    ),
    (*_RUNTIMES, "sandbox_mode"): (*_RUNTIME, "containerd", "runtimes", "*", "sandboxer"),
    (*_CRI, "sandbox_image"): (*_IMAGES, "pinned_images", "sandbox"),
    (*_CRI, "cni", "bin_dir"): (*_RUNTIME, "cni", "bin_dirs"),
    ("plugins", "io.containerd.monitor.v1.cgroups"): ("plugins", "io.containerd.monitor.task.v1.cgroups"),
    ("plugins", "io.containerd.internal.v1.restart"): (
        "plugins",
        "io.containerd.monitor.container.v1.restart",
    ),
}


def convert(old: Table) -> Conversion:
    """Convert a drop-in from config version 2 to 3. A setting with no counterpart is reported, never dropped."""
    conversion = Conversion()
    for name, value in old.items():
        if name != "version":
            _carry((name,), value, conversion)
    return conversion


def _carry(key: Key, value: Any, conversion: Conversion) -> None:
    """Add a version 2 setting, or a whole table, to the converted config, or else list it as refused."""
    if isinstance(value, dict) and value:
        for name, inner in value.items():
            _carry((*key, name), inner, conversion)
    elif not _carry_setting(key, value, conversion.config):
        conversion.refused.append(_dotted(key))


def _carry_setting(key: Key, value: Any, config: Table) -> bool:
    """Write one setting at its version 3 key. Returns False if the setting would be lost."""
    place = _place(key)
    if place is None:
        # The setting has been removed, which does no harm if it had its default value.
        return bool(value == _DEFAULTS[key[-1]]) if key[-1] in _DEFAULTS else not value
    table = config
    for name in place[:-1]:
        table = table.setdefault(name, {}) if isinstance(table, dict) else table
    if not isinstance(table, dict) or value in _REMOVED_VALUES.get(key[-1], ()):
        return False
    value = [value] if key == (*_CRI, "cni", "bin_dir") else value
    return bool(table.setdefault(place[-1], value) == value)


def _place(key: Key) -> Key | None:
    """Return the version 3 key for a version 2 key, or None if the setting has been removed."""
    for old, new in _MOVES.items():
        pairs = list(zip(old, key, strict=False))
        if len(key) >= len(old) and all(wanted in ("*", name) for wanted, name in pairs):
            chosen = (name for wanted, name in pairs if wanted == "*")
            return (*(next(chosen) if name == "*" else name for name in new), *key[len(old) :])
    return None if any(key[: len(gone)] == gone for gone in _GONE) else key


def _dotted(key: Key) -> str:
    return ".".join(f'"{name}"' if "." in name else name for name in key)
