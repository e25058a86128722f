"""Sends Kubernetes Events from a separate thread, so that they never delay a write that a host is waiting for."""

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

# The seconds to wait before the first Event of a burst, so that the host's turn is under way by then. This is
# also the delay between retries.
PAUSE = 0.5
MOST_WAITING = 2000


class Events:
    """A queue of Events that outlasts an API outage, such as the restart of the only controller.

    When the queue is full, the oldest Events are dropped.
    """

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
        """Try once more to send the queued Events, and wait up to `patience` seconds for that."""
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
        """Send an Event.

        Return False only if no API server answered, in which case it should be sent again.
        """
        try:
            # Kubernetes keeps the Events of a cluster-scoped object in the default namespace.
            self._client.create(EVENT, event, "default")
        except Unreachable:
            return False
        except AgentError as error:
            log.debug("an Event was not recorded: %s", error)
        except Exception:
            # If this thread died, no Event would ever be sent again.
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
