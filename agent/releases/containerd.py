"""What changes with containerd 2, which k0s has from 1.36: the format of its config, and its shims."""

from typing import Any

from agent.releases.version import Minor, Version

OLD_CRI = "io.containerd.grpc.v1.cri"
IMAGES = "io.containerd.cri.v1.images"
RUNTIME = "io.containerd.cri.v1.runtime"
BYTE_ORDER_MARK = "\ufeff"


def has_containerd_2(version: Version) -> bool:
    return version.minor >= Minor(1, 36)


def leaves_containerd_2(running: Version | None, target: Version | None) -> bool:
    if running is None or target is None:
        return False
    return has_containerd_2(running) and not has_containerd_2(target)


def lost_containers(running: Version | None, target: Version | None) -> str:
    """What going back costs a host whose containerd is k0s's own. Empty if nothing."""
    if not leaves_containerd_2(running, target):
        return ""
    return "containerd 1 cannot take over the containers that containerd 2 started, and kills them"


def parsed(text: str) -> dict[str, Any]:
    """Empty if it is not TOML."""
    import tomllib  # Late, since few hosts ever need it.

    try:
        return tomllib.loads(text.removeprefix(BYTE_ORDER_MARK))
    except (tomllib.TOMLDecodeError, RecursionError):
        return {}


def refusal(text: str) -> str:
    """Why k0s 1.36, or its containerd, does not start with this drop-in. Empty if both do."""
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
    # k0s and containerd 1 pass over it, and containerd 2 does not.
    return "a byte order mark" if text.startswith(BYTE_ORDER_MARK) else ""


def only_for_containerd_2(text: str) -> bool:
    """Whether it has settings that containerd 1 would ignore."""
    return not _plugins(parsed(text)).keys().isdisjoint((IMAGES, RUNTIME))


def _plugins(config: dict[str, Any]) -> dict[str, Any]:
    plugins = config.get("plugins")
    return plugins if isinstance(plugins, dict) else {}
