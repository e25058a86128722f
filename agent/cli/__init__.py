"""The `agentctl` and `k0s-agent` commands."""

import sys


def _import_without(library: str, *unused: str) -> None:
    """Import a library as if these optional modules were not installed. Other code can still import them later."""
    hidden = set(unused) - sys.modules.keys()
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        __import__(library)
    finally:
        for name in hidden:
            del sys.modules[name]


# These modules would take a MiB of the daemon's memory, and slow the start of every command.
_import_without("msgspec", "typing_extensions")
_import_without("shutil", "bz2", "lzma")
