"""The main loop of the host side. Each pass observes the host once, makes one decision, and acts on it."""

import dataclasses
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Protocol

from msgspec.structs import replace

from agent.api.errors import AgentError
from agent.api.host import Report
from agent.host import children, effects, hooks
from agent.host.apiclock import ApiClock
from agent.host.checkrequest import CheckRequests
from agent.host.children import Children
from agent.host.clock import this_boot, uptime
from agent.host.decide import decide, orders
from agent.host.decide.hooks import BEFORE_DRAIN
from agent.host.facts import AttemptObserver, watch_facts
from agent.host.files.compare import ConfigComparison, observe_files, with_old_values
from agent.host.files.journal import load_journal
from agent.host.health.monitor import Monitor, Probe
from agent.host.link import Link
from agent.host.local import RollbackRequests
from agent.host.state.decision import Decision, Memory
from agent.host.state.journal import (
    HOOK_POINTS,
    START_STATES,
    STOP_STATES,
    Attempt,
    Journal,
    Watch,
)
from agent.host.state.observation import (
    ClusterFacts,
    EffectResult,
    Facts,
    Files,
    K0s,
    Observation,
    WatchFacts,
)
from agent.k0s.install import Install
from agent.runtime import paths
from agent.runtime.config import Config
from agent.runtime.loop import Loop


class World(Protocol):
    """What a pass needs from a host, so that the simulation can stand in for a real one."""

    def observe(self, memory: Memory) -> Observation: ...

    def save(self, journal: Journal) -> AgentError | None:
        """Write the journal. Returns the error if the write failed."""


def decide_and_save(world: World, memory: Memory) -> Decision:
    """Decide, and save the resulting journal. If the write fails, decide again with that failure as a fact."""
    seen = world.observe(memory)
    decision = decide(seen, memory)
    if fault := world.save(decision.journal):
        return decide(replace(seen, unwritable=fault), memory)
    return decision


class HostLoop(Loop):
    def __init__(
        self, config: Config, announce: Callable[[Report], None], config_fault: AgentError | None = None
    ) -> None:
        super().__init__("host")
        self.monitor = Monitor(self.wake, config.reboot)
        self.link: Link | None = None
        self.local_rollback = RollbackRequests(self.wake)
        self._config, self._config_fault, self._announce = config, config_fault, announce
        self._memory = Memory()
        self._configs = ConfigComparison()
        self._api_clock = ApiClock(self.wake)
        self._children = Children(self.wake)
        self._check_requests = CheckRequests(config, config_fault, self.wake)
        self._observer: AttemptObserver | None = None
        # The probe is stored with the Watch that it was started for, since its answer applies only to that
        # process.
        self._watch_probe: tuple[Watch, Probe[WatchFacts | None]] | None = None
        # None until the journal has been read.
        self._journal: Journal | None = None
        # Whether the last write failed, so that the file's content is unknown and must be written again.
        self._in_doubt = False
        self._last_effect: EffectResult | None = None
        self._cluster = ClusterFacts()
        # Seconds until a write of the status is due again, if one is.
        self._retry: float | None = None

    @property
    def journal(self) -> Journal:
        return self._journal or Journal()

    def once(self) -> float:
        """Run one pass, and return the seconds until the next."""
        decision = decide_and_save(self, self._memory)
        self._memory = decision.memory
        self.act(decision)
        return decision.delay if self._retry is None else min(decision.delay, self._retry)

    def finish(self) -> None:
        self._children.kill_all_but({})
        self._check_requests.stop()
        children.standby.want(False)
        if self.link:
            self.link.sign_off()
            self.link.close()

    def observe(self, memory: Memory) -> Observation:
        """Read all that one pass needs to know of k0s, the files, the child processes and the Host object."""
        unreadable = self._read_journal()
        attempt, asked = (memory.unsaved or self.journal).attempt, self.local_rollback.take()
        k0s = self._look_at_k0s(attempt, memory.look.number)
        link = self._connect(attempt.install if attempt else k0s.install)
        cluster = self._cluster = link.observe() if link else ClusterFacts()
        cluster = replace(cluster, host=cluster.host and with_old_values(cluster.host))
        if link and cluster.host:
            k0s = self._api_clock.corrected(k0s, cluster.host.spec.step, link)
        self._check_requests.follow(cluster.host, k0s, in_turn=attempt is not None or asked)
        files, facts = Files(), None
        if link and attempt:
            facts = self._facts(link, attempt, asked)
        elif cluster.host:
            files = observe_files(cluster.host, self.journal, k0s, memory.spec.preparation, self._config)
        self._observer = self._observer if attempt else None
        return Observation(
            now=datetime.now(UTC),
            uptime=uptime(),
            configs=self._configs.statuses(cluster.host, k0s.install),
            boot=this_boot(),
            config=self._config,
            journal=self.journal,
            unreadable=unreadable,
            k0s=k0s,
            cluster=cluster,
            files=files,
            facts=facts,
            last_effect=self._last_effect,
            children=self._children.observe(),
            hooks={point: hooks.count_hooks(point) for point in (BEFORE_DRAIN, *HOOK_POINTS.values())},
            rollback_asked=asked,
            config_fault=self._config_fault,
            watch=self._watch_facts(link, k0s) if link and not attempt else None,
        )

    def save(self, journal: Journal) -> AgentError | None:
        if journal == self.journal and not self._in_doubt:
            return None
        fault = effects.store(paths.JOURNAL_FILE, journal)
        self._journal, self._in_doubt = self._journal if fault else journal, fault is not None
        return fault

    def act(self, decision: Decision) -> None:
        """Carry out a decision: its actions and child processes, the write of the status, and any reply."""
        children.standby.want(decision.standby)
        self._children.kill_all_but(decision.children)
        self._last_effect = effects.carry_out(decision.actions)
        self._children.start(decision.children)
        link, status = (
            self.link,
            decision.status and replace(decision.status, check=self._check_requests.answer),
        )
        self._retry = link.sync(self._cluster.host, status) if link and status and decision.publish else None
        if status:
            name, trouble = (link.name, link.wait) if link else ("", None)
            self._announce(Report(name, status, datetime.now(UTC), trouble.reason if trouble else ""))
        if decision.reply:
            # Reply last, so that the caller finds the rollback in the status as soon as it has the reply.
            self.local_rollback.reply(decision.reply)

    def _look_at_k0s(self, attempt: Attempt | None, look: int) -> K0s:
        """Tell the monitor about any restart under way, and return the result of its latest inspection of k0s."""
        self.monitor.in_turn = attempt is not None
        self.monitor.name_before_boot = attempt.install.name if attempt and attempt.has_booted else None
        if attempt and attempt.proven and attempt.incoming and attempt.staged:
            self.monitor.proven = None if attempt.going_back else (attempt.incoming, attempt.staged)
        restarting = attempt is not None and attempt.state in (*STOP_STATES, *START_STATES)
        return self.monitor.latest(look, quick=restarting)

    def _read_journal(self) -> AgentError | None:
        try:
            self._journal = self._journal or load_journal(paths.JOURNAL_FILE)
        except AgentError as error:
            return error
        return None

    def _connect(self, install: Install | None) -> Link | None:
        """The connection to the cluster, made anew if k0s's installation has changed.

        None until k0s has been found.
        """
        if self.link and install and not self.link.serves(install):
            self.link.close()
            self.link = None
        if self.link is None and install:
            self.link = Link(install, self.wake)
        return self.link

    def _watch_facts(self, link: Link, k0s: K0s) -> WatchFacts | None:
        """The facts for telling whether a newly installed k0s has crashed. None if none is being watched."""
        if (watch := self.journal.watch) is None:
            return None
        if self._watch_probe is None or self._watch_probe[0] != watch:
            self._watch_probe = (watch, Probe(self.wake, lambda _: None))
        return watch_facts(watch, k0s, link.client, self._watch_probe[1])

    def _facts(self, link: Link, attempt: Attempt, going_back: bool) -> Facts | AgentError:
        """Observe k0s for the restart under way, or return the error.

        `going_back` says that a person has asked for a rollback on this host.
        """
        self._observer = self._observer or AttemptObserver(link.client, self.wake)
        released = self._cluster.current and orders.released(self._cluster.host, self.journal)
        try:
            if going_back:
                return self._observer.facts_for_going_back(attempt)
            served = self._cluster.host and self._cluster.host.spec.old_profiles_for == self.journal.order_id
            return dataclasses.replace(self._observer.facts(attempt, released), old_profiles=bool(served))
        except AgentError as error:
            return error
