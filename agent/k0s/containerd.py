"""What changes with containerd 2, which k0s ships from 1.36 on: the config format and the shims."""

from typing import Any

from agent.k0s.version import Minor, Version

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
    """Describe what a downgrade does to containers where k0s manages containerd.

    Return "" if they survive.
    """
    if not leaves_containerd_2(running, target):
        return ""
    return "containerd 1 cannot take over the containers that containerd 2 started, and kills them"


def parsed(text: str) -> dict[str, Any]:
    """Parse a containerd config. Return an empty dict if it is not valid TOML."""
    import tomllib  # Late, since few hosts ever need it.

    try:
        return tomllib.loads(text.removeprefix(BYTE_ORDER_MARK))
    except (tomllib.TOMLDecodeError, RecursionError):
        return {}


def refusal(text: str) -> str:
    """Return why k0s 1.36 or its containerd would not start with this drop-in, or "" if both would."""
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
    return "a byte order mark" if text.startswith(BYTE_ORDER_MARK) else ""


def only_for_containerd_2(text: str) -> bool:
    """Whether the config has settings that only containerd 2 reads, and that containerd 1 would ignore."""
    return not _plugins(parsed(text)).keys().isdisjoint((IMAGES, RUNTIME))


def _plugins(config: dict[str, Any]) -> dict[str, Any]:
    plugins = config.get("plugins")
    return plugins if isinstance(plugins, dict) else {}
