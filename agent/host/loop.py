"""The host's thread: observe, let each part decide and act, then say what it has seen."""

import logging
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from agent import __version__, paths
from agent.api.errors import AgentError
from agent.api.host import AgentInfo, Host, Outcome, Report
from agent.api.units import seconds
from agent.api.waits import Wait
from agent.config import Config
from agent.host.act import jobs, placement
from agent.host.act.directories.keeper import Keeper
from agent.host.act.images.keeper import ImageKeeper
from agent.host.act.runner import Runner
from agent.host.act.stage.kept import kept_status
from agent.host.act.stage.tidy import tidy
from agent.host.decide import orders
from agent.host.decide import status as standing
from agent.host.decide.orders import Answer
from agent.host.decide.status import Preparing, Seen
from agent.host.drainhooks import BeforeDrain
from agent.host.localrollback import LocalRollback
from agent.host.observe.clock import uptime
from agent.host.observe.link import Link
from agent.host.observe.monitor import Monitor
from agent.host.prepare import CAPABILITIES, Preparation, Running
from agent.host.state.journal import EARLY_LEGS, Journal, Leg
from agent.loop import Loop

log = logging.getLogger(__name__)

# In one pass, before the status is written.
MOST_MOVES = 8
# The last preflight is mostly over sooner, and then is not worth a write to the API.
BRIEF = 0.3


class HostLoop(Loop):
    def __init__(self, config: Config, announce: Callable[[Report], None]) -> None:
        super().__init__("host")
        self.monitor = Monitor(self.wake)
        self.link: Link | None = None
        self.local_rollback = LocalRollback(self.wake)
        self._config = config
        self._hook_timeout = seconds(config.hook_timeout)
        self._before_drain = BeforeDrain(self._hook_timeout, self.wake)
        self._announce = announce
        self._keeper = Keeper(config, self.wake)
        self._images = ImageKeeper(self.wake)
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
        delays += self._hear_request(link)
        if host and link and runner:
            delays += self._follow(host, link, runner)
        seen = self._seen()
        state, wait = standing.state(host, seen)
        jobs.standby.want(leg in EARLY_LEGS if leg else self._checks_to_come(host))
        hears = link and link.current and runner and not self.local_rollback.pending
        reply = orders.answer(host, self.journal, state) if host and hears else None
        if host and runner and reply in (Answer.BEGIN, Answer.REFUSE):
            self._take_order(host, runner, reply, wait)
            if not runner.problem:
                return 0.0
            seen = self._seen()
            delays.append(1.0)
        status = standing.status(host, seen, accepting=reply is Answer.ACCEPT)
        self._wait = status.wait
        if quiet := self._quiet_for():
            delays.append(quiet)
        elif link and (retry := link.sync(host, status)) is not None:
            delays.append(retry)
        trouble = link.wait if link else None
        self._announce(
            Report(link.name if link else "", status, datetime.now(UTC), trouble.reason if trouble else "")
        )
        self.local_rollback.deliver()
        return max(min(delays), 0.0)

    def _quiet_for(self) -> float:
        """How long the status may wait. Not a controller's, whose stop may take the API away."""
        attempt = self.journal.attempt
        if attempt is None or attempt.leg is not Leg.CHECK or attempt.install.role.controls:
            return 0.0
        lasted = uptime() - attempt.leg_began
        return BRIEF - lasted if 0 <= lasted < BRIEF else 0.0

    def _checks_to_come(self, host: Host | None) -> bool:
        preparation = self._preparation
        return bool(host and preparation and preparation.checks and standing.may_prepare(host, self.journal))

    def _hear_request(self, link: Link | None) -> list[float]:
        runner = self._runner or self._unreadable
        assert runner is not None
        journal = self.journal
        self.local_rollback.advance(runner, link)
        if self.journal != journal:
            return [0.0]
        return [1.0] if self.local_rollback.pending else []

    def _follow(self, host: Host, link: Link, runner: Runner) -> list[float]:
        """Do what the Host's spec asks, short of an order."""
        if link.current:
            runner.catch_up(host)
        if self._preparation and runner.journal.undone:
            self._drop_preparation()
        at_rest = runner.saved.attempt is None
        self._before_drain.advance(host, link.install.role, may_start=at_rest and link.current)
        return [*self._prepare(host, runner.journal), *self._keep_images(host)] if at_rest else []

    def _keep_images(self, host: Host) -> list[float]:
        preparation, monitor = self._preparation, self.monitor
        if not (monitor.install and monitor.process and monitor.version):
            return []
        # A bundle may bring the images, so nothing is pulled before it is imported.
        supplied = preparation is None or preparation.supplied
        staged = preparation.binaries if preparation and supplied and preparation.checks else {}
        asked = staged and monitor.install.role.controls
        binaries = staged | {monitor.version: str(monitor.process.exe)} if asked else {}
        return [
            self._images.list(host.spec.step, monitor.install, binaries),
            self._images.get(host.spec.images if supplied else None, monitor.install),
        ]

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
        parts = (self._runner, self._preparation, self._keeper, self._before_drain, self.local_rollback)
        for part in (*parts, self._images, self.link):
            if part:
                part.close()
        jobs.standby.want(False)

    def _open_journal(self) -> None:
        """While it cannot be read, nothing is known of what was begun, so nothing is touched."""
        try:
            self._runner = self._runner or Runner(paths.JOURNAL_FILE, self.wake, self._hook_timeout)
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
        if journal.outcome and journal.outcome.outcome is Outcome.REFUSED:
            self._drop_preparation()

    def _drop_preparation(self) -> None:
        if self._preparation:
            self._preparation.close()
        self._preparation = None

    def _prepare(self, host: Host, journal: Journal) -> list[float]:
        spec, step, monitor = host.spec, host.spec.step, self.monitor
        wanted_step = standing.may_prepare(host, journal)
        if self._preparation and (step is None or step.hash != self._preparation.step.hash):
            self._drop_preparation()
        if step and self._preparation is None and wanted_step:
            self._preparation, self._tidy = Preparation(step, self._config, self.wake), False
            monitor.refresh(thorough=True)
        if monitor.install is None:
            return []
        delays = []
        preparation = self._preparation
        if preparation and wanted_step:
            running = (
                Running(monitor.install, monitor.process, monitor.version)
                if monitor.process and monitor.version
                else None
            )
            switched = orders.outcome_of_step(host, journal) is Outcome.SUCCEEDED
            delays.append(preparation.advance(running, spec, switched))
        if not self._tidy and (step is None or (preparation and preparation.done)):
            tidy(monitor.install, step, monitor.version)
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
            self._images.close()
            staged = preparation.staged if preparation.step.version != monitor.version else None
            runner.begin(host.spec.order, preparation.step, monitor.install, staged)
        else:
            runner.refuse(host.spec.order, wait.reason if wait else "it has no such step")

    def _seen(self) -> Seen:
        runner, monitor, preparation, keeper = self._runner, self.monitor, self._preparation, self._keeper
        preparing = None
        if preparation:
            judged, missing = preparation.satisfied is not None, keeper.missing(preparation.step.upgrade)
            preparing = Preparing(*preparation.state(), preparation.status(), judged, missing)
        return Seen(
            now=datetime.now(UTC),
            uptime=uptime(),
            agent=AgentInfo(__version__, CAPABILITIES),
            journal=self.journal,
            journal_fault=runner.problem if runner else self._unreadable,
            hold=runner.hold if runner else None,
            last_wait=self._wait,
            machine=monitor.machine,
            version=monitor.version,
            problem=monitor.problem,
            etcd=monitor.etcd,
            etcd_version=monitor.etcd_version,
            programs=monitor.programs,
            pins=monitor.pins,
            image_list=self._images.listed,
            images=self._images.status,
            kept=kept_status(monitor.install, monitor.version) if monitor.install else None,
            link_wait=self.link.wait if self.link else None,
            preparing=preparing,
            directories=tuple(keeper.statuses.values()),
            missing=keeper.missing(),
            drain_hooks=self._before_drain.status,
            drain_hold=self._before_drain.hold,
        )
