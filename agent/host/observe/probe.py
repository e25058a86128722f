"""Runs a probe beside the loop, so that one that hangs holds nothing up."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

from agent.host.observe.clock import uptime
from agent.kube.background import ends_within, in_background

T = TypeVar("T")

# Most probes end within this many seconds, and waiting for them saves a pass.
PATIENCE = 0.25


class Probe(Generic[T]):
    def __init__(self, wake: Callable[[], None], failed: Callable[[str], T]) -> None:
        """`failed` makes an answer of an exception."""
        # When the latest one began, in seconds since boot.
        self.began = 0.0
        self._wake, self._failed = wake, failed
        self._under_way: Future[T] | None = None

    def ask(self, probe: Callable[[], T]) -> T | None:
        """Begin it, unless one is under way. Gives None until that has ended, which wakes the loop."""
        if self._under_way is None:
            self.began, self._under_way = uptime(), in_background(probe)
            if not ends_within(self._under_way, PATIENCE):
                self._under_way.add_done_callback(lambda _: self._wake())
        if not self._under_way.done():
            return None
        ended, self._under_way = self._under_way, None
        error = ended.exception()
        return self._failed(f"a probe of k0s failed: {error!r}") if error else ended.result()
