"""Records Events from a thread of its own, so that they hold up no write that a host waits for."""

import logging
import threading
from collections import deque
from datetime import UTC, datetime
from time import time_ns

from agent.api.errors import AgentError
from agent.api.kinds import EVENT, UPGRADE
from agent.api.meta import API_VERSION, MANAGER, Json
from agent.api.upgrade import Upgrade
from agent.kube.client import Client, Unreachable
from agent.rollout.cluster.writes import Note

log = logging.getLogger(__name__)

# Seconds before the first of a burst, by when the slot that it is about is under way, and between tries.
PAUSE = 0.5
MOST_WAITING = 2000


class Events:
    """They wait out an API outage, as a lone controller's restart is. The oldest give way."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._waiting: deque[Json] = deque(maxlen=MOST_WAITING)
        self._lock = threading.Lock()
        self._hurry = threading.Event()
        self._thread: threading.Thread | None = None

    def add(self, note: Note, upgrade: Upgrade) -> None:
        with self._lock:
            self._waiting.append(_event(note, upgrade))
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="events", daemon=True)
                self._thread.start()

    def close(self, patience: float = 1) -> None:
        """Give those that wait one last try."""
        self._hurry.set()
        if thread := self._thread:
            thread.join(patience)

    def _run(self) -> None:
        self._hurry.wait(PAUSE)
        while event := self._next():
            while not self._send(event) and not self._hurry.wait(PAUSE):
                pass

    def _next(self) -> Json | None:
        with self._lock:
            if self._waiting:
                return self._waiting.popleft()
            self._thread = None
            return None

    def _send(self, event: Json) -> bool:
        """Whether that is the end of it."""
        try:
            # Kubernetes keeps the Events of an object that has no namespace here.
            self._client.create(EVENT, event, "default")
        except Unreachable:
            return False
        except AgentError as error:
            log.debug("an Event was not recorded: %s", error)
        except Exception:
            # With this thread dead, no Event would ever be sent again.
            log.exception("an Event was not recorded")
        return True


def _event(note: Note, upgrade: Upgrade) -> Json:
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    subject = {
        "apiVersion": API_VERSION,
        "kind": UPGRADE.name,
        "name": upgrade.name,
        "uid": upgrade.metadata.uid,
    }
    return {
        "metadata": {"name": f"{upgrade.name}.{time_ns():x}"},
        "involvedObject": subject,
        "reason": note.reason,
        "message": note.message[:1000],
        "type": "Warning" if note.warning else "Normal",
        "source": {"component": MANAGER},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
