"""Reads and writes the journal file."""

from pathlib import Path

import msgspec

from agent.api.errors import AgentError
from agent.host.state.journal import FORMAT, Journal
from agent.runtime.files import read_bounded, write_durably

LARGEST = 16 << 20


def load_journal(path: Path) -> Journal:
    try:
        data = read_bounded(path, LARGEST)
        stored = msgspec.json.decode(data, type=dict[str, object]).get("format")
        if stored != FORMAT:
            raise AgentError(
                f"{path} has format {stored}, and this agent knows only {FORMAT}",
                "Install the k0s-agent that wrote it, or a later one.",
            )
        return msgspec.json.decode(data, type=Journal)
    except FileNotFoundError:
        return Journal()
    except OSError as error:
        raise AgentError(f"cannot read {path}: {error.strerror}", "Check that file and its disk.") from error
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise AgentError(
            f"{path} is damaged: {error}",
            "Make sure that k0s runs the version you want, then remove that file.",
        ) from error


def save_journal(path: Path, journal: Journal) -> None:
    try:
        write_durably(path, msgspec.json.encode(journal))
    except OSError as error:
        remedy = "Free some space there, or fix its disk."
        raise AgentError(f"cannot write {path}: {error.strerror}", remedy) from error
