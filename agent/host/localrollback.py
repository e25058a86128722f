"""Takes `agentctl rollback --local` from the socket's threads into the host's, and answers it."""

import logging
import queue
from collections.abc import Callable

from agent.api.errors import AgentError
from agent.host.act.jobs import Job
from agent.host.act.runner import Runner
from agent.host.decide.localrollback import WayBack
from agent.host.k0s.install import find_install
from agent.host.local.client import Reply
from agent.host.observe.clock import uptime
from agent.host.observe.link import Link
from agent.host.state import tasks

log = logging.getLogger(__name__)

# Less than the client waits.
LOOK_TIMEOUT = 120

Answer = Callable[[Reply], None]


class LocalRollback:
    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._inbox: queue.SimpleQueue[Answer] = queue.SimpleQueue()
        # Those who ask together get one rollback, and one reply.
        self._asking: list[Answer] = []
        self._reply: Reply | None = None
        self._job: Job[WayBack] | None = None
        self._deadline = 0.0

    @property
    def pending(self) -> bool:
        return bool(self._asking)

    def ask(self, answer: Answer) -> None:
        """From any thread."""
        self._inbox.put(answer)
        self._wake()

    def advance(self, runner: Runner | AgentError, link: Link | None) -> None:
        """In place of a runner, why there is none."""
        while not self._inbox.empty():
            self._asking.append(self._inbox.get())
        if not self._asking or self._reply:
            return
        try:
            if isinstance(runner, AgentError):
                raise runner
            if link is None:
                raise AgentError(
                    "no k0s is installed on this host", "`agentctl inspect` says what is missing."
                )
            begun = runner.give_up_now(link.client) if runner.journal.attempt else self._at_rest(runner)
            self._reply = Reply(begun) if begun else None
        except AgentError as error:
            self._reply = Reply(error.cause, refused=True, remedy=error.remedy)

    def deliver(self) -> None:
        """After the status has been posted, so that whoever asked finds the rollback in it."""
        if reply := self._reply:
            log.info("a local rollback was %s: %s", "refused" if reply.refused else "taken up", reply.message)
            asking, self._asking, self._reply = self._asking, [], None
            self.close()
            for answer in asking:
                answer(reply)

    def close(self) -> None:
        if self._job:
            self._job.kill()
        self._job = None

    def _at_rest(self, runner: Runner) -> str:
        """Empty while the child is still looking."""
        if self._job is None:
            self._job = Job(tasks.WayBack(find_install()), WayBack, self._wake)
            self._deadline = uptime() + LOOK_TIMEOUT
        way = self._job.result()
        if isinstance(way, AgentError):
            raise way
        if way is None and uptime() >= self._deadline:
            raise AgentError("the kept binary could not be checked in time", "Check the disk, and ask again.")
        return runner.go_back(way) if way else ""
