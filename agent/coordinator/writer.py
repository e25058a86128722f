"""Sends the writes that were decided, and records their Events."""

import logging
import time
from typing import Any

from agent.api.meta import MANAGER, Json
from agent.api.upgrade import Upgrade
from agent.coordinator.events import Events
from agent.kube.cache import Cache
from agent.kube.client import ApiError, Client, decode
from agent.plan.snapshot import Refusal
from agent.plan.writes import Note, Write

log = logging.getLogger(__name__)

# The same write is not sent again sooner: its effect may not have reached the watch yet, or it was refused.
REPEAT_AFTER = 1.0
_METHODS = {"create": "POST", "evict": "POST", "patch": "PATCH", "delete": "DELETE"}
# Lost a race, or held back by a disruption budget or a busy server. Deciding again is all that it takes.
_PASSING = (404, 409, 429)


class Writer:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._events = Events(client)
        self._sent: dict[str, tuple[Json, float]] = {}
        # By `Write.key`: what the API server said when it last refused a write that is still wanted.
        self.refusals: dict[str, Refusal] = {}

    def keep_only(self, writes: list[Write]) -> None:
        """Forget about objects that no write is due for."""
        keys = {write.key for write in writes}
        self._sent = {key: sent for key, sent in self._sent.items() if key in keys}
        self.refusals = {key: refusal for key, refusal in self.refusals.items() if key in keys}

    def send(self, write: Write, cache: Cache[Any] | None) -> bool:
        """Whether it landed. Raises if no API server answers."""
        body, sent_at = self._sent.get(write.key, (None, 0.0))
        if (body == write.body or write.key in self.refusals) and time.monotonic() - sent_at < REPEAT_AFTER:
            return False
        self._sent[write.key] = (write.body, time.monotonic())
        try:
            reply = self._request(write)
        except ApiError as error:
            refusal = Refusal(error.status, str(error))
            if error.status in _PASSING:
                self.refusals.pop(write.key, None)
            elif self.refusals.get(write.key) != refusal:
                log.warning("%s: the API server refused to %s it: %s", write.key, write.verb, error)
                self.refusals[write.key] = refusal
            return False
        self.refusals.pop(write.key, None)
        if cache and write.verb in ("create", "patch"):
            cache.put(decode(write.kind, reply))
        return True

    def _request(self, write: Write) -> bytes:
        path, body = write.kind.path(write.namespace, write.name), write.body
        if write.verb == "create":
            path = write.kind.path(write.namespace)
            body = {"apiVersion": write.kind.api_version, "kind": write.kind.name, **body}
        if write.subresource:
            path += f"/{write.subresource}"
        # Strict, since a field that the server dropped in silence would be written again for ever.
        params = {} if write.verb == "delete" else {"fieldManager": MANAGER, "fieldValidation": "Strict"}
        return self._client.request(_METHODS[write.verb], path, body, params)

    def record(self, note: Note, upgrade: Upgrade | None) -> None:
        log.log(
            logging.WARNING if note.warning else logging.INFO,
            "%s: %s: %s",
            note.upgrade,
            note.reason,
            note.message,
        )
        if upgrade:
            self._events.add(note, upgrade)

    def close(self) -> None:
        self._events.close()
