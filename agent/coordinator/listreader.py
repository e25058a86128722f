"""Reads the lists of releases that Upgrades follow, each in a thread of its own."""

from collections.abc import Callable, Mapping
from datetime import UTC, datetime

from agent.api.errors import AgentError
from agent.api.upgrade import Release
from agent.rollout.cluster.snapshot import Listing
from agent.runtime.loop import Loop

# Downloads a release list. The daemon supplies this function, since the proxy, CAs and logins are in the
# host's config.
Read = Callable[[str], tuple[Release, ...]]

RETRY_WITHIN = 60.0
_SOONEST = 1.0


def read_listing(read: Read, url: str) -> Listing:
    try:
        return Listing(datetime.now(UTC).replace(microsecond=0), read(url))
    except AgentError as error:
        return Listing(datetime.now(UTC), problem=str(error))


class _Reader(Loop):
    def __init__(self, read: Read, url: str, every: float, wake: Callable[[], None]) -> None:
        super().__init__("releases")
        self.every = every
        self.listing: Listing | None = None
        self._read, self._url, self._wake_owner = read, url, wake

    def once(self) -> float:
        self.listing = read_listing(self._read, self._url)
        self._wake_owner()
        return max(min(self.every, RETRY_WITHIN) if self.listing.problem else self.every, _SOONEST)

    def finish(self) -> None:
        pass

    def outdated(self, every: float, since: datetime | None) -> bool:
        """Whether the polling interval has changed, or the last successful reading is older than `since`."""
        last = self.listing
        return every != self.every or bool(last and since and not last.problem and last.at < since)


class ListReaders:
    def __init__(self, read: Read | None, wake: Callable[[], None]) -> None:
        self._read, self._wake = read, wake
        self._readers: dict[str, _Reader] = {}

    def listings(self, wanted: Mapping[str, tuple[float, datetime | None]]) -> dict[str, Listing]:
        """Return the latest reading of each wanted list by URL, without waiting.

        `wanted` comes from `follow.lists_to_read`. Readers are started and stopped to match it.
        """
        for url in self._readers.keys() - wanted.keys():
            self._readers.pop(url).stop(patience=0)
        for url, (every, since) in wanted.items():
            if url in self._readers and self._readers[url].outdated(every, since):
                self._readers.pop(url).stop(patience=0)
            if self._read and url not in self._readers:
                self._readers[url] = _Reader(self._read, url, every, self._wake)
                self._readers[url].start()
        return {url: reader.listing for url, reader in self._readers.items() if reader.listing}

    def close(self) -> None:
        self.listings({})
