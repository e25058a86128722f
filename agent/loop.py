"""A thread that owns its state, and works whenever it is woken or its time is up."""

import logging
import threading
import time
from abc import ABC, abstractmethod

log = logging.getLogger(__name__)


class Loop(ABC):
    def __init__(self, name: str) -> None:
        self.name = name
        # When it last ended a pass, and when one that did not raise, on the monotonic clock.
        self.beat = self.worked = time.monotonic()
        self._woken = threading.Event()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    @abstractmethod
    def once(self) -> float:
        """Observe, decide and act. Returns how many seconds may pass before the next time."""

    @abstractmethod
    def finish(self) -> None:
        """Runs in the thread, last."""

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def rest(self, seconds: float) -> None:
        """Pause, deaf to everything but `stop`."""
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
