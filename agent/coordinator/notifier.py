"""The thread that keeps the outbox of notifications, and sends them. No run ever waits for it."""

import logging
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from datetime import UTC, datetime
from functools import partial

import msgspec

from agent.api import kinds
from agent.api.core import ConfigMap, Secret
from agent.api.errors import AgentError
from agent.api.meta import NAMESPACE
from agent.api.notifications import (
    OUTBOX_KEY,
    OUTBOX_NAME,
    SECRET_NAME,
    Notification,
    NotifySettings,
    Outbox,
    Receiver,
    read_outbox,
    read_settings,
)
from agent.api.upgrade import Upgrade
from agent.kube.cache import Cache
from agent.kube.client import ApiError, Client
from agent.rollout.cluster.snapshot import Cluster
from agent.rollout.cluster.writes import create, patch
from agent.rollout.report import notifications
from agent.rollout.report.notifications import Occurrence, Send
from agent.runtime.loop import Loop, in_background

log = logging.getLogger(__name__)

# Sends a notification to a URL within that many seconds, or raises AgentError. The daemon supplies this function,
# since Apprise runs in a child process with the host's proxy and CAs.
Deliver = Callable[[str, Notification, float], None]

# The seconds between passes while notifications are waiting, and while none is.
TICK, IDLE_TICK = 5.0, 60.0
_MOST_UNREAD = 200
_MOST_UNSTORED = 2000


class Notifier(Loop):
    """Queues and sends only while this process holds the Lease, but stores the result of a send in any case.

    Otherwise the next coordinator would repeat a notification that was under way when the Lease moved.
    """

    def __init__(self, client: Client, deliver: Deliver) -> None:
        super().__init__("notifier")
        self._client, self._deliver = client, deliver
        # These four are written by the coordinator's thread.
        self._secrets: Cache[Secret] | None = None
        self._upgrades: Mapping[str, Upgrade] | None = None
        self._unread: deque[Mapping[str, Upgrade]] = deque(maxlen=_MOST_UNREAD)
        self._host: str | None = None
        # What has been seen or done, and is not in the stored outbox yet.
        self._unstored: dict[str, Occurrence] = {}
        self._sends: dict[Send, Future[bool]] = {}
        # The ConfigMap as last seen. It may be stale, since every write is a compare-and-swap.
        self._stored: ConfigMap | None = None
        self._problem: str | None = None

    def lead(self, snapshot: Cluster) -> None:
        """Take the coordinator's latest snapshot. This returns at once."""
        if self._secrets is None:
            fields = f"metadata.name={SECRET_NAME}"
            self._secrets = Cache(self._client, kinds.SECRET, self.wake, NAMESPACE, fields=fields)
            self._secrets.start()
        if snapshot.upgrades != self._upgrades:
            hosts = snapshot.hosts
            self._host = min(hosts, key=lambda name: (not hosts[name].spec.controller, name), default=None)
            self._upgrades = snapshot.upgrades
            # Every version is kept, since an Upgrade may be deleted just after its run has ended.
            self._unread.append(snapshot.upgrades)
            self.wake()

    def step_down(self) -> None:
        secrets, self._secrets, self._upgrades = self._secrets, None, None
        if secrets:
            secrets.stop()
            self.wake()

    def once(self) -> float:
        try:
            self._pass()
        except AgentError as error:
            self._stored = None
            conflict = isinstance(error, ApiError) and error.status == 409
            if not conflict and str(error) != self._problem:
                self._problem = str(error)
                log.warning("notifications are held up: %s", error)
            self.rest(TICK / 10 if conflict else TICK)
            return 0
        self._problem = None
        outbox = read_outbox(self._stored)
        if outbox is None or not outbox.pending:
            return IDLE_TICK
        # The last coordinator may yet store the result of a send, so read the outbox again next time.
        self._stored = None
        return TICK

    def finish(self) -> None:
        self.step_down()
        try:
            self._store_results()
        except AgentError as error:
            log.warning("a notification may be sent again, since its result cannot be stored: %s", error)

    def _pass(self) -> None:
        """Store the results of finished sends. Then, as the coordinator, queue new notifications and send them."""
        self._store_results()
        secrets, upgrades = self._secrets, self._upgrades
        if secrets is None or upgrades is None:
            self._stored = None
            return
        if secrets.problem:
            raise AgentError(f"cannot watch the Secret {NAMESPACE}/{SECRET_NAME}: {secrets.problem}")
        if not secrets.synced:
            return
        if (secret := next(iter(secrets.items().values()), None)) is None:
            self._stored = None
            self._unread.clear()
            self._unstored.clear()
            return
        self._queue_and_send(read_settings(secret), upgrades)

    def _queue_and_send(self, settings: NotifySettings, upgrades: Mapping[str, Upgrade]) -> None:
        while self._unread:
            self._collect_news(self._unread.popleft())
        self._collect_news(upgrades)
        now, stored = datetime.now(UTC), self._outbox()
        outbox = notifications.opened(stored, settings, now)
        outbox = notifications.queued(outbox, self._unstored.values(), settings, self._host)
        outbox, sends = notifications.claimed(outbox, {each.receiver for each in self._sends}, now)
        if outbox != stored:
            self._store(outbox)
        self._unstored.clear()
        if stored and len(outbox.pending) == notifications.MOST_PENDING and outbox.queued != stored.queued:
            log.warning("%d notifications are waiting, so new ones replace the oldest", len(outbox.pending))
        for send in sends:
            self._sends[send] = in_background(partial(self._send, settings.receivers[send.receiver], send))
            self._sends[send].add_done_callback(lambda _: self.wake())

    def _collect_news(self, upgrades: Mapping[str, Upgrade]) -> None:
        """Remember what these Upgrades' statuses show to have happened, until it is stored in the outbox."""
        for upgrade in upgrades.values():
            self._unstored |= {each.key: each for each in notifications.occurrences(upgrade)}
        for key in list(self._unstored)[:-_MOST_UNSTORED]:
            del self._unstored[key]

    def _send(self, receiver: Receiver, send: Send) -> bool:
        subject = f"line {receiver.line} of the Secret {NAMESPACE}/{SECRET_NAME}"
        try:
            self._deliver(receiver.url, send.notification, notifications.SEND_TIMEOUT.total_seconds())
        except AgentError as error:
            log.warning("cannot notify %s, and will try again: %s", subject, error)
            return False
        log.info("notified %s: %s", subject, send.notification.title)
        return True

    def _store_results(self) -> None:
        """Record in the outbox which of the finished sends were delivered, and which must be tried again."""
        ended = {send: future for send, future in self._sends.items() if future.done()}
        results = {send: not future.exception() and future.result() for send, future in ended.items()}
        if results and (stored := self._outbox()):
            self._store(notifications.settled(stored, results, datetime.now(UTC)))
        for send in results:
            del self._sends[send]

    def _outbox(self) -> Outbox | None:
        self._stored = self._stored or self._client.get(kinds.CONFIG_MAP, OUTBOX_NAME, NAMESPACE)
        return read_outbox(self._stored)

    def _store(self, outbox: Outbox) -> None:
        kind, body = kinds.CONFIG_MAP, {"data": {OUTBOX_KEY: msgspec.json.encode(outbox).decode()}}
        if self._stored is None:
            self._stored = self._client.create(
                kind, create(kind, NAMESPACE, OUTBOX_NAME, body).body, NAMESPACE
            )
        else:
            self._stored = self._client.patch(
                kind, OUTBOX_NAME, patch(kind, self._stored, body).body, NAMESPACE
            )
