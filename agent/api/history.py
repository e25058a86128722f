"""The audit trail of past runs. It is stored in a ConfigMap, so that it outlives Upgrades and Hosts."""

from functools import lru_cache

import msgspec

from agent.api.core import ConfigMap
from agent.api.errors import AgentError
from agent.api.host import Turn
from agent.api.meta import NAMESPACE, Data
from agent.api.run import Run

NAME = "history"
KEY = "history.json"
FORMAT = 1


class HostTurn(Data):
    host: str
    turn: Turn


class Entry(Data):
    upgrade: str
    # The run's identifier, as `run_key` computes it.
    key: str
    run: Run
    turns: tuple[HostTurn, ...] = ()


class History(Data):
    format: int = FORMAT
    # Both lists are ordered newest first.
    runs: tuple[Entry, ...] = ()
    local_rollbacks: tuple[HostTurn, ...] = ()


def read_history(stored: ConfigMap | None) -> History:
    found = _decoded(stored.data.get(KEY, "{}") if stored else "{}")
    if isinstance(found, str):
        raise AgentError(f"the ConfigMap {NAMESPACE}/{NAME} {found}")
    return found


@lru_cache(maxsize=2)
def _decoded(text: str) -> History | str:
    """Return the history, or the reason why it cannot be read. `lru_cache` would not cache an exception."""
    try:
        if (stored := msgspec.json.decode(text, type=dict[str, object]).get("format", FORMAT)) != FORMAT:
            return f"has format {stored}, and this agent knows only {FORMAT}: upgrade k0s-agent"
        return msgspec.json.decode(text, type=History)
    except (msgspec.DecodeError, RecursionError) as error:
        return f"is damaged ({error}): save a copy and delete it, and a new one is begun"
