"""Stores the values that an Upgrade has replaced in k0s.yaml, so that the change can be undone.

The values may be secrets, so they never leave this host.
"""

from pathlib import Path
from urllib.parse import quote

import msgspec

from agent.api.configpatch import reversal
from agent.api.errors import AgentError
from agent.api.meta import Data, Json
from agent.host.act.placement import explained
from agent.runtime import paths
from agent.runtime.files import read_bounded, sync_folder, write_durably

_LARGEST = 16 << 20


class OldValues(Data):
    # Identifies the series of config changes that `undo` reverses.
    series: str
    # The change that puts the old values back.
    undo: Json


def file_of(upgrade: str) -> Path:
    return paths.OLD_CONFIG_DIR / f"{quote(upgrade, safe='')}.json"


def load(upgrade: str) -> OldValues | None:
    """The Upgrade's saved values, or None if the file is missing or unreadable."""
    try:
        return msgspec.json.decode(read_bounded(file_of(upgrade), _LARGEST), type=OldValues)
    except (OSError, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


def undo_of(upgrade: str, series: str) -> Json | None:
    record = load(upgrade)
    return record.undo if record and record.series == series else None


def require(upgrade: str, series: str) -> None:
    if undo_of(upgrade, series) is None:
        raise AgentError(
            f"{file_of(upgrade)} no longer has the old values of k0s.yaml", "Set them with spec.config."
        )


def save(upgrade: str, series: str, current: Json, change: Json) -> None:
    """Save the values that `change` will replace.

    Call this before changing k0s.yaml.

    If a series changes a field more than once, the value from before its first change is the one saved.
    """
    record = OldValues(series, reversal(current, change, undo_of(upgrade, series) or {}))
    with explained(f"keep the old values of k0s.yaml in {paths.OLD_CONFIG_DIR}"):
        paths.OLD_CONFIG_DIR.mkdir(0o700, exist_ok=True)
        sync_folder(paths.OLD_CONFIG_DIR.parent)
        write_durably(file_of(upgrade), msgspec.json.encode(record))
