"""The model of a machine under the real agent: its files, an init system, and a k0s that may be a bad release.

tests/unit/host/model.py puts the agent's whole loop on it, and lets seconds pass. tests/sim puts the agent's
decision on many of them, with releases that start and stop at once.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from signal import SIGKILL

from agent.k0s.init.service import ServiceState
from agent.k0s.install import Process

NEVER = float("inf")
RESTART_DELAY = 10


@dataclass(frozen=True)
class Release:
    """How a k0s behaves, in seconds from its start, or from SIGTERM."""

    healthy_after: float = 3
    ill_after: float = NEVER
    exits_after: float = NEVER
    stops_in: float = 2
    killable: bool = True


class Computer(ABC):
    init = "systemd"

    def __init__(self, files, now=0.0):
        # The binary and the config that are in place, and those that the last k0s process started with.
        self.files, self.runs = files, None
        self.now, self.boots, self.starts, self.stops = now, 0, 0, 0
        self.process, self.active, self.exit = None, False, ""
        self.spawn_at = self.dies_at = NEVER
        self.stopping_until = 0.0

    @property
    @abstractmethod
    def release(self):
        """How the last k0s process behaves."""

    @property
    def age(self):
        return self.now - self.process.started

    @property
    def healthy(self):
        return (
            self.process is not None
            and (release := self.release).healthy_after <= self.age < release.ill_after
        )

    @property
    def service(self):
        stopping = self.process is not None and self.now < self.stopping_until
        starting = self.active and not self.process and not self.exit
        return ServiceState(self.active, stopping or starting, self.process and self.process.pid, self.exit)

    def start(self, dependents=()):
        self.active, self.exit = True, ""
        if not self.process:
            self.spawn_at = self.now + 1

    def stop(self):
        self.active, self.spawn_at = False, NEVER
        if self.process:
            self.stops += 1
            self.dies_at = self.now + self.release.stops_in
            # An older OpenRC script calls k0s stopped after five seconds, whatever k0s does.
            self.stopping_until = NEVER if self.init == "systemd" else self.now + 5

    def kill(self, process, number=SIGKILL):
        assert process == self.process
        if number != SIGKILL:
            self.dies_at = min(self.dies_at, self.now + self.release.stops_in)
        elif self.release.killable:
            self.dies_at = self.now

    def spawn(self):
        self.starts += 1
        self.process, self.runs = Process(self.starts, str(self.boots), self.now), self.files
        self.active, self.spawn_at, self.stopping_until = True, NEVER, 0.0

    def reap(self):
        """End k0s if its time has come. The init system restarts a k0s that nobody has stopped."""
        if self.process and self.now >= min(self.dies_at, self.process.started + self.release.exits_after):
            self.process, self.dies_at = None, NEVER
            if self.active:
                self.exit, self.spawn_at = "exit status 1", self.now + RESTART_DELAY

    def wait(self, seconds):
        for _ in range(seconds):
            self.now += 1
            self.reap()
            if self.now >= self.spawn_at and not self.process:
                self.spawn()

    def boot(self):
        self.boots += 1
        self.now, self.process, self.dies_at, self.stopping_until, self.exit = 1.0, None, NEVER, 0.0, ""
        # systemd has the start queued from the outset. OpenRC knows nothing of it until it gets there.
        self.active, self.spawn_at = self.init == "systemd", self.now + 3
