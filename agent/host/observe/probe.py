"""Runs a probe in a background thread, so that a probe that hangs cannot block the loop."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

from agent.host.observe.clock import uptime
from agent.runtime.loop import ends_within, in_background

T = TypeVar("T")

# Most probes end within this many seconds, and waiting for them saves a pass.
PATIENCE = 0.25


class Probe(Generic[T]):
    def __init__(self, wake: Callable[[], None], failed: Callable[[str], T]) -> None:
        """`failed` builds the result to return when a probe raises, from a description of the exception."""
        # When the latest probe began, in seconds since boot.
        self.began = 0.0
        self._wake, self._failed = wake, failed
        self._under_way: Future[T] | None = None

    def ask(self, probe: Callable[[], T]) -> T | None:
        """Start the probe, unless one is already running, and return its result.

        Returns None if the probe is not finished yet. The loop is woken when it finishes.
        """
        if self._under_way is None:
            self.began, self._under_way = uptime(), in_background(probe)
            if not ends_within(self._under_way, PATIENCE):
                self._under_way.add_done_callback(lambda _: self._wake())
        if not self._under_way.done():
            return None
        ended, self._under_way = self._under_way, None
        error = ended.exception()
        return self._failed(f"a probe of k0s failed: {error!r}") if error else ended.result()
