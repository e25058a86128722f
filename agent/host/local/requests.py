"""Passes `agentctl rollback --local` requests from the socket's threads to the host's loop, and replies back."""

import logging
import queue
from collections.abc import Callable

from agent.host.local.client import Reply

log = logging.getLogger(__name__)

Answer = Callable[[Reply], None]


class Requests:
    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._inbox: queue.SimpleQueue[Answer] = queue.SimpleQueue()
        # Concurrent requests share one rollback, and all get the same reply.
        self._asking: list[Answer] = []

    def ask(self, answer: Answer) -> None:
        """Queue a request, whose reply will be passed to `answer`. Safe to call from any thread."""
        self._inbox.put(answer)
        self._wake()

    def take(self) -> bool:
        """Collect the queued requests, and return whether any request is waiting for a reply."""
        while not self._inbox.empty():
            self._asking.append(self._inbox.get())
        return bool(self._asking)

    def reply(self, reply: Reply) -> None:
        log.info("a local rollback was %s: %s", "refused" if reply.refused else "taken up", reply.message)
        asking, self._asking = self._asking, []
        for answer in asking:
            answer(reply)
