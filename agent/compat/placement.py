"""The released functions that handled the binary and the config together."""

from pathlib import Path

from agent.host.act import placement
from agent.host.act.placement import Kept


def keep(binary: Path, running_exe: Path, config_file: Path | None) -> Kept:
    kept = placement.keep_binary(binary, running_exe)
    return placement.keep_config(config_file, kept) if config_file else kept


def install(binary: Path, staged: Path | None, config_file: Path | None, config_text: str | None) -> None:
    if staged:
        placement.install_binary(binary, staged)
    if config_file and config_text is not None:
        placement.install_config(config_file, config_text)


def restore(binary: Path, config_file: Path | None, kept: Kept) -> None:
    placement.restore_binary(binary, kept)
    if config_file:
        placement.restore_config(config_file, kept)
