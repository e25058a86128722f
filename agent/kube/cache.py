"""An informer cache: a local copy of some objects, kept current by a thread that lists and then watches."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

import msgspec

from agent.api import kinds
from agent.api.errors import AgentError
from agent.api.kinds import Kind
from agent.api.meta import Object
from agent.kube.client import ApiError, Client, decode

T = TypeVar("T", bound=Object)

log = logging.getLogger(__name__)

FIRST_RETRY = 0.1
LONGEST_RETRY = 2.0


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


class Cache(Generic[T]):
    """The watched objects of one kind.

    They may be stale, so a write that relies on them must be a compare-and-swap.
    """

    def __init__(
        self,
        client: Client,
        kind: Kind[T],
        wake: Callable[[], None],
        namespace: str = "",
        labels: str = "",
        fields: str = "",
        *,
        optional: bool = False,
    ) -> None:
        """If `optional` is set, a kind that the cluster does not serve counts as empty, not as an error."""
        self.kind = kind
        self.synced = False
        # Why the cache is not being kept current, or None if it is.
        self.problem: str | None = None
        # The HTTP status of that problem, or None if no server answered.
        self.refused: int | None = None
        self._client = client
        self._wake = wake
        self._scope = (namespace, labels, fields)
        self._optional = optional
        self._items: dict[str, T] = {}
        # The resource version up to which the watch has applied every change.
        self._reached = -1
        # The objects that have changed since the last call of `changes`, by key, as they were at that call.
        # This is None before the first call and after each list.
        self._before: dict[str, T | None] | None = None
        self._lock = threading.Lock()
        self._stopped = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._run, name=f"watch-{self.kind.plural}", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        self._client.end_watches(stopped=self._stopped)

    def items(self) -> dict[str, T]:
        with self._lock:
            return dict(self._items)

    def changes(self) -> tuple[list[tuple[T | None, T | None]], bool]:
        """Return the (old, new) pair of each object that has changed since the last call, and a reset flag.

        If the flag is True, the pairs cover all objects, and the caller must discard what it knew before.
        """
        with self._lock:
            before, self._before = self._before, {}
            if before is None:
                return [(None, item) for item in self._items.values()], True
            return [(old, self._items.get(key)) for key, old in before.items()], False

    def put(self, item: T, *, may_add: bool = True) -> None:
        """Store the object, unless the cache holds a later version. Writers call this with the API server's reply.

        The watch may have seen the object deleted since the write. So the reply to a patch must not add a
        missing object (`may_add=False`), and the reply to a create adds it only if the watch has not yet
        reached its version.
        """
        with self._lock:
            held, version = self._items.get(item.key), item.metadata.resource_version
            watch_is_past = version.isdigit() and int(version) <= self._reached
            if may_add and not watch_is_past if held is None else not _is_later(held, item):
                self._items[item.key] = item
                if self._before is not None:
                    self._before.setdefault(item.key, held)

    def drop(self, key: str) -> None:
        """Remove a deleted object. If it was added since the last call of `changes`, that call never reports it."""
        with self._lock:
            held = self._items.pop(key, None)
            if self._before is not None and self._before.setdefault(key, held) is None:
                del self._before[key]

    def _run(self) -> None:
        """List and watch until the cache is stopped. After a failure, list again with a growing delay."""
        retry = FIRST_RETRY
        while not self._stopped.is_set():
            try:
                version = self._list()
                self._report(None)
                began = time.monotonic()
                try:
                    # A server that is shutting down ends each new watch at once, hence the pause.
                    while (reached := self._watch(version)) and not self._stopped.wait(FIRST_RETRY):
                        version = reached
                finally:
                    retry = FIRST_RETRY if time.monotonic() - began > LONGEST_RETRY else retry
            except AgentError as error:
                status = error.status if isinstance(error, ApiError) else None
                if status == 404 and self._optional:
                    self._replace({})
                    self._report(None)
                else:
                    self._report(str(error), status)
            except Exception as error:
                # If this thread died, the cache would go stale while it still looked current.
                log.exception("watching %s failed", self.kind.plural)
                self._report(f"watching {self.kind.plural} failed: {error}")
            self._stopped.wait(retry)
            retry = min(retry * 2, LONGEST_RETRY)

    def _report(self, problem: str | None, refused: int | None = None) -> None:
        """Record why the cache is out of date, or None if it is current, and wake the loop that reads it."""
        self.problem, self.refused = problem, refused
        self._wake()

    def _list(self) -> str:
        """Replace the cache's content with a new list, and return the resource version from which to watch."""
        items, version = {}, ""
        for page in self._client.pages(self.kind, *self._scope):
            version = page.metadata.version
            for raw in page.items or ():
                item = decode(self.kind, raw)
                items[item.key] = item
        self._reached = int(version) if version.isdigit() else -1
        self._replace(items)
        return version

    def _replace(self, items: dict[str, T]) -> None:
        # Resource versions are not compared here, since they go back when the datastore is restored from a
        # backup.
        with self._lock:
            self._items, self._before = items, None
        self.synced = True

    def _watch(self, version: str) -> str | None:
        """Follow one watch to its end.

        Return the resource version to resume from, or None if a new list is needed.
        """
        namespace, labels, fields = self._scope
        params = {"resourceVersion": version, "labelSelector": labels, "fieldSelector": fields}
        for line in self._client.watch(self.kind.path(namespace), params, self._stopped):
            event = kinds.decode_any_depth(line, _Event)
            if event.type == "ERROR":
                return None
            if event.type == "BOOKMARK":
                version = msgspec.json.decode(event.object, type=Object).metadata.resource_version
                continue
            item = decode(self.kind, event.object)
            version = item.metadata.resource_version
            # `put` adds no object whose version the watch has reached, so stay one below this event's version.
            self._reached = int(version) - (event.type != "DELETED") if version.isdigit() else -1
            if event.type == "DELETED":
                self.drop(item.key)
            else:
                self.put(item)
            self._wake()
        return version


def _is_later(one: Object, other: Object) -> bool:
    first, second = one.metadata.resource_version, other.metadata.resource_version
    return first.isdigit() and second.isdigit() and int(first) > int(second)
