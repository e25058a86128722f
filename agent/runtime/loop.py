"""A reconcile loop: a thread that owns its state, and runs a pass whenever it is woken or its delay has passed."""

import logging
import threading
import time
from abc import ABC, abstractmethod

log = logging.getLogger(__name__)


class Loop(ABC):
    def __init__(self, name: str) -> None:
        self.name = name
        # On the monotonic clock, `beat` is when the last pass ended, and `worked` is when the last pass ended
        # that did not raise.
        self.beat = self.worked = time.monotonic()
        self._woken = threading.Event()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    @abstractmethod
    def once(self) -> float:
        """Run one pass: observe, decide and act. Return the most seconds to wait before the next pass."""

    @abstractmethod
    def finish(self) -> None:
        """Clean up. This runs in the loop's own thread, after the last pass."""

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def rest(self, seconds: float) -> None:
        """Sleep for that long. `stop` ends the sleep, but `wake` does not."""
        self._stopped.wait(seconds)

    def stop(self, patience: float = 5) -> None:
        self._stopped.set()
        self.wake()
        self._thread.join(patience)

    def _run(self) -> None:
        quiet_until: dict[type, float] = {}
        while not self._stopped.is_set():
            self._woken.clear()
            try:
                delay = self.once()
                self.beat = self.worked = time.monotonic()
                self._woken.wait(delay)
            except Exception as error:
                # Every pass starts from what it observes, so the next one may well succeed.
                self.beat = time.monotonic()
                if self.beat >= quiet_until.get(type(error), 0):
                    quiet_until[type(error)] = self.beat + 300
                    log.exception("the %s loop failed, and goes on; repeats are logged every 5m", self.name)
                self.rest(2)
        self.finish()
