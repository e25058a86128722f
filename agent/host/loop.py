"""The host's thread: observe, let each part decide and act, then say what it has seen."""

import logging
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path

from agent import __version__, paths
from agent.api.errors import AgentError
from agent.api.host import AgentInfo, Host, HostSpec, HostStatus, Outcome, Report, State, StepStatus
from agent.api.waits import Code, Wait
from agent.config import Config
from agent.host import orders, placement
from agent.host.clock import uptime
from agent.host.directories.keeper import Keeper
from agent.host.journal import Journal, Leg
from agent.host.link import Link
from agent.host.monitor import Monitor
from agent.host.orders import Answer
from agent.host.prepare import CAPABILITIES, Preparation, Running
from agent.host.switch.runner import Runner
from agent.loop import Loop

log = logging.getLogger(__name__)

# How long a wait with no deadline of its own may last before it is overdue.
PATIENCE = 600
PATIENCE_FOR_A_TURN = 24 * 3600
# In one pass, before the status is written.
MOST_MOVES = 8


class HostLoop(Loop):
    def __init__(self, config: Config, announce: Callable[[Report], None]) -> None:
        super().__init__("host")
        self.monitor = Monitor(self.wake)
        self.link: Link | None = None
        self._config = config
        self._announce = announce
        self._keeper = Keeper(config, self.wake)
        self._runner: Runner | None = None
        self._unreadable: AgentError | None = None
        self._preparation: Preparation | None = None
        self._wait: Wait | None = None
        self._tidy = False

    @property
    def journal(self) -> Journal:
        return self._runner.saved if self._runner else Journal()

    def once(self) -> float:
        self._open_journal()
        link, runner = self._connect(), self._runner
        host = link.host if link else None
        delays = self._switch(link, runner, host) if link and runner else []
        leg = self.journal.attempt.leg if self.journal.attempt else None
        # While k0s is being stopped or started, nothing else may hold the loop up.
        quick, unseen = leg in (Leg.STOP, Leg.START), leg is Leg.PROBATION and not self.monitor.version
        delays.append(self.monitor.refresh(quick=quick, thorough=unseen))
        if link is None and self._connect():
            return 0.0
        if host and runner and not runner.saved.attempt:
            delays += self._prepare(host.spec, runner)
        state, wait = self._state(host)
        reply = (
            orders.answer(host, self.journal, state) if host and link and link.current and runner else None
        )
        if host and runner and reply in (Answer.BEGIN, Answer.REFUSE):
            self._take_order(host, runner, reply, wait)
            if not runner.problem:
                return 0.0
            state, wait = self._state(host)
            delays.append(1.0)
        status = self._status(host, state, wait, accepting=reply is Answer.ACCEPT)
        if link and (retry := link.sync(host, status)) is not None:
            delays.append(retry)
        trouble = link.wait if link else None
        self._announce(
            Report(link.name if link else "", status, datetime.now(UTC), trouble.reason if trouble else "")
        )
        return max(min(delays), 0.0)

    def _switch(self, link: Link, runner: Runner, host: Host | None) -> list[float]:
        """Carry the journal's attempt on until it has to wait."""
        began = runner.journal.attempt is not None
        for _ in range(MOST_MOVES):
            released = link.current and orders.released(host, runner.journal)
            if (delay := runner.advance(link.client, link.endpoints, released)) != 0:
                break
        if began and not runner.journal.attempt:
            self._attempt_ended(runner.journal)
        return [] if delay is None else [delay]

    def finish(self) -> None:
        for part in (self._runner, self._preparation, self._keeper, self.link):
            if part:
                part.close()

    def _open_journal(self) -> None:
        """While it cannot be read, nothing is known of what was begun, so nothing is touched."""
        try:
            self._runner = self._runner or Runner(paths.JOURNAL_FILE, self.wake)
        except AgentError as error:
            self._unreadable = error

    def _connect(self) -> Link | None:
        attempt = self.journal.attempt
        install = attempt.install if attempt else self.monitor.install
        if self.link and install and not self.link.serves(install):
            self.link.close()
            self.link = None
        if self.link is None and install:
            self.link = Link(install, self.wake)
        return self.link

    def _attempt_ended(self, journal: Journal) -> None:
        self.monitor.refresh(thorough=True)
        if self._preparation and journal.outcome and journal.outcome.outcome is Outcome.REFUSED:
            self._preparation.close()
            self._preparation = None

    def _prepare(self, spec: HostSpec, runner: Runner) -> list[float]:
        step, journal, monitor = spec.step, runner.journal, self.monitor
        ended = (
            journal.outcome.outcome
            if step and journal.outcome and journal.outcome.step == step.hash
            else None
        )
        if step and journal.rolled_back and not ended:
            runner.forget_rollback()
        if self._preparation and (step is None or step.hash != self._preparation.step.hash):
            self._preparation.close()
            self._preparation = None
        if step and self._preparation is None and ended not in (Outcome.ROLLED_BACK, Outcome.FAILED):
            self._preparation, self._tidy = Preparation(step, self._config, self.wake), False
            monitor.refresh(thorough=True)
        if monitor.install is None:
            return []
        delays = []
        preparation = self._preparation
        if preparation and ended not in (Outcome.ROLLED_BACK, Outcome.FAILED):
            running = (
                Running(monitor.install, monitor.process, monitor.version)
                if monitor.process and monitor.version
                else None
            )
            delays.append(preparation.advance(running, spec, switched=ended is Outcome.SUCCEEDED))
        if not self._tidy and (step is None or (preparation and preparation.done)):
            placement.prune(Path(monitor.install.binary), keep=())
            placement.release_reserve(Path(monitor.install.data_dir))
            self._tidy = True
        # A binary that turns out to be bad leaves the host as it was, so its Upgrade's directories come after it.
        unproven = (
            step and step.version not in ("", monitor.version) and not (preparation and preparation.staged)
        )
        made = self._keeper.statuses
        wanted = [
            each
            for each in spec.directories
            if each in made or not (step and unproven and each.upgrade == step.upgrade)
        ]
        return [*delays, self._keeper.keep(wanted, monitor.install.data_dir)]

    def _take_order(self, host: Host, runner: Runner, reply: Answer, wait: Wait | None) -> None:
        preparation, monitor = self._preparation, self.monitor
        if reply is Answer.BEGIN and preparation and monitor.install:
            preparation.close()
            staged = preparation.staged if preparation.step.version != monitor.version else None
            runner.begin(host.spec.order, preparation.step, monitor.install, staged)
        else:
            runner.refuse(host.spec.order, wait.reason if wait else "it has no such step")

    def _state(self, host: Host | None) -> tuple[State, Wait | None]:
        runner, journal, monitor = self._runner, self.journal, self.monitor
        if fault := runner.problem if runner else self._unreadable:
            return journal.state if journal.attempt else State.BLOCKED, Wait(
                Code.JOURNAL_FAULT, fault.cause, fault.remedy
            )
        if runner and journal.attempt:
            if (hold := runner.hold) is None:
                return journal.state, self._wait if self._wait and self._wait.code != Code.TURN else None
            deadline = (datetime.now(UTC) + timedelta(seconds=hold.deadline - uptime())).replace(
                microsecond=0
            )
            # The two clocks drift apart by a little, which is not worth a write.
            if (
                self._wait
                and self._wait.deadline
                and abs((deadline - self._wait.deadline).total_seconds()) < 2
            ):
                deadline = self._wait.deadline
            return journal.state, Wait(hold.code, hold.reason, hold.remedy, deadline=deadline)
        step, preparation = host and host.spec.step, self._preparation
        ill = None
        if problem := monitor.problem:
            ill = Wait(Code.K0S_DOWN if monitor.machine else Code.NO_K0S, problem.cause, problem.remedy)
        missing = self._keeper.missing()
        failed = journal.outcome if step and journal.outcome and journal.outcome.step == step.hash else None
        if failed and failed.outcome is Outcome.FAILED:
            return State.BLOCKED, Wait(
                Code.CHECK_FAILED, failed.message, "Mend that, then run `agentctl retry`."
            )
        if preparation is None or journal.rolled_back:
            return journal.state, ill or (self.link and self.link.wait) or missing
        if preparation.satisfied is None:
            return State.BLOCKED, ill
        state, wait = preparation.state()
        own = self._keeper.missing(preparation.step.upgrade)
        if own and state in (State.IDLE, State.PREPARED):
            return State.BLOCKED, own
        return state, wait or ill or missing

    def _status(self, host: Host | None, state: State, wait: Wait | None, accepting: bool) -> HostStatus:
        journal, monitor, now = self.journal, self.monitor, datetime.now(UTC)
        patience = PATIENCE_FOR_A_TURN if wait and wait.code == Code.TURN else PATIENCE
        self._wait = wait and wait.dated(self._wait or (host.status.wait if host else None), now, patience)
        step = journal.attempt.step if journal.attempt else host.spec.step if host else None
        prepared = StepStatus(step.hash, step.version) if step else None
        if self._preparation:
            prepared = self._preparation.status()
        running = f"k0s {monitor.version} is running" if monitor.version else "k0s is not running"
        return HostStatus(
            phase=state,
            message=journal.message if state is State.ROLLED_BACK else wait.reason if wait else running,
            wait=self._wait,
            agent=AgentInfo(__version__, CAPABILITIES),
            machine=monitor.machine,
            version=monitor.version,
            healthy=bool(monitor.version) and monitor.problem is None,
            problem=monitor.problem.cause if monitor.problem else "",
            etcd=monitor.etcd,
            step=prepared,
            order=orders.order_status(host, journal, accepting),
            journal=journal.order_id,
            directories=tuple(sorted(self._keeper.statuses.values(), key=lambda status: status.upgrade)),
        )
