"""Sends the writes that were decided, and records their Events."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from datetime import UTC, datetime
from time import time_ns
from typing import Any, NamedTuple

from agent.api.errors import AgentError
from agent.api.kinds import EVENT
from agent.api.meta import API_VERSION, MANAGER, Json
from agent.api.upgrade import Upgrade
from agent.api.upgradekinds import UPGRADE
from agent.kube.cache import Cache
from agent.kube.client import ApiError, Client, Unreachable, decode
from agent.rollout.cluster.snapshot import Refusal
from agent.rollout.cluster.writes import Note, Write
from agent.runtime.loop import in_background

log = logging.getLogger(__name__)

# The same write is not repeated within this many seconds. Either its effect has yet to reach the watch, or it
# was refused.
REPEAT_AFTER = 1.0
# A write that takes longer than this, for example behind a slow admission webhook, continues in the background.
PATIENCE = 1.0
# The most concurrent writes of each kind, so that a drain's evictions leave room for the Lease and the status.
MOST_UNDER_WAY = 12
_METHODS = {"create": "POST", "evict": "POST", "patch": "PATCH", "delete": "DELETE"}
# These statuses mean a lost race, or a delay from a disruption budget or a busy server. The next decision
# deals with them.
_TRANSIENT_STATUSES = (404, 409, 429)

# The seconds to wait before the first Event of a burst, so that the host's turn is under way by then. This is
# also the delay between retries.
PAUSE = 0.5
MOST_WAITING = 2000


class _UnderWay(NamedTuple):
    write: Write
    cache: Cache[Any] | None
    reply: Future[bytes]
    since: float


class Writer:
    """Sends writes concurrently, with at most one in flight for each object.

    Updates are compare-and-swaps, so one that arrives late is still safe.
    """

    def __init__(self, client: Client, wake: Callable[[], None] = lambda: None) -> None:
        self._client = client
        self._wake = wake
        self._events = Events(client)
        self._sent: dict[str, tuple[Json, float]] = {}
        self._under_way: dict[str, _UnderWay] = {}
        # The API server's last refusal of each write that is still wanted, by `Write.key`.
        self.refusals: dict[str, Refusal] = {}
        # How many seconds the last answered write of each kind took, by the kind's name.
        self.took: dict[str, float] = {}

    def keep_only(self, writes: list[Write]) -> None:
        """Forget the past writes and refusals of every object that is not among these writes."""
        keys = {write.key for write in writes}
        self._sent = {key: sent for key, sent in self._sent.items() if key in keys}
        self.refusals = {key: refusal for key, refusal in self.refusals.items() if key in keys}

    def send(self, write: Write, cache: Cache[Any] | None) -> bool:
        """Send a write, and return whether it has been applied.

        Raise if no API server answers. A slow write continues in the background, and `landed` yields it
        later.
        """
        return bool(list(self.send_together([(write, cache)])))

    def send_together(self, writes: Iterable[tuple[Write, Cache[Any] | None]]) -> Iterator[Write]:
        """Like `send`, but for several writes concurrently. Yield those that have been applied."""
        slow = {each.write.kind for each in self._under_way.values()}
        begun = [self._begin(write, cache) for write, cache in writes if self._may_send(write)]
        wait([each.reply for each in begun if each.write.kind not in slow], PATIENCE)
        ended = []
        for each in begun:
            if each.reply.done():
                ended.append(each)
            else:
                each.reply.add_done_callback(lambda _: self._wake())
        return self._landed(ended)

    def is_writing(self, key: str) -> bool:
        return key in self._under_way

    def landed(self) -> Iterator[Write]:
        """Yield the slow writes that have been applied since the last call.

        Raise if no API server answered one of them.
        """
        return self._landed([each for each in self._under_way.values() if each.reply.done()])

    def _may_send(self, write: Write) -> bool:
        """Whether to send this write now.

        It is held back if it was just sent or refused, if its object has a write in flight, or if its kind has too
        many.
        """
        body, sent_at = self._sent.get(write.key, (None, 0.0))
        if (body == write.body or write.key in self.refusals) and time.monotonic() - sent_at < REPEAT_AFTER:
            return False
        alike = sum(each.write.kind is write.kind for each in self._under_way.values())
        return not self.is_writing(write.key) and alike < MOST_UNDER_WAY

    def _begin(self, write: Write, cache: Cache[Any] | None) -> _UnderWay:
        sent = _UnderWay(write, cache, in_background(lambda: self._request(write)), time.monotonic())
        self._under_way[write.key] = sent
        return sent

    def _landed(self, ended: list[_UnderWay]) -> Iterator[Write]:
        """Yield the finished writes that succeeded.

        If any found no API server, raise once, after all are handled.
        """
        outage = None
        for sent in ended:
            del self._under_way[sent.write.key]
            try:
                if self._conclude(sent):
                    yield sent.write
            except AgentError as error:
                outage = error
        if outage:
            raise outage

    def _conclude(self, sent: _UnderWay) -> bool:
        """Record the result of a finished write, and return whether it succeeded."""
        write, now = sent.write, time.monotonic()
        self._sent[write.key] = (write.body, now)
        try:
            reply = sent.reply.result()
        except ApiError as error:
            self.took[write.kind.name] = now - sent.since
            refusal = Refusal(error.status, str(error))
            # An admission webhook can also refuse an eviction with 429, and that is recorded. A disruption
            # budget's refusal is not, since the budget itself shows it.
            denied = write.verb == "evict" and error.status == 429 and "disruption budget" not in str(error)
            if error.status in _TRANSIENT_STATUSES and not denied:
                self.refusals.pop(write.key, None)
            elif self.refusals.get(write.key) != refusal:
                log.warning("%s: the API server refused to %s it: %s", write.key, write.verb, error)
                self.refusals[write.key] = refusal
            return False
        self.took[write.kind.name] = now - sent.since
        self.refusals.pop(write.key, None)
        if sent.cache and write.verb in ("create", "patch"):
            sent.cache.put(decode(write.kind, reply), may_add=write.verb == "create")
        return True

    def _request(self, write: Write) -> bytes:
        path, body = write.kind.path(write.namespace, write.name), write.body
        if write.verb == "create":
            path = write.kind.path(write.namespace)
            body = {"apiVersion": write.kind.api_version, "kind": write.kind.name, **body}
        if write.subresource:
            path += f"/{write.subresource}"
        # Validate strictly, since a field that the server dropped silently would be written again for ever.
        params = {} if write.verb == "delete" else {"fieldManager": MANAGER, "fieldValidation": "Strict"}
        return self._client.request(_METHODS[write.verb], path, body, params)

    def record(self, note: Note, upgrade: Upgrade | None) -> None:
        level = logging.WARNING if note.warning else logging.INFO
        log.log(level, "%s: %s: %s", note.upgrade, note.reason, note.message)
        if upgrade:
            self._events.add(note, upgrade)

    def close(self) -> None:
        self._events.close()


class Events:
    """A queue of Events that outlasts an API outage, such as the restart of the only controller.

    A thread of its own sends them, so that they never delay a write that a host is waiting for.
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
